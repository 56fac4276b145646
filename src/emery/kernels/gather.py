"""Copy elements chosen by indices, each checked against its axis."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from emery.base.dim import Shape, Size
from emery.base.dtypes import I64
from emery.jit.expr import select
from emery.jit.target import Target
from emery.kernels.convention import Access, Fault, Kernel, KernelCode
from emery.kernels.loops import Rows


class IndexedAxis(NamedTuple):
    indices: Access
    size: Size
    stride: Size


@dataclass(frozen=True)
class Gather:
    """Operands: the table, the output, and the indices for each of `axes`."""

    shape: Shape
    table: Access
    output: Access
    axes: tuple[IndexedAxis, ...]

    def generate(self, target: Target) -> Kernel:
        accesses = [self.table, self.output, *(axis.indices for axis in self.axes)]
        code = KernelCode(target, [access.dtype for access in accesses])
        rows = Rows(code, self.shape, [access.strides for access in accesses])
        table_step, output_step, *index_steps = rows.steps
        # A vector can be copied at once only if one index serves its whole row.
        width = target.lanes if all(step == 0 for step in index_steps) else 1
        for offsets, (lanes,) in rows.each(width=width):
            source, output, *indices = map(operator.add, code.operands, offsets)
            for axis, row, step in zip(self.axes, indices, index_steps, strict=True):
                given, size = row[lanes.start * code.size(step)].to(I64), code.size(axis.size)
                index = select(given < 0, given + size, given)
                code.fail_if(~index.is_index_below(size), Fault.INDEX_OUT_OF_RANGE, given, size)
                source += index * code.size(axis.stride)
            lanes.store(output, lanes.load(source, table_step), output_step)
        return code.kernel("gather", rows.units, (rows.unit_length // width + 4) * 4)
