"""Locate the rows of a GEMM's register tile: the indirection buffer for A, and output offsets.

The indirection buffer replaces im2col: it holds the address of each row of A for each tap.
"""

import operator
from collections.abc import Iterator

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import BoundFormula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides
from emery.base import dim, tuning
from emery.base.dim import Shape
from emery.base.dtypes import I64
from emery.base.target import CACHE_LINE
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer
from emery.plan.strides import coalesce


def _enumerate_rows(
    code: KernelBuilder, loop: StridedLoop, first: Index, count: Index
) -> Iterator[tuple[Index, list[Index]]]:
    """Loop over `count` rows from `first`, giving each one's index in the tile and offsets."""
    index = code.variable(0)
    for offsets in loop.iterate(first, first + count):
        yield index.value, offsets
        index.value += 1


class IndirectionBuffer:
    """The addresses of a register tile's rows of A, as [tap][MR], in scratch memory.

    With a window, `shape` is (image, *window.output_shape) and `strides` are the source's. A tap in
    the padding gets the address of `padding`, a row of padding values.
    """

    def __init__(
        self,
        code: KernelBuilder,
        mr: int,
        shape: Shape,
        strides: Shape,
        window: Window | None,
        padding: Pointer | None,
    ) -> None:
        assert mr <= tuning.MAX_MR, "the addresses of a tap's rows must fit one vector"
        self._code, self._mr, self._strides, self._window = code, mr, strides, window
        self._padding = padding
        self.addresses = code.scratch.to(I64)
        # A tap's addresses are stored as one vector, which may reach past the last tap's entries.
        entries = (window.tap_count if window else 1) * mr + tuning.MAX_MR
        self.nbytes = dim.round_up(entries * I64.itemsize, CACHE_LINE)
        if window:
            strides = (strides[0], *map(operator.mul, strides[1:], window.strides))
        corners = []  # Give the position of each row's window on each axis, to detect padding.
        if window and window.is_padded:
            corners = [
                axis_strides(axis, len(strides), s) for axis, s in enumerate(window.strides, 1)
            ]
        self._loop = StridedLoop(code, shape, [strides, *corners])
        _, (row_strides,) = coalesce(shape, [strides])
        self.tile_stride = row_strides[-1] * mr  # The usual distance to the next tile's rows.
        self._corners = [code.stack_array(I64, tuning.MAX_MR) for _ in corners]

    def fill(self, a: Pointer, first: Index, count: Index) -> None:
        """Write the addresses for `count` rows of A, from row `first`."""
        code, window = self._code, self._window
        for row, (start, *corner) in _enumerate_rows(code, self._loop, first, count):
            self.addresses[row] = (a + start).address
            for positions, position in zip(self._corners, corner, strict=True):
                positions[row] = position
        if not window or (window.tap_count == 1 and not window.is_padded):
            return
        # A tap's addresses are computed for all rows in one vector. Surplus lanes are never read.
        starts, *corners = (array.load(tuning.MAX_MR) for array in (self.addresses, *self._corners))
        for tap, tap_offset, inside in self._tap_loop(window, corners, window.rank):
            addresses = starts + tap_offset * a.dtype.itemsize
            if inside is not None:
                assert self._padding is not None
                addresses = select(inside, addresses, self._padding.address)
            (self.addresses + tap * self._mr).store(addresses)

    def _tap_loop(
        self, window: Window, corners: list[Expr], axes: int
    ) -> Iterator[tuple[Index, Index, Expr | None]]:
        """Loop over taps, giving each one's index, its offset, and which rows are in bounds."""
        code, axis = self._code, axes - 1
        if not axes:
            yield 0, 0, None
            return
        stride, limit = code.size(self._strides[axes]), code.size(window.input_shape[axis])
        for index, offset, inside in self._tap_loop(window, corners, axis):
            for tap in code.loop(window.kernel_shape[axis]):
                shift = tap * window.dilations[axis] - code.size(window.pads_before[axis])
                if corners:
                    fits = (corners[axis] + shift).in_range(limit)
                    inside = fits if inside is None else inside & fits
                yield index * window.kernel_shape[axis] + tap, offset + shift * stride, inside


class OutputRows:
    """The offsets of a register tile's rows in each of the epilogue's operands.

    Each operand's last strides are along `shape` and then the columns.
    """

    def __init__(self, code: KernelBuilder, mr: int, shape: Shape, epilogue: BoundFormula) -> None:
        self._code, self._mr, self._epilogue = code, mr, epilogue
        strides = [operand[-len(shape) :] for operand in epilogue.formula.row_strides]
        self._loop = StridedLoop(code, shape, strides)
        self._tables = [code.stack_array(I64, mr) for _ in strides]

    def locate(self, batch: list[Index], first: Index, count: Index) -> None:
        """Compute the offsets of `count` rows from `first`, given each operand's batch offset."""
        for row, within in _enumerate_rows(self._code, self._loop, first, count):
            for table, outer, inner in zip(self._tables, batch, within, strict=True):
                table[row] = outer + inner

    def offsets(self, row: Index) -> list[Index]:
        pairs = zip(self._tables, self._epilogue.formula.row_strides, strict=True)
        return [table[row] if any(strides) else 0 for table, strides in pairs]

    def store(self, offsets: list[Index], lanes: Lanes, results: Expr) -> None:
        """Apply the epilogue and store, and prefetch the same lanes for the next tile."""
        self._epilogue.store(lanes, offsets, results)
        self._epilogue.prefetch(lanes, offsets, self._mr)
