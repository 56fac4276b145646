"""Interpolation along some axes: a weighted sum of a few taps, in one pass over the result.

Along a contiguous axis, the taps of one vector of results usually lie within a few vectors of the
source. Those are then loaded and permuted. Otherwise the lanes are computed one at a time, which is
still faster than gathering.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.gather import Row, vector_width
from emery.backends.cpu.kernels.loops import Lanes, RowLoop
from emery.base import tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.masks import last_lane, mask_bits
from emery.codegen.permutes import can_permute, permute
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


class InterpolatedAxis(NamedTuple):
    """An axis of a source, with its size and stride. `taps` alternates positions and weights."""

    taps: tuple[Access, ...]
    size: Size
    stride: Size


class Interpolation(NamedTuple):
    """A source that is interpolated as it is read. Its operands are the source and the taps."""

    source: Access
    axes: tuple[InterpolatedAxis, ...] = ()

    @property
    def accesses(self) -> list[Access]:
        return [self.source, *(tap for axis in self.axes for tap in axis.taps)]

    @property
    def dtype(self) -> np.dtype:
        """The type of the result, which is that of any weights."""
        return self.accesses[-1].dtype


def _weighted_sum(values: Iterable[Expr], weights: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, map(operator.mul, values, weights))


class InterpolatedRow:
    """One row of a kernel's loops in an `Interpolation`. With no axes, it is the source's row."""

    def __init__(self, code: KernelBuilder, spec: Interpolation, rows: Sequence[Row]) -> None:
        self._code, self._dtype, self._source = code, spec.dtype, rows[0]
        # The offsets and the weights of each axis whose taps are the same for the whole row.
        self._fixed: list[tuple[list[Expr], list[Expr]]] = []
        self._varying: InterpolatedAxis | None = None  # Only the row's own axis can vary along it.
        self._varying_taps: list[Row] = []
        remaining = iter(rows[1:])
        for axis in spec.axes:
            taps = [next(remaining) for _ in axis.taps]
            if all(stride == 0 for _, stride in taps):
                self._fixed.append(self._read_taps(axis, taps, 0))
            else:
                self._varying, self._varying_taps = axis, taps

    def load(self, lanes: Lanes, offset: Index = 0) -> Expr:
        """Interpolate some lanes of the row, or of the one `offset` elements on in the source."""
        code, axis, width = self._code, self._varying, lanes.width
        start, stride = self._source[0] + offset, self._source[1]
        if not axis:
            return self._blend(start, lambda row: lanes.load(row, stride))
        if width == 1:
            return self._element(start, axis, lanes.start)
        has_masked_loads = start.dtype.itemsize >= 4 or code.target.has("avx512bw")
        if axis.stride == 1 and has_masked_loads and can_permute(code.target, self._dtype, width):
            return self._permuted_if_near(start, axis, lanes)
        return self._lane_by_lane(start, axis, lanes)

    def _read_taps(
        self, axis: InterpolatedAxis, taps: list[Row], column: Index
    ) -> tuple[list[Expr], list[Expr]]:
        """The source offsets and the weights of one column of the row."""
        code, size = self._code, self._code.argument(axis.size)
        values = [Lanes(code, column, 1).load(*tap) for tap in taps]
        stride = 1 if axis.stride == 1 else code.argument(axis.stride)
        return [code.checked_index(at, size) * stride for at in values[::2]], values[1::2]

    def _blend(self, start: Pointer, load: Callable[[Pointer], Expr], skipped: int = 0) -> Expr:
        """Interpolate what `load` reads along the fixed axes, except the last `skipped` ones."""
        if skipped == len(self._fixed):
            return load(start).to(self._dtype)
        offsets, weights = self._fixed[-1 - skipped]
        values = (self._blend(start + at, load, skipped + 1) for at in offsets)
        return _weighted_sum(values, weights)

    def _element(self, start: Pointer, axis: InterpolatedAxis, column: Index) -> Expr:
        offsets, weights = self._read_taps(axis, self._varying_taps, column)
        return _weighted_sum((self._blend(start + at, Pointer.load) for at in offsets), weights)

    def _lane_by_lane(self, start: Pointer, axis: InterpolatedAxis, lanes: Lanes) -> Expr:
        code = self._code
        results = code.stack_array(self._dtype, lanes.width)
        count: Index = lanes.width
        if lanes.mask is not None:
            results.store(code.constant(0, self._dtype, lanes.width))
            count = last_lane(mask_bits(lanes.mask)) + 1
        for lane in code.loop(count):
            results[lane] = self._element(start, axis, lanes.start + lane)
        return results.load(lanes.width)

    def _permuted_if_near(self, start: Pointer, axis: InterpolatedAxis, lanes: Lanes) -> Expr:
        code, positions = self._code, self._varying_taps[::2]
        first = Lanes(code, lanes.start, 1).load(*positions[0]).to(I64)
        size, widest = code.argument(axis.size), tuning.MAX_PERMUTED_SPAN_PER_LANE * lanes.width
        span = select(first.in_range(size), minimum(size - first, widest), 0)
        places = [lanes.fill_masked(lanes.load(*row).to(I64) - first, 0) for row in positions]
        outside = functools.reduce(operator.or_, (~place.in_range(span) for place in places))
        fits = mask_bits(outside).eq(0)
        result = code.variable(code.constant(0, self._dtype, lanes.width))
        with code.if_(fits):
            values = self._permuted(start + first, span, [place.to(I32) for place in places])
            weights = (lanes.load(*row) for row in self._varying_taps[1::2])
            result.value = _weighted_sum(values, weights)
        with code.if_(~fits):
            result.value = self._lane_by_lane(start, axis, lanes)
        return result.value

    def _permuted(self, start: Pointer, span: Expr, places: list[Expr]) -> list[Expr]:
        """The elements at some vectors of places, from two vectors of the source at a time."""
        code, width = self._code, places[0].lanes
        values = [code.variable(code.constant(0, self._dtype, width)) for _ in places]
        done, last = code.variable(0), functools.reduce(maximum, places)
        with code.while_true() as windows:
            low, high = (self._window(start, done.value + at, width, span) for at in (0, width))
            for value, place in zip(values, places, strict=True):
                within = place - done.value.to(I32)
                value.value = select(within >= 0, permute(low, high, within), value.value)
            done.value += 2 * width
            windows.break_if(mask_bits(last >= done.value.to(I32)).eq(0))
        return [value.value for value in values]

    def _window(self, start: Pointer, first: Expr, width: int, span: Expr) -> Expr:
        exists = self._code.iota(width, I32) < (span - first).to(I32)

        def load(row: Pointer) -> Expr:
            (row + first + tuning.PERMUTED_PREFETCH_BYTES // row.dtype.itemsize).prefetch()
            return (row + first).load(width, exists)

        return self._blend(start, load)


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
