"""The register tile: the inner loop of every matrix product and convolution.

It is compiled once for each tile shape and called by the kernels around it, which keeps them
small and leaves its register allocation the same in all of them. Only where sums are so short that
the call would show does a kernel hold `Accumulators` of its own.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.microkernels.block_quantized import BlockAccumulators
from emery.backends.cpu.microkernels.operand_types import (
    F32_OPERANDS,
    WORD_BYTES,
    BlockQuantizedTypes,
    OperandTypes,
)
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.codegen.expr import Expr, Index, minimum
from emery.codegen.pointer import Pointer, Variable
from emery.codegen.routine import Routine, RoutineBuilder
from emery.codegen.target import Target

_DEPTH_UNROLL = 4
# Each row takes a general-purpose register for its address.
_MAX_ROWS = 8
K_CHUNK = 256
_MOST_LONE_SUMS = 8
_HALF_VECTOR_COST = 0.55  # Twice the instructions take a little longer.
# One prefetch per this many bytes of the panel is enough for two tiles to fetch the next.
PREFETCH_SPACING = 128


@dataclass(frozen=True)
class RegisterTile:
    """Up to `rows` rows of the left matrix, times a panel `vectors` wide of the right one."""

    mr: int
    vectors: int
    lanes: int
    types: OperandTypes = F32_OPERANDS

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: Target, columns: Size, factors: OperandTypes = F32_OPERANDS) -> RegisterTile:
    def tallest(vectors: int, lanes: int) -> RegisterTile:
        # Beside the sums, registers hold one row of the panel, and one broadcast left element
        # or a vector of them for each row.
        # A factor in several parts needs a mask and a product besides.
        parts = factors.operand_registers(target)
        free = target.registers - vectors * parts - 2 * (parts > 1)
        rows = free // (vectors + 1) if target.has_lane_fma else (free - parts) // vectors
        return RegisterTile(min(max(rows, 1), _MAX_ROWS), vectors, lanes, factors)

    def cost(tile: RegisterTile) -> float:
        """Time for all columns, where the scarcer of multipliers and load ports sets the pace."""
        sums = tile.mr * tile.vectors
        panels = -(-columns // tile.nr) if isinstance(columns, int) else 1 / tile.nr
        pace = _HALF_VECTOR_COST if target.is_double_pumped and tile.lanes < target.lanes else 1
        return panels * pace * max(sums, 1.25 * (tile.mr + tile.vectors)) / tile.mr

    counts = (4, 3, 2, 1) if target.registers >= 32 else (2, 3, 1)
    tiles = [
        *(tallest(1, lanes) for lanes in (4, 8) if lanes == columns and lanes < target.lanes),
        *(tallest(count, target.lanes) for count in counts),
        *(tallest(count, target.lanes // 2) for count in (3, 5, 1) if target.is_double_pumped),
    ]
    return min(tiles, key=lambda tile: round(cost(tile), 9))


@functools.cache
def gemm_microkernel(target: Target, tile: RegisterTile, dense_panel: bool, is_long: bool) -> Routine:
    """multiply(rows, row_table, shift, blocks, depth, panel, panel_step, sums, prefetch, step,
    *ahead)

    Sums `blocks` products of `depth` steps. `row_table` holds the address of every row of every
    block, `tile.rows` to a block, less `shift` elements. The panel runs on through all blocks,
    `panel_step` elements to a row (its width, if `dense_panel`). Meanwhile the routine prefetches
    from `prefetch` on, every `step` bytes.
    A sum that `is_long` is made in parts, which keeps its rounding error from growing with it.
    """
    code = RoutineBuilder(target)
    rows, row_table = code.integer_parameter(), code.pointer_parameter(I64)
    shift, blocks, depth = (code.integer_parameter() for _ in range(3))
    panel, given_step = code.pointer_parameter(tile.types.panel_dtype), code.integer_parameter()
    output = code.pointer_parameter(tile.types.accumulator_dtype)
    prefetch, prefetch_step = code.integer_parameter(), code.integer_parameter()
    ahead = APrefetch(code.integer_parameter(), code.integer_parameter())
    panel_step = tile.nr if dense_panel else given_step
    for count in range(tile.mr, 0, -1):
        with code.if_(rows.eq(count)):
            if isinstance(tile.types, BlockQuantizedTypes):
                lefts = a_row_pointers(tile, count, row_table, shift)
                in_blocks = BlockAccumulators(code, tile.types, lefts, (tile.vectors, tile.lanes), output)
                in_blocks.accumulate(depth, panel, panel_step, (prefetch, prefetch_step))
                code.ret()
                continue
            sums = Accumulators(
                code, tile, count, panel, panel_step, ahead, (prefetch, prefetch_step)
            )
            if is_long:
                sums.store(output)
            summed = code.variable(0)
            for block in code.loop(blocks):
                lefts = a_row_pointers(tile, count, row_table + block * tile.mr, shift)
                if is_long:
                    sums.accumulate_in_chunks(lefts, depth, summed, output)
                else:
                    sums.accumulate(lefts, 0, depth)
            (sums.flush if is_long else sums.store)(output)
            code.ret()
    return code.finish("tile")


def a_row_pointers(tile: RegisterTile, count: int, addresses: Pointer, shift: Index) -> list[Pointer]:
    """As pointers to words."""
    starts = (addresses.code.pointer(addresses[row], tile.types.a) for row in range(count))
    return [(start + shift).to(tile.types.a_word) for start in starts]


class APrefetch(NamedTuple):
    """The next tile's rows lie `distance` words on, and are prefetched `pace` for each step."""

    distance: Index
    pace: Index


class Accumulators:
    """One tile in registers. `prefetch` is an address, and the step by which it moves on."""

    def __init__(
        self,
        code: RoutineBuilder,
        tile: RegisterTile,
        rows: int,
        panel: Pointer,
        panel_step: Index,
        ahead: APrefetch,
        prefetch: tuple[Expr, Expr] | None = None,
    ) -> None:
        self._code, self._tile, self._ahead = code, tile, ahead
        zeros = [code.constant(0, tile.types.accumulator_dtype, tile.lanes)] * tile.vectors
        # One row has too few sums to hide an addition's latency, so it has several sets of them.
        sets = range(min(_MOST_LONE_SUMS // tile.vectors, _DEPTH_UNROLL) if rows == 1 else 1)
        self._sets = [[list(map(code.variable, zeros)) for _ in range(rows)] for _ in sets]
        self._panel, self._panel_step = code.variable(panel.address), panel_step
        self._prefetch = prefetch and (code.variable(prefetch[0]), prefetch[1])

    def accumulate_in_chunks(
        self, rows: list[Pointer], depth: Expr, summed: Variable, output: Pointer
    ) -> None:
        """`summed` counts the terms that the registers hold."""
        for first in self._code.loop(depth, step=K_CHUNK):
            stop = minimum(depth, first + K_CHUNK)
            self.accumulate(rows, first, stop)
            summed.value += stop - first
            with self._code.if_(summed.value >= K_CHUNK):
                self.flush(output)
                summed.value = self._code.index(0)

    def accumulate(
        self, rows: list[Pointer], start: Index, depth: Index, unroll: int = _DEPTH_UNROLL
    ) -> None:
        code, unrolled = self._code, depth & -unroll
        (distance, pace), lanes = self._ahead, self._tile.lanes
        prepared = self._tile.types.prepare_a
        upcoming = code.variable((rows[0] + (distance + start * pace)).address)
        for first in code.loop(unrolled, start, unroll):
            starts = [row + first for row in rows]
            is_by_lane = code.target.has_lane_fma
            runs = [prepared(start.load(unroll)) for start in starts if is_by_lane]
            for k in range(unroll):
                self._prefetch_for_row(k)
                if k % 2 == 0:
                    code.pointer(upcoming.value, F32).prefetch()
                    upcoming.value += pace * (2 * WORD_BYTES)
                if is_by_lane:
                    lefts = ([part.shuffle([k]).splat(lanes) for part in run] for run in runs)
                else:
                    lefts = (prepared(start[k].splat(lanes)) for start in starts)
                self._add_outer_product(lefts, k)
        for last in code.loop(depth, unrolled):
            self._add_outer_product((prepared(row[last].splat(lanes)) for row in rows), 0)

    def results(self) -> Iterator[tuple[int, int, Expr]]:
        """Each vector, after its row and its first column."""
        for row, sets in enumerate(zip(*self._sets, strict=True)):
            for vector, parts in enumerate(zip(*sets, strict=True)):
                total = functools.reduce(operator.add, (part.value for part in parts))
                yield row, vector * self._tile.lanes, total

    def store(self, output: Pointer) -> None:
        for row, column, total in self.results():
            (output + (row * self._tile.nr + column)).store(total)

    def flush(self, output: Pointer) -> None:
        """Add the sums to those in memory, and start them afresh."""
        for row, column, total in self.results():
            place = output + (row * self._tile.nr + column)
            place.store(place.load(total.lanes) + total)
        for row_of_sums in itertools.chain(*self._sets):
            for part in row_of_sums:
                part.value = self._code.constant(0, F32, self._tile.lanes)

    def _prefetch_for_row(self, k: int) -> None:
        if self._prefetch:
            (address, step) = self._prefetch
            row_bytes = self._tile.nr * self._tile.types.panel_dtype.itemsize
            for _ in range(
                k * row_bytes // PREFETCH_SPACING, (k + 1) * row_bytes // PREFETCH_SPACING
            ):
                self._code.pointer(address.value, F32).prefetch()
                address.value += step

    def _add_outer_product(self, lefts: Iterable[list[Expr]], turn: int) -> None:
        factors, lanes = self._tile.types, self._tile.lanes
        panel = self._code.pointer(self._panel.value, factors.panel_dtype)
        stored = ((panel + vector * lanes).load(lanes) for vector in range(self._tile.vectors))
        rights = list(map(factors.prepare_b, stored))
        for left, sums in zip(lefts, self._sets[turn % len(self._sets)], strict=True):
            for total, right in zip(sums, rights, strict=True):
                total.value = factors.multiply_add(total.value, left, right)
        self._panel.value += self._panel_step * factors.panel_dtype.itemsize
