"""What a register tile multiplies, in each precision.

A step of its loop takes one word of 32 bits from each left row: an f32, two bf16 or four bytes.
"""

from dataclasses import dataclass

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import F32, HALF_FLOATS, I8, I32, U8
from emery.codegen import dot_products, half_floats
from emery.codegen.dot_products import Registers
from emery.codegen.expr import Expr, fma
from emery.codegen.target import Target

WORD_BYTES = 4
BLOCK_TAIL_WORDS = 2  # A block of quantized left elements ends in their scale and their sum.


@dataclass(frozen=True)
class OperandTypes:
    """f32 times f32, f16 or bf16; bf16 times bf16; or u8 times i8."""

    a: np.dtype = F32
    b: np.dtype = F32

    @property
    def k_per_word(self) -> int:
        return WORD_BYTES // self.a.itemsize

    @property
    def a_word(self) -> np.dtype:
        return F32 if self.a == F32 else I32

    @property
    def panel_dtype(self) -> np.dtype:
        """Of what a panel holds for one column and one step."""
        return self.b if self.a == F32 else I32

    @property
    def accumulator_dtype(self) -> np.dtype:
        return I32 if self.a == U8 else F32

    def k_iterations(self, depth: Size) -> Size:
        return (depth + self.k_per_word - 1) // self.k_per_word

    def panel_rows(self, depth: Size) -> Size:
        return self.k_iterations(depth)

    def operand_registers(self, target: Target) -> int:
        """How many a prepared factor takes."""
        return dot_products.int8_operand_registers(target) if self.a in (U8, I8) else 1

    def prepare_a(self, words: Expr) -> Registers:
        return dot_products.prepare_int8(words, is_signed=False) if self.a == U8 else [words]

    def prepare_b(self, stored: Expr) -> Registers:
        if self.a == U8:
            return dot_products.prepare_int8(stored, is_signed=True)
        return [half_floats.to_f32(stored) if stored.dtype in HALF_FLOATS else stored]

    def multiply_add(self, total: Expr, left: Registers, right: Registers) -> Expr:
        if self.a == U8:
            return dot_products.dot_int8(total, left, right)
        if self.a == F32:
            return fma(left[0], right[0], total)
        return dot_products.dot_bf16(total, left[0], right[0])


@dataclass(frozen=True)
class BlockQuantizedTypes(OperandTypes):
    """Weights of 4 or 8 `bits`, with a scale for each block of `size` along the depth.

    For each block a panel has rows of words of levels, a row of scales, and if it `has_zeros` one
    of zero points. With f32 on the left, levels are signed and zero points are f32. With i8 there,
    levels are unsigned, zero points are i32, and the depth counts the blocks' tails.
    """

    b: np.dtype = I32
    bits: int = 4
    block_size: int = 32
    has_zero_points: bool = False

    @property
    def weight_rows(self) -> int:
        return self.block_size * self.bits // (8 * WORD_BYTES)

    @property
    def block_rows(self) -> int:
        return self.weight_rows + 1 + self.has_zero_points

    @property
    def block_iterations(self) -> int:
        return self.block_size if self.a == F32 else self.block_size // WORD_BYTES + BLOCK_TAIL_WORDS

    def panel_rows(self, depth: Size) -> Size:
        return self.k_iterations(depth) // self.block_iterations * self.block_rows


F32_OPERANDS = OperandTypes()
