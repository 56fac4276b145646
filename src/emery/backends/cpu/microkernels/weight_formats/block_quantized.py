"""Block-quantized weights, which the microkernel unpacks in registers.

Each block along K has its own scales, so it is accumulated separately:

    output = 0
    for block along K:
        accumulators = 0, or the zero points' correction if A is int8
        for k in block:
            accumulators[:MR, :NR] += A[:MR, k] * unpack(panel[k, :NR])
        output += accumulators * the weights' scales (* A's scale, if it is int8)

A GEMV does that for each `KPart`, and adds up the parts.
"""

import math
import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.microkernels.multipliers import F32_FMA
from emery.backends.cpu.microkernels.protocols import (
    WORD_BYTES,
    KPart,
    Multiplier,
    TileProduct,
    WeightFormat,
)
from emery.base import dim, tuning
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.dim import Size
from emery.base.dtypes import F32, I32, U8
from emery.base.target import CACHE_LINE
from emery.codegen import dot_products
from emery.codegen.expr import Expr, Index, fma, minimum
from emery.codegen.permutes import has_fast_look_up, look_up
from emery.codegen.pointer import Pointer, Variable

BLOCK_TAIL_WORDS = 2  # A quantized block of A ends in its scale and the sum of its values.
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class BlockQuantizedWeights(WeightFormat):
    """Weights of up to 8 bits, with a scale for each block along K.

    For each block, a panel has rows of words of quantized weights, a row of scales, and perhaps a
    row of zero points. If A is f32, the weights are signed and the zero points are f32. If A is i8,
    the weights are unsigned, the zero points are i32, and K includes the tails of A's blocks.
    With a `codebook`, A is f32 and the weights are 4-bit indices into it.
    """

    given_bits: int
    block_size: int
    has_zero_points: bool
    codebook: tuple[float, ...]
    multiplier: Multiplier = F32_FMA

    @property
    def bits(self) -> int:
        """The bits of a weight in a panel."""
        return next(width for width in (2, 4, 8) if width >= self.given_bits)

    @property
    def is_a_int8(self) -> bool:
        return self.multiplier.a_dtype != F32

    @property
    def weight_rows(self) -> int:
        """The rows of a panel that one block's quantized weights take."""
        return self.block_size * self.bits // (8 * WORD_BYTES)

    @property
    def block_rows(self) -> int:
        """The rows of a panel that one block takes, with its scales and zero points."""
        return self.weight_rows + 1 + self.has_zero_points

    @property
    def block_depth(self) -> int:
        return self.block_size + self.is_a_int8 * BLOCK_TAIL_WORDS * WORD_BYTES

    @property
    def gemv_part(self) -> KPart:
        depth = dim.ceil_divide(tuning.BLOCK_GEMV_PART, self.block_size) * self.block_depth
        return KPart(depth, depth)

    def panel_rows(self, k: Size) -> Size:
        return k // self.block_depth * self.block_rows

    def encode(self, weights: np.ndarray, *qparams: np.ndarray) -> np.ndarray:
        """The weights are [..., N][block][byte]. Scales and any zero points are [..., N][block]."""
        scales, *zero_points = qparams
        middle, given_middle = 2 ** (self.bits - 1), 2 ** (self.given_bits - 1)
        if self.given_bits != self.bits:  # They are widened, and moved to the middle of the range.
            codes = unpack_fields(weights, self.given_bits, self.block_size)
            weights = pack_fields(codes + (middle - given_middle), self.bits)
        if self.is_a_int8:
            zero_points = [points.astype(I32) + (middle - given_middle) for points in zero_points]
        elif not self.codebook:
            # Flipping each weight's top bit subtracts half the range, and makes it signed.
            weights = weights ^ U8.type(255 // (2 * middle - 1) * middle)
            zero_points = [points.astype(F32) - given_middle for points in zero_points]
        parts = [weights, *(each[..., None] for each in (scales, *zero_points))]
        words = np.concatenate([np.ascontiguousarray(part).view(I32) for part in parts], -1)
        return words.reshape(*scales.shape[:-1], scales.shape[-1] * self.block_rows).mT

    def multiply(self, product: TileProduct, output: Pointer) -> None:
        _BlockLoop(self, product, output).emit()


class _BlockLoop:
    """Accumulates each block in registers, then scales it and adds it to `output`."""

    def __init__(
        self, weights: BlockQuantizedWeights, product: TileProduct, output: Pointer
    ) -> None:
        self._code, self._product, self._output = product.code, product, output
        self._format, self._multiplier = weights, weights.multiplier
        self._vectors, self._lanes = product.tile.vectors, product.tile.lanes
        self._is_a_int8 = weights.is_a_int8

    def emit(self) -> None:
        code, product, output = self._code, self._product, self._output
        assert product.b_prefetch
        cursors = code.variable(product.panel.address), code.variable(product.b_prefetch[0])
        product.start_output(output)
        if product.rows > 1:
            self._sum_blocks(0, product.k_iterations, *cursors)
            return
        step = self._format.k_iterations(self._format.gemv_part.depth)
        self._output = code.stack_array(F32, product.tile.nr)
        for first in code.loop(product.k_iterations, step=step):
            product._replace(accumulates=False).start_output(self._output)
            self._sum_blocks(first, minimum(first + step, product.k_iterations), *cursors)
            totals = map(operator.add, self._load_row(output), self._load_row(self._output))
            for vector, total in enumerate(totals):
                (output + vector * self._lanes).store(total)

    def _sum_blocks(self, first: Index, stop: Index, block: Variable, upcoming: Variable) -> None:
        """Sum a range of K iterations. The variables are the panel's cursor and the prefetch's."""
        code, weights, product = self._code, self._format, self._product
        assert product.b_prefetch
        a_rows, prefetch_stride = product.a_rows(0), product.b_prefetch[1]
        block_bytes = weights.block_rows * product.tile.nr * WORD_BYTES
        block_iterations = weights.k_iterations(weights.block_depth)
        for k in code.loop(stop, first, block_iterations):
            start = code.pointer(block.value, I32)
            if product.rows == 1:  # GEMV
                lines = range(0, block_bytes, CACHE_LINE)
                is_short = len(lines) <= tuning.MAX_UNROLLED_PREFETCHES
                for line in lines if is_short else code.loop(block_bytes, step=CACHE_LINE):
                    code.pointer(block.value + (tuning.GEMV_PREFETCH_BYTES + line), I32).prefetch()
            else:
                for _ in code.loop(block_bytes, step=tuning.B_PREFETCH_SPACING):
                    code.pointer(upcoming.value, I32).prefetch()
                    upcoming.value += prefetch_stride
            self._accumulate_block([row + k for row in a_rows], start, product.panel_stride)
            block.value += product.panel_stride * (weights.block_rows * WORD_BYTES)

    def _load_row(self, start: Pointer) -> list[Expr]:
        return [(start + vector * self._lanes).load(self._lanes) for vector in range(self._vectors)]

    def _accumulate_block(
        self, a_rows: list[Pointer], weights: Pointer, panel_stride: Index
    ) -> None:
        code, layout = self._code, self._format
        scales = weights + panel_stride * layout.weight_rows
        zero_points = scales + panel_stride
        # If A is int8, each block ends in its scale and the sum of its values.
        tails = [row + layout.block_size // WORD_BYTES for row in a_rows]
        accumulators = [
            list(map(code.variable, self._initial_values(tail, zero_points))) for tail in tails
        ]
        # The K iterations that one row of packed words serves.
        per_row = (8 if self._is_a_int8 else 8 * WORD_BYTES) // layout.bits
        unroll = math.gcd(max(tuning.MAX_BLOCK_K_UNROLL // per_row, 1), layout.weight_rows)
        for first in code.loop(layout.weight_rows, step=unroll):
            for word_row, part in (
                (first + n, part) for n in range(unroll) for part in range(per_row)
            ):
                words = self._load_row(weights + word_row * panel_stride)
                a_values = (row[word_row * per_row + part].splat(self._lanes) for row in a_rows)
                b_values = self._unpack(words, part, zero_points)
                for a, row_accumulators in zip(a_values, accumulators, strict=True):
                    prepared = self._multiplier.prepare_a(a)
                    for accumulator, b in zip(row_accumulators, b_values, strict=True):
                        accumulator.value = self._multiplier.multiply_add(
                            accumulator.value, prepared, b
                        )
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
        if self._format.has_zero_points:
            return [(offset - zero_point) * a_sum for zero_point in self._load_row(zero_points)]
        return [a_sum * (offset - 2 ** (self._format.bits - 1))] * self._vectors

    def _unpack(self, words: list[Expr], part: int, zero_points: Pointer) -> list[list[Expr]]:
        """Extract the weights of K iteration `part` from each vector of packed words."""
        bits = self._format.bits
        if self._is_a_int8:
            mask = (2**bits - 1) * _EACH_BYTE
            values = words if bits == 8 else [word >> bits * part & mask for word in words]
            return [self._multiplier.prepare_b(value) for value in values]
        floats = [self._to_floats(word, part) for word in words]
        if self._format.has_zero_points:
            floats = [
                x - zero_point
                for x, zero_point in zip(floats, self._load_row(zero_points.to(F32)), strict=True)
            ]
        return [[x] for x in floats]

    def _to_floats(self, words: Expr, part: int) -> Expr:
        """Convert one weight of each word to f32."""
        bits, table = self._format.bits, self._format.codebook
        nibble, shift = divmod(bits * part, 4)
        if not table and bits <= 4 and has_fast_look_up(self._code.target, words.lanes):
            middle = 2 ** (bits - 1)
            table = tuple(((code >> shift) + middle) % 2**bits - middle for code in range(16))
        if table:
            return look_up(table, words >> 4 * nibble)
        # The left shift drops the later weights, and the right shift sign-extends this one.
        return ((words << 32 - bits * (part + 1)) >> 32 - bits).to(F32)
