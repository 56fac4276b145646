"""Interpolation along one axis: a weighted sum of a few taps, in one pass over the result.

Along a contiguous axis, the taps of one vector of results usually lie within two vectors of the
source. Those are then loaded and permuted, which is several times faster than gathering.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.gather import IndexedAxis, IndexedTable, Row, vector_width
from emery.backends.cpu.kernels.loops import Lanes, RowLoop
from emery.base.dim import Shape, Size
from emery.base.dtypes import I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, minimum, select
from emery.codegen.masks import mask_bits
from emery.codegen.permutes import can_permute, permute
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


class Interpolation(NamedTuple):
    """A source that is interpolated as it is read, along an axis of some `size` and `stride`.

    Its operands are the source, and then each tap's positions and weights.
    """

    source: Access
    taps: tuple[Access, ...] = ()
    size: Size = 0
    stride: Size = 0

    @property
    def accesses(self) -> list[Access]:
        return [self.source, *self.taps]


class InterpolatedRow:
    """One row of a kernel's loops in an `Interpolation`. With no taps, it is the source's row."""

    def __init__(self, code: KernelBuilder, spec: Interpolation, rows: Sequence[Row]) -> None:
        self._code, self._spec = code, spec
        self._source, self._positions, self._weights = rows[0], rows[1::2], rows[2::2]
        self._taps = [
            IndexedTable(spec.source, (IndexedAxis(access, spec.size, spec.stride),)).row(
                code, iter([self._source, positions])
            )
            for access, positions in zip(spec.taps[::2], self._positions, strict=True)
        ]

    def load(self, lanes: Lanes, offset: Expr | int = 0) -> Expr:
        """Interpolate some lanes of the row, or of the one `offset` elements on in the source."""
        start, stride = self._source
        if not self._taps:
            return lanes.load(start + offset, stride)
        code, is_along_row = self._code, stride == 0 and self._spec.stride == 1
        if not (is_along_row and can_permute(code.target, start.dtype, lanes.width)):
            return self._gathered(lanes, offset)
        positions, row_stride = self._positions[0]
        first = positions[lanes.start * code.size(row_stride)].to(I64)
        size = code.argument(self._spec.size)
        window = select(first.in_range(size), minimum(size - first, 2 * lanes.width), 0)
        places = [lanes.fill_masked(lanes.load(*row).to(I64) - first, 0) for row in self._positions]
        outside = functools.reduce(operator.or_, (~place.in_range(window) for place in places))
        fits = mask_bits(outside).eq(0)
        result = code.variable(code.constant(0, start.dtype, lanes.width))
        with code.if_(fits):
            lane = code.iota(lanes.width, I32)
            low, high = (
                (start + offset + first + skipped).load(mask=lane + skipped < window.to(I32))
                for skipped in (0, lanes.width)
            )
            result.value = self._sum(lanes, [permute(low, high, at.to(I32)) for at in places])
        with code.if_(~fits):
            result.value = self._gathered(lanes, offset)
        return result.value

    def _gathered(self, lanes: Lanes, offset: Expr | int) -> Expr:
        rows = (tap._replace(start=tap.start + offset) for tap in self._taps)
        return self._sum(lanes, [row.load(lanes) for row in rows])

    def _sum(self, lanes: Lanes, values: list[Expr]) -> Expr:
        weights = (lanes.load(*row) for row in self._weights)
        return functools.reduce(operator.add, map(operator.mul, values, weights))


@dataclass(frozen=True)
class Interpolate:
    """Store an interpolation. Operands: its own, and the epilogue's."""

    shape: Shape
    interpolation: Interpolation
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        inputs = self.interpolation.accesses
        accesses, count = [*inputs, *self.epilogue.accesses], len(inputs)
        code = KernelBuilder(target, [access.dtype for access in accesses])
        epilogue = self.epilogue.bind(code.operands[count:])
        rows = RowLoop(code, self.shape, [access.strides for access in accesses])
        width = vector_width(target, rows.length)
        for offsets, (lanes,) in rows.iterate(width=width):
            starts = map(operator.add, code.operands[:count], offsets)
            operands = list(zip(starts, rows.inner_strides, strict=False))
            result = InterpolatedRow(code, self.interpolation, operands).load(lanes)
            epilogue.store(lanes, offsets[count:], result, rows.inner_strides[count:])
        cycles = (rows.unit_length // width + 4) * (self.epilogue.cycles + 2 * count)
        return code.kernel("interpolate", rows.units, cycles)
