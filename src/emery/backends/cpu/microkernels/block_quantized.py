"""The register tile for weights of a few bits, which it unpacks in registers."""

from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.base.dtypes import F32, I32
from emery.codegen import dot_products
from emery.codegen.expr import Expr, Index, fma
from emery.codegen.pointer import Pointer
from emery.codegen.routine import RoutineBuilder
from emery.codegen.target import CACHE_LINE

_LOW_NIBBLES = 0x0F0F0F0F
_MOST_UNROLLED_STEPS = 8
_MOST_UNROLLED_PREFETCHES = 512
_PREFETCH_BYTES = 4096  # For a lone row, which is as fast as its weights arrive.


class BlockAccumulators:
    """The sums of one block are made in registers, and are then scaled into `output`."""

    def __init__(
        self,
        code: RoutineBuilder,
        factors: BlockQuantizedTypes,
        rows: list[Pointer],
        width: tuple[int, int],
        output: Pointer,
    ) -> None:
        self._code, self._factors, self._rows, self._output = code, factors, rows, output
        self._vectors, self._lanes = width
        self._is_quantized = factors.a != F32

    def accumulate(
        self, steps: Expr, panel: Pointer, panel_step: Index, prefetch: tuple[Expr, Expr]
    ) -> None:
        code, factors = self._code, self._factors
        for place in range(0, len(self._rows) * self._vectors * self._lanes, self._lanes):
            (self._output + place).store(code.constant(0, F32, self._lanes))
        upcoming, block = code.variable(prefetch[0]), code.variable(panel.address)
        block_bytes = factors.block_rows * self._vectors * self._lanes * WORD_BYTES
        for first in code.loop(steps, step=factors.block_iterations):
            start = code.pointer(block.value, I32)
            if len(self._rows) == 1:
                lines = range(0, block_bytes, CACHE_LINE)
                is_short = len(lines) <= _MOST_UNROLLED_PREFETCHES
                for line in lines if is_short else code.loop(block_bytes, step=CACHE_LINE):
                    code.pointer(block.value + (_PREFETCH_BYTES + line), I32).prefetch()
            else:
                for _ in code.loop(block_bytes, step=2 * CACHE_LINE):
                    code.pointer(upcoming.value, I32).prefetch()
                    upcoming.value += prefetch[1]
            self._add_block([row + first for row in self._rows], start, panel_step)
            block.value += panel_step * (factors.block_rows * WORD_BYTES)

    def _row_of(self, start: Pointer) -> list[Expr]:
        return [(start + at * self._lanes).load(self._lanes) for at in range(self._vectors)]

    def _add_block(self, rows: list[Pointer], levels: Pointer, panel_step: Index) -> None:
        code, factors = self._code, self._factors
        scales = levels + panel_step * factors.weight_rows
        zeros, tails = scales + panel_step, [row + factors.block_size // WORD_BYTES for row in rows]
        sums = [list(map(code.variable, self._start(tail, zeros))) for tail in tails]
        each = (8 if self._is_quantized else 8 * WORD_BYTES) // factors.bits  # Steps in a word.
        unroll = min(_MOST_UNROLLED_STEPS // each, factors.weight_rows)
        for first in code.loop(factors.weight_rows, step=unroll):
            for number, part in ((first + n, part) for n in range(unroll) for part in range(each)):
                words = self._row_of(levels + number * panel_step)
                lefts = (row[number * each + part].splat(self._lanes) for row in rows)
                rights = self._unpacked(words, part, zeros)
                for left, totals in zip(lefts, sums, strict=True):
                    prepared = self._prepared(left, is_signed=True)
                    for total, right in zip(totals, rights, strict=True):
                        total.value = self._added(total.value, prepared, right)
        weight_scales = self._row_of(scales.to(F32))
        for row, (tail, totals) in enumerate(zip(tails, sums, strict=True)):
            for vector, (total, scale) in enumerate(zip(totals, weight_scales, strict=True)):
                real = total.value.to(F32) * tail.to(F32)[0] if self._is_quantized else total.value
                place = self._output + (row * self._vectors + vector) * self._lanes
                place.store(fma(real, scale, place.load(self._lanes)))

    def _start(self, tail: Pointer, zeros: Pointer) -> list[Expr]:
        """A sum of integers starts from what the zero points take away."""
        if not self._is_quantized:
            return [self._code.constant(0, F32, self._lanes)] * self._vectors
        offset = dot_products.u8_shift(self._code.target)
        left_sum = tail[1].splat(self._lanes)
        if self._factors.has_zero_points:
            return [(offset - zero) * left_sum for zero in self._row_of(zeros)]
        return [left_sum * (offset - 2 ** (self._factors.bits - 1))] * self._vectors

    def _unpacked(self, words: list[Expr], part: int, zeros: Pointer) -> list[list[Expr]]:
        bits = self._factors.bits
        if self._is_quantized:
            levels = words if bits == 8 else [word >> 4 * part & _LOW_NIBBLES for word in words]
            return [self._prepared(level, is_signed=False) for level in levels]
        reals = [((word << 32 - bits * (part + 1)) >> 32 - bits).to(F32) for word in words]
        if self._factors.has_zero_points:
            reals = [x - zero for x, zero in zip(reals, self._row_of(zeros.to(F32)), strict=True)]
        return [[real] for real in reals]

    def _prepared(self, x: Expr, is_signed: bool) -> list[Expr]:
        is_small = self._factors.bits < 8
        return dot_products.prepare_int8(x, is_signed, is_small) if self._is_quantized else [x]

    def _added(self, total: Expr, left: list[Expr], right: list[Expr]) -> Expr:
        if self._is_quantized:
            return dot_products.dot_int8(total, right, left)
        return fma(left[0], right[0], total)
