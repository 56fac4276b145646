"""Where the rows of a register tile lie: those that it reads, and those of its epilogue."""

import operator
from collections.abc import Iterator

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides
from emery.base.dim import Shape
from emery.base.dtypes import I64
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import CACHE_LINE
from emery.plan.strides import coalesce

_TABLE_LANES = 8  # No tile has more rows.


def _enumerate_rows(
    code: KernelBuilder, walk: StridedLoop, first: Index, count: Index
) -> Iterator[tuple[Index, list[Index]]]:
    number = code.variable(0)
    for offsets in walk.iterate(first, first + count):
        yield number.value, offsets
        number.value += 1


class IndirectionBuffer:
    """A `table` of addresses, `height` to each tap, at the start of the scratch memory.

    With a window, `shape` is (image, *window.output_shape) and `strides` are the source's. The
    padding's addresses are that of the kernel's third operand, a row of padding.
    """

    def __init__(
        self, code: KernelBuilder, height: int, shape: Shape, strides: Shape, window: Window | None
    ) -> None:
        self._code, self._height, self._strides, self._window = code, height, strides, window
        self.addresses, corners = code.scratch.to(I64), []
        entries = (window.tap_count if window else 1) * height + _TABLE_LANES
        self.nbytes = -(-entries * I64.itemsize // CACHE_LINE) * CACHE_LINE
        if window:
            strides = (strides[0], *map(operator.mul, strides[1:], window.strides))
        if window and window.is_padded:
            corners = [axis_strides(axis, len(strides), s) for axis, s in enumerate(window.strides, 1)]
        self._walk = StridedLoop(code, shape, [strides, *corners])
        self.tile_stride = coalesce(shape, [strides])[1][0][-1] * height
        self._corners = [code.stack_array(I64, _TABLE_LANES) for _ in corners]

    def fill(self, left: Pointer, first: Index, count: Index) -> None:
        code, window = self._code, self._window
        for row, (start, *corner) in _enumerate_rows(code, self._walk, first, count):
            self.addresses[row] = (left + start).address
            for positions, position in zip(self._corners, corner, strict=True):
                positions[row] = position
        if not window or (window.tap_count == 1 and not window.is_padded):
            return
        # Each tap is found for all rows at once. Surplus lanes are never read.
        starts, *corners = (each.load(_TABLE_LANES) for each in (self.addresses, *self._corners))
        for tap, step, inside in self._taps(window, corners, window.rank):
            addresses = starts + step * left.dtype.itemsize
            if inside is not None:
                addresses = select(inside, addresses, code.operands[2].address)
            (self.addresses + tap * self._height).store(addresses)

    def _taps(
        self, window: Window, corners: list[Expr], axes: int
    ) -> Iterator[tuple[Index, Index, Expr | None]]:
        """Loop over taps: each one's number, its offset, and whether it misses the padding."""
        code, axis = self._code, axes - 1
        if not axes:
            yield 0, 0, None
            return
        stride, limit = code.size(self._strides[axes]), code.size(window.input_shape[axis])
        for number, offset, inside in self._taps(window, corners, axis):
            for tap in code.loop(window.kernel_shape[axis]):
                shift = tap * window.dilations[axis] - code.size(window.pads_before[axis])
                if corners:
                    fits = (corners[axis] + shift).in_range(limit)
                    inside = fits if inside is None else inside & fits
                yield number * window.kernel_shape[axis] + tap, offset + shift * stride, inside


class OutputRows:
    """The last strides of each of the epilogue's operands are along `shape`, and the columns."""

    def __init__(self, code: KernelBuilder, height: int, shape: Shape, epilogue: Formula) -> None:
        self._code, self._height, self._epilogue = code, height, epilogue
        strides = [each[-len(shape) :] for each in epilogue.row_strides]
        self._walk = StridedLoop(code, shape, strides)
        self._tables = [code.stack_array(I64, height) for _ in strides]

    def locate(self, batch: list[Index], first: Index, count: Index) -> None:
        for row, within in _enumerate_rows(self._code, self._walk, first, count):
            for table, outer, inner in zip(self._tables, batch, within, strict=True):
                table[row] = outer + inner

    def offsets(self, row: Index) -> list[Index]:
        pairs = zip(self._tables, self._epilogue.row_strides, strict=True)
        return [table[row] if any(strides) else 0 for table, strides in pairs]

    def store(self, offsets: list[Index], lanes: Lanes, sums: Expr) -> None:
        self._epilogue.store(lanes, offsets, sums)
        self._epilogue.prefetch(lanes, offsets, self._height)
