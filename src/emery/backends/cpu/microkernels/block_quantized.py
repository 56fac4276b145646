"""The microkernel body for block-quantized weights, which it unpacks in registers.

Each block along K has its own scales, so it is accumulated separately:

    output = 0
    for block along K:
        accumulators = 0, or the zero points' correction if A is int8
        for k in block:
            accumulators[:MR, :NR] += A[:MR, k] * unpack(panel[k, :NR])
        output += accumulators * the weights' scales (* A's scale, if it is int8)
"""

import math

from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.base import tuning
from emery.base.dtypes import F32, I32
from emery.base.target import CACHE_LINE
from emery.codegen import dot_products
from emery.codegen.expr import Expr, Index, fma
from emery.codegen.permutes import has_fast_look_up, look_up
from emery.codegen.pointer import Pointer
from emery.codegen.routine import RoutineBuilder

_EACH_BYTE = 0x01010101


class BlockAccumulators:
    """Accumulates each block in registers, then scales it and adds it to `output`.

    `width` is NR, as a number of vectors and the lanes of each.
    """

    def __init__(
        self,
        code: RoutineBuilder,
        types: BlockQuantizedTypes,
        a_rows: list[Pointer],
        width: tuple[int, int],
        output: Pointer,
    ) -> None:
        self._code, self._types, self._a_rows, self._output = code, types, a_rows, output
        self._vectors, self._lanes = width
        self._is_a_int8 = types.a != F32

    def accumulate(
        self, k_iterations: Expr, panel: Pointer, panel_stride: Index, prefetch: tuple[Expr, Expr]
    ) -> None:
        """Emit the loop over blocks. `prefetch` is an address, and its stride in bytes."""
        code, types = self._code, self._types
        for offset in range(0, len(self._a_rows) * self._vectors * self._lanes, self._lanes):
            (self._output + offset).store(code.constant(0, F32, self._lanes))
        prefetch_start, prefetch_stride = prefetch
        upcoming = code.variable(prefetch_start)
        block = code.variable(panel.address)
        block_bytes = types.block_rows * self._vectors * self._lanes * WORD_BYTES
        for k in code.loop(k_iterations, step=types.block_iterations):
            start = code.pointer(block.value, I32)
            if len(self._a_rows) == 1:  # GEMV
                lines = range(0, block_bytes, CACHE_LINE)
                is_short = len(lines) <= tuning.MAX_UNROLLED_PREFETCHES
                for line in lines if is_short else code.loop(block_bytes, step=CACHE_LINE):
                    code.pointer(block.value + (tuning.GEMV_PREFETCH_BYTES + line), I32).prefetch()
            else:
                for _ in code.loop(block_bytes, step=tuning.B_PREFETCH_SPACING):
                    code.pointer(upcoming.value, I32).prefetch()
                    upcoming.value += prefetch_stride
            self._accumulate_block([row + k for row in self._a_rows], start, panel_stride)
            block.value += panel_stride * (types.block_rows * WORD_BYTES)

    def _load_row(self, start: Pointer) -> list[Expr]:
        return [(start + vector * self._lanes).load(self._lanes) for vector in range(self._vectors)]

    def _accumulate_block(
        self, a_rows: list[Pointer], weights: Pointer, panel_stride: Index
    ) -> None:
        code, types = self._code, self._types
        scales = weights + panel_stride * types.weight_rows
        zero_points = scales + panel_stride
        # If A is int8, each block ends in its scale and the sum of its values.
        tails = [row + types.block_size // WORD_BYTES for row in a_rows]
        accumulators = [
            list(map(code.variable, self._initial_values(tail, zero_points))) for tail in tails
        ]
        # The K iterations that one row of packed words serves.
        per_row = (8 if self._is_a_int8 else 8 * WORD_BYTES) // types.bits
        unroll = math.gcd(max(tuning.MAX_BLOCK_K_UNROLL // per_row, 1), types.weight_rows)
        for first in code.loop(types.weight_rows, step=unroll):
            for word_row, part in (
                (first + n, part) for n in range(unroll) for part in range(per_row)
            ):
                words = self._load_row(weights + word_row * panel_stride)
                a_values = (row[word_row * per_row + part].splat(self._lanes) for row in a_rows)
                b_values = self._unpack(words, part, zero_points)
                for a, row_accumulators in zip(a_values, accumulators, strict=True):
                    prepared = self._prepare(a, is_signed=True)
                    for accumulator, b in zip(row_accumulators, b_values, strict=True):
                        accumulator.value = self._multiply_add(accumulator.value, prepared, b)
        weight_scales = self._load_row(scales.to(F32))
        for row, (tail, row_accumulators) in enumerate(zip(tails, accumulators, strict=True)):
            for vector, (accumulator, scale) in enumerate(
                zip(row_accumulators, weight_scales, strict=True)
            ):
                value = (
                    accumulator.value.to(F32) * tail.to(F32)[0]
                    if self._is_a_int8
                    else accumulator.value
                )
                destination = self._output + (row * self._vectors + vector) * self._lanes
                destination.store(fma(value, scale, destination.load(self._lanes)))

    def _initial_values(self, tail: Pointer, zero_points: Pointer) -> list[Expr]:
        """The initial values of one row's accumulators, which for int8 correct for zero points."""
        if not self._is_a_int8:
            return [self._code.constant(0, F32, self._lanes)] * self._vectors
        offset = dot_products.u8_offset(self._code.target)
        a_sum = tail[1].splat(self._lanes)
        if self._types.has_zero_points:
            return [(offset - zero_point) * a_sum for zero_point in self._load_row(zero_points)]
        return [a_sum * (offset - 2 ** (self._types.bits - 1))] * self._vectors

    def _unpack(self, words: list[Expr], part: int, zero_points: Pointer) -> list[list[Expr]]:
        """Extract the weights of K iteration `part` from each vector of packed words."""
        bits = self._types.bits
        if self._is_a_int8:
            mask = (2**bits - 1) * _EACH_BYTE
            values = words if bits == 8 else [word >> bits * part & mask for word in words]
            return [self._prepare(value, is_signed=False) for value in values]
        floats = [self._to_floats(word, part) for word in words]
        if self._types.has_zero_points:
            floats = [
                x - zero_point
                for x, zero_point in zip(floats, self._load_row(zero_points.to(F32)), strict=True)
            ]
        return [[x] for x in floats]

    def _to_floats(self, words: Expr, part: int) -> Expr:
        """Convert one weight of each word to f32."""
        bits, table = self._types.bits, self._types.codebook
        nibble, shift = divmod(bits * part, 4)
        if not table and bits <= 4 and has_fast_look_up(self._code.target, words.lanes):
            middle = 2 ** (bits - 1)
            table = tuple(((code >> shift) + middle) % 2**bits - middle for code in range(16))
        if table:
            return look_up(table, words >> 4 * nibble)
        # The left shift drops the later weights, and the right shift sign-extends this one.
        return ((words << 32 - bits * (part + 1)) >> 32 - bits).to(F32)

    def _prepare(self, x: Expr, is_signed: bool) -> list[Expr]:
        is_7_bit = self._types.bits < 8
        return dot_products.prepare_int8(x, is_signed, is_7_bit) if self._is_a_int8 else [x]

    def _multiply_add(self, accumulator: Expr, a: list[Expr], b: list[Expr]) -> Expr:
        if self._is_a_int8:
            return dot_products.dot_int8(accumulator, b, a)
        return fma(a[0], b[0], accumulator)
