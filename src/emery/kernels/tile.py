"""The register tile: the inner loop of every matrix product and convolution.

It is compiled once for each tile shape and called by the kernels around it, which keeps them
small and leaves its register allocation the same in all of them.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.jit.code import Code, Routine
from emery.jit.expr import Expr, Index, at_most, multiply_add
from emery.jit.memory import Pointer, Variable
from emery.jit.target import Target

_DEPTH_UNROLL = 4
# Each row takes a general-purpose register for its address.
_MAX_ROWS = 8
PART_DEPTH = 128
_MOST_LONE_SUMS = 8
# One prefetch per this many bytes of the panel is enough for two tiles to fetch the next.
PREFETCH_SPACING = 128


@dataclass(frozen=True)
class Tile:
    """Up to `rows` rows of the left matrix, times a panel `vectors` wide of the right one."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: Target, columns: Size) -> Tile:
    def widest(vectors: int) -> Tile:
        # Beside the sums, registers hold one row of the panel, and one broadcast left element
        # or a vector of them for each row.
        free = target.registers - vectors
        rows = free // (vectors + 1) if target.multiplies_by_lane else (free - 1) // vectors
        return Tile(min(rows, _MAX_ROWS), vectors, target.lanes)

    def cost(tile: Tile) -> float:
        """Time for all columns, where the scarcer of multipliers and load ports sets the pace."""
        sums = tile.rows * tile.vectors
        panels = -(-columns // tile.columns) if isinstance(columns, int) else 1 / tile.vectors
        return panels * max(sums, 1.25 * (tile.rows + tile.vectors)) / tile.rows

    widths = (4, 3, 2, 1) if target.registers >= 32 else (2, 3, 1)
    return min(map(widest, widths), key=lambda tile: round(cost(tile), 6))


@functools.cache
def tile_routine(target: Target, tile: Tile, dense_panel: bool, is_long: bool) -> Routine:
    """multiply(rows, row_table, blocks, depth, panel, panel_step, sums, prefetch, prefetch_step)

    Sums `blocks` products, each `depth` long. `row_table` holds the address of every row of every
    block, `tile.rows` to a block. The panel runs on through all blocks, `panel_step` elements to
    a row (its width, if `dense_panel`). Meanwhile the routine prefetches from `prefetch` on.
    A sum that `is_long` is made in parts, which keeps its rounding error from growing with it.
    """
    code = Code(target)
    rows, row_table = code.integer_parameter(), code.pointer_parameter(I64)
    blocks, depth = code.integer_parameter(), code.integer_parameter()
    panel, given_step = code.pointer_parameter(F32), code.integer_parameter()
    output = code.pointer_parameter(F32)
    prefetch, prefetch_step = code.integer_parameter(), code.integer_parameter()
    panel_step = tile.columns if dense_panel else given_step
    for count in range(tile.rows, 0, -1):
        with code.when(rows.eq(count)):
            sums = _Sums(code, tile, count, panel, panel_step, prefetch, prefetch_step)
            if is_long:
                sums.store(output)
            summed = code.variable(0)
            for block in code.loop(blocks):
                addresses = row_table + block * tile.rows
                lefts = [code.pointer(addresses[row], F32) for row in range(count)]
                if is_long:
                    sums.add_in_parts(lefts, depth, summed, output)
                else:
                    sums.add_block(lefts, 0, depth)
            (sums.move_into if is_long else sums.store)(output)
            code.leave()
    return code.finish("tile")


class _Sums:
    def __init__(
        self,
        code: Code,
        tile: Tile,
        rows: int,
        panel: Pointer,
        panel_step: Index,
        prefetch: Expr,
        prefetch_step: Expr,
    ) -> None:
        self._code, self._tile = code, tile
        zero = code.constant(0, F32, tile.lanes)
        # One row has too few sums to hide an addition's latency, so it has several sets of them.
        sets = range(min(_MOST_LONE_SUMS // tile.vectors, _DEPTH_UNROLL) if rows == 1 else 1)
        self._sets = [
            [[code.variable(zero) for _ in range(tile.vectors)] for _ in range(rows)] for _ in sets
        ]
        self._panel, self._panel_step = code.variable(panel.address), panel_step
        self._prefetch, self._prefetch_step = code.variable(prefetch), prefetch_step

    def add_in_parts(
        self, rows: list[Pointer], depth: Expr, summed: Variable, output: Pointer
    ) -> None:
        """`summed` counts the terms that the registers hold."""
        for first in self._code.loop(depth, step=PART_DEPTH):
            stop = at_most(depth, first + PART_DEPTH)
            self.add_block(rows, first, stop)
            summed.value += stop - first
            with self._code.when(summed.value >= PART_DEPTH):
                self.move_into(output)
                summed.value = self._code.index(0)

    def add_block(self, rows: list[Pointer], start: Index, depth: Expr) -> None:
        code, row_bytes = self._code, self._tile.columns * F32.itemsize
        unrolled = depth & -_DEPTH_UNROLL
        for first in code.loop(unrolled, start, _DEPTH_UNROLL):
            starts = [row + first for row in rows]
            by_lane = code.target.multiplies_by_lane
            runs = [start.load(_DEPTH_UNROLL) for start in starts if by_lane]
            for k in range(_DEPTH_UNROLL):
                passed = (k + 1) * row_bytes // PREFETCH_SPACING - k * row_bytes // PREFETCH_SPACING
                for _ in range(passed):
                    code.pointer(self._prefetch.value, F32).prefetch()
                    self._prefetch.value += self._prefetch_step
                lefts = (run.pick_lanes([k]) for run in runs) if by_lane else (s[k] for s in starts)
                self._add_outer_product(lefts, k)
        for last in code.loop(depth, unrolled):
            self._add_outer_product((row[last] for row in rows), 0)

    def store(self, output: Pointer) -> None:
        for place, parts in self._places(output):
            place.store(functools.reduce(operator.add, (part.value for part in parts)))

    def move_into(self, output: Pointer) -> None:
        """Add the sums to those in memory, and start them afresh."""
        for place, parts in self._places(output):
            total = functools.reduce(operator.add, (part.value for part in parts))
            place.store(place.load(self._tile.lanes) + total)
            for part in parts:
                part.value = self._code.constant(0, F32, self._tile.lanes)

    def _places(self, output: Pointer) -> Iterator[tuple[Pointer, tuple[Variable, ...]]]:
        for row, sets in enumerate(zip(*self._sets, strict=True)):
            for vector, parts in enumerate(zip(*sets, strict=True)):
                yield output + (row * self._tile.columns + vector * self._tile.lanes), parts

    def _add_outer_product(self, lefts: Iterable[Expr], turn: int) -> None:
        lanes, panel = self._tile.lanes, self._code.pointer(self._panel.value, F32)
        right = [(panel + vector * lanes).load(lanes) for vector in range(self._tile.vectors)]
        for element, sums in zip(lefts, self._sets[turn % len(self._sets)], strict=True):
            left = element.splat(lanes)
            for total, factor in zip(sums, right, strict=True):
                total.value = multiply_add(left, factor, total.value)
        self._panel.value += self._panel_step * F32.itemsize
