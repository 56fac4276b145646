"""Cumulative sums and products along one axis."""

import operator
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import RowLoop
from emery.base.dim import Shape
from emery.base.dtypes import F32, F64
from emery.base.target import Target
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


@dataclass(frozen=True)
class CumulativeScan:
    """A scan along the last axis of `shape`. Operands: the source and the output.

    Vectors run across rows, and f32 is accumulated in f64.
    """

    shape: Shape
    source: Access
    output: Access
    is_product: bool
    is_exclusive: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.source.dtype] * 2)
        source, output = code.operands
        dtype = F64 if self.source.dtype == F32 else self.source.dtype
        combine = operator.mul if self.is_product else operator.add
        accesses = (self.source, self.output)
        rows = RowLoop(
            code, self.shape[:-1], [access.strides[:-1] for access in accesses], target.lanes
        )
        for offsets, (lanes,) in rows.iterate():
            total = code.variable(code.constant(self.is_product, dtype, lanes.width))
            for position in code.loop(code.size(self.shape[-1])):
                source_row, output_row = (
                    pointer + (start + position * code.size(access.strides[-1]))
                    for pointer, start, access in zip(
                        (source, output), offsets, accesses, strict=True
                    )
                )
                before = total.value
                total.value = after = combine(
                    before, lanes.load(source_row, rows.inner_strides[0]).to(dtype)
                )
                lanes.store(
                    output_row,
                    (before if self.is_exclusive else after).to(output.dtype),
                    rows.inner_strides[1],
                )
        return code.kernel("cumulative", rows.units, self.shape[-1] * 8 + 10)
