"""The GEMM microkernel: the register-tiled inner loop of MatMul, convolution and recurrence.

    accumulators[:MR, :NR] = 0                  # in vector registers
    for tap:                                    # a MatMul has one
        a_rows = indirection[tap, :MR]
        for k in K iterations:                  # unrolled
            b = panel[tap, k, :NR]
            for i in range(MR):
                accumulators[i] += broadcast(a_rows[i][k]) * b
    output[:MR, :NR] = accumulators

There is a copy of this loop for each row count up to MR. The one for a single row is the GEMV. For
a long K in f32, the accumulators are instead added to the output and reset every `K_CHUNK` terms.

The microkernel is compiled once for each register tile and called by the kernels around it, which
keeps them small and its register allocation the same in all of them. A kernel inlines its own
`Accumulators` only where K is so short that the overhead of the call matters.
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
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer, Variable
from emery.codegen.routine import Routine, RoutineBuilder

K_CHUNK = 256  # A longer f32 sum is made in chunks, so that its rounding error does not grow.
SKIPPED_TAP = 0  # In place of a tap's first address, this says that all its rows are zeros.


@dataclass(frozen=True)
class RegisterTile:
    """The MR x NR block of the result that is held in registers. NR is `vectors` vectors."""

    mr: int
    vectors: int
    lanes: int
    types: OperandTypes = F32_OPERANDS

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: Target, n: Size, types: OperandTypes = F32_OPERANDS) -> RegisterTile:
    """Choose the register tile that computes `n` columns fastest, by a cost model."""

    def tallest(vectors: int, lanes: int) -> RegisterTile:
        # Besides the accumulators, registers hold one row of the panel, and either one broadcast
        # element of A or, with a by-lane FMA, a vector for each row of A.
        # An operand that takes several registers also needs a mask and a temporary product.
        per_operand = types.operand_registers(target)
        free = target.registers - vectors * per_operand - 2 * (per_operand > 1)
        mr = free // (vectors + 1) if target.has_lane_fma else (free - per_operand) // vectors
        return RegisterTile(min(max(mr, 1), tuning.MAX_MR), vectors, lanes, types)

    def cost(tile: RegisterTile) -> float:
        """The time for one row of all columns, bound by the multipliers or by the load ports."""
        multiplies, loads = tile.mr * tile.vectors, tile.mr + tile.vectors
        panels = dim.ceil_divide(n, tile.nr) if isinstance(n, int) else 1 / tile.nr
        is_half = target.is_double_pumped and tile.lanes < target.lanes
        weight = tuning.HALF_VECTOR_COST if is_half else 1
        return panels * weight * max(multiplies, tuning.LOAD_COST * loads) / tile.mr

    counts = tuning.NR_VECTORS_WITH_32_REGISTERS if target.registers >= 32 else tuning.NR_VECTORS
    half_counts = tuning.NR_HALF_VECTORS if target.is_double_pumped else ()
    tiles = [
        # An N that is exactly one 128-bit or 256-bit vector needs no wider one.
        *(tallest(1, lanes) for lanes in (4, 8) if lanes == n and lanes < target.lanes),
        *(tallest(count, target.lanes) for count in counts),
        *(tallest(count, target.lanes // 2) for count in half_counts),
    ]
    # Rounding lets the first of equal costs win, whatever their floating-point error.
    return min(tiles, key=lambda tile: round(cost(tile), 9))


@functools.cache
def gemm_microkernel(
    target: Target, tile: RegisterTile, is_panel_contiguous: bool, is_chunked: bool
) -> Routine:
    """Generate the microkernel for a register tile. Its parameters are:

        rows                the rows to compute, from 1 to MR
        indirection         the addresses of A's rows, MR for each tap
        a_offset            the elements to add to each of those addresses
        taps, k_iterations  the number of taps, and the K iterations of each
        panel, stride       B's panel for all taps, and its row stride (NR if `is_panel_contiguous`)
        output              the MR x NR results
        address, stride     where to prefetch upcoming panels, and the bytes between prefetches
        distance, stride    an `APrefetch`

    With `is_chunked`, the accumulators are flushed to `output` every `K_CHUNK` terms, and a tap
    may be a `SKIPPED_TAP`.
    """
    code = RoutineBuilder(target)
    rows, indirection = code.integer_parameter(), code.pointer_parameter(I64)
    a_offset, taps, k_iterations = (code.integer_parameter() for _ in range(3))
    panel = code.pointer_parameter(tile.types.panel_dtype)
    given_stride = code.integer_parameter()
    output = code.pointer_parameter(tile.types.accumulator_dtype)
    b_prefetch, b_prefetch_stride = code.integer_parameter(), code.integer_parameter()
    a_prefetch = APrefetch(code.integer_parameter(), code.integer_parameter())
    panel_stride = tile.nr if is_panel_contiguous else given_stride
    for count in range(tile.mr, 0, -1):
        with code.if_(rows.eq(count)):
            if isinstance(tile.types, BlockQuantizedTypes):
                a_rows = a_row_pointers(tile, count, indirection, a_offset)
                blocks = BlockAccumulators(
                    code, tile.types, a_rows, (tile.vectors, tile.lanes), output
                )
                blocks.accumulate(
                    k_iterations, panel, panel_stride, (b_prefetch, b_prefetch_stride)
                )
                code.ret()
                continue
            accumulators = Accumulators(
                code, tile, count, panel, panel_stride, a_prefetch, (b_prefetch, b_prefetch_stride)
            )
            if is_chunked:
                accumulators.store(output)  # Zeros, to which each chunk is added.
            term_count = code.variable(0)
            for tap in code.loop(taps):
                addresses = indirection + tap * tile.mr
                a_rows = a_row_pointers(tile, count, addresses, a_offset)
                if is_chunked:
                    is_skipped = addresses[0].eq(SKIPPED_TAP)
                    accumulators.skip(select(is_skipped, k_iterations, 0))
                    iterations = select(is_skipped, 0, k_iterations)
                    accumulators.accumulate_in_chunks(a_rows, iterations, term_count, output)
                else:
                    accumulators.accumulate(a_rows, 0, k_iterations)
            if is_chunked:
                accumulators.flush(output)
            else:
                accumulators.store(output)
            code.ret()
    return code.finish("microkernel")


def a_row_pointers(
    tile: RegisterTile, count: int, addresses: Pointer, a_offset: Index
) -> list[Pointer]:
    """Load `count` rows of A from an indirection buffer, as pointers to 32-bit words."""
    starts = (addresses.code.pointer(addresses[row], tile.types.a) for row in range(count))
    return [(start + a_offset).to(tile.types.a_word) for start in starts]


class APrefetch(NamedTuple):
    """How the microkernel prefetches the next register tile's rows of A."""

    distance: Index  # Words from this tile's first row to the next tile's.
    stride: Index  # Words to advance in each K iteration.


class Accumulators:
    """One register tile's accumulators, and a cursor that advances through B's panel.

    `b_prefetch` is an address to prefetch from, and its stride in bytes.
    """

    def __init__(
        self,
        code: RoutineBuilder,
        tile: RegisterTile,
        rows: int,
        panel: Pointer,
        panel_stride: Index,
        a_prefetch: APrefetch,
        b_prefetch: tuple[Expr, Expr] | None = None,
    ) -> None:
        self._code, self._tile, self._a_prefetch = code, tile, a_prefetch
        zeros = [code.constant(0, tile.types.accumulator_dtype, tile.lanes)] * tile.vectors
        # A GEMV has too few accumulators to hide an addition's latency, so it alternates sets.
        sets = range(
            min(tuning.MAX_GEMV_ACCUMULATORS // tile.vectors, tuning.K_UNROLL) if rows == 1 else 1
        )
        self._sets = [[list(map(code.variable, zeros)) for _ in range(rows)] for _ in sets]
        self._panel, self._panel_stride = code.variable(panel.address), panel_stride
        self._b_prefetch = b_prefetch and (code.variable(b_prefetch[0]), b_prefetch[1])

    def skip(self, k_iterations: Index) -> None:
        """Advance through the panel by some K iterations."""
        row_bytes = self._panel_stride * self._tile.types.panel_dtype.itemsize
        self._panel.value += k_iterations * row_bytes

    def accumulate_in_chunks(
        self, a_rows: list[Pointer], k_iterations: Expr, term_count: Variable, output: Pointer
    ) -> None:
        """Accumulate and flush by chunks. `term_count` counts the terms now in registers."""
        for first in self._code.loop(k_iterations, step=K_CHUNK):
            stop = minimum(k_iterations, first + K_CHUNK)
            self.accumulate(a_rows, first, stop)
            term_count.value += stop - first
            with self._code.if_(term_count.value >= K_CHUNK):
                self.flush(output)
                term_count.value = self._code.index(0)

    def accumulate(
        self,
        a_rows: list[Pointer],
        start: Index,
        stop: Index,
        unroll: int = tuning.K_UNROLL,
        multiple: int = 1,
    ) -> None:
        """Emit the K loop from iteration `start` to `stop`: unrolled, then the remainder.

        `stop` is known to be a multiple of `multiple`.
        """
        code, lanes = self._code, self._tile.lanes
        has_remainder = multiple % unroll != 0
        # Rounded down: `unroll` is a power of two that divides `start`.
        unrolled = stop & -unroll if has_remainder else stop
        distance, stride = self._a_prefetch
        prepare = self._tile.types.prepare_a
        upcoming = code.variable((a_rows[0] + (distance + start * stride)).address)
        for first in code.loop(unrolled, start, unroll):
            a_words = [row + first for row in a_rows]
            is_by_lane = code.target.has_lane_fma
            a_vectors = [prepare(words.load(unroll)) for words in a_words if is_by_lane]
            for k in range(unroll):
                self._prefetch_b(k)
                if k % tuning.A_PREFETCH_INTERVAL == 0:
                    code.pointer(upcoming.value, F32).prefetch()
                    upcoming.value += stride * (tuning.A_PREFETCH_INTERVAL * WORD_BYTES)
                if is_by_lane:
                    a_values = (
                        [part.shuffle([k]).splat(lanes) for part in a_vector]
                        for a_vector in a_vectors
                    )
                else:
                    a_values = (prepare(words[k].splat(lanes)) for words in a_words)
                self._add_outer_product(a_values, k)
        for iteration in code.loop(stop, unrolled) if has_remainder else ():
            self._add_outer_product((prepare(row[iteration].splat(lanes)) for row in a_rows), 0)

    def results(self) -> Iterator[tuple[int, int, Expr]]:
        """Yield the row, the first column and the value of each vector of the tile."""
        for row, sets in enumerate(zip(*self._sets, strict=True)):
            for vector, parts in enumerate(zip(*sets, strict=True)):
                total = functools.reduce(operator.add, (part.value for part in parts))
                yield row, vector * self._tile.lanes, total

    def store(self, output: Pointer) -> None:
        for row, column, total in self.results():
            (output + (row * self._tile.nr + column)).store(total)

    def flush(self, output: Pointer) -> None:
        """Add the accumulators to the results in memory, and reset them to zero."""
        for row, column, total in self.results():
            destination = output + (row * self._tile.nr + column)
            destination.store(destination.load(total.lanes) + total)
        for accumulators in itertools.chain(*self._sets):
            for accumulator in accumulators:
                accumulator.value = self._code.constant(0, F32, self._tile.lanes)

    def _prefetch_b(self, k: int) -> None:
        if self._b_prefetch:
            address, stride = self._b_prefetch
            row_bytes = self._tile.nr * self._tile.types.panel_dtype.itemsize
            for _ in range(
                k * row_bytes // tuning.B_PREFETCH_SPACING,
                (k + 1) * row_bytes // tuning.B_PREFETCH_SPACING,
            ):
                self._code.pointer(address.value, F32).prefetch()
                address.value += stride

    def _add_outer_product(self, a_values: Iterable[list[Expr]], k: int) -> None:
        """Emit one K iteration, and advance to the panel's next row."""
        types, lanes = self._tile.types, self._tile.lanes
        panel = self._code.pointer(self._panel.value, types.panel_dtype)
        packed = ((panel + vector * lanes).load(lanes) for vector in range(self._tile.vectors))
        b_values = list(map(types.prepare_b, packed))
        for a, accumulators in zip(a_values, self._sets[k % len(self._sets)], strict=True):
            for accumulator, b in zip(accumulators, b_values, strict=True):
                accumulator.value = types.multiply_add(accumulator.value, a, b)
        self.skip(1)
