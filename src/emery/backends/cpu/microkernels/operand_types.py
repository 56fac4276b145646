"""The operand types of the GEMM microkernel, and the instructions that multiply them.

One K iteration takes a 32-bit word from each row of A: one f32, two bf16 or four int8 values.
"""

from dataclasses import dataclass

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import F32, HALF_FLOATS, I8, I32, U8
from emery.base.target import Target
from emery.codegen import dot_products, half_floats
from emery.codegen.dot_products import Registers
from emery.codegen.expr import Expr, fma

WORD_BYTES = 4
BLOCK_TAIL_WORDS = 2  # A quantized block of A ends in its scale and the sum of its values.


@dataclass(frozen=True)
class OperandTypes:
    """The dtypes of A and B: f32 times f32, f16 or bf16; bf16 times bf16; or u8 times i8."""

    a: np.dtype = F32
    b: np.dtype = F32

    @property
    def k_per_word(self) -> int:
        return WORD_BYTES // self.a.itemsize

    @property
    def a_word(self) -> np.dtype:
        """The dtype in which A is loaded."""
        return F32 if self.a == F32 else I32

    @property
    def panel_dtype(self) -> np.dtype:
        """The dtype of a panel's entry for one column and one K iteration."""
        return self.b if self.a == F32 else I32

    @property
    def accumulator_dtype(self) -> np.dtype:
        return I32 if self.a == U8 else F32

    def k_iterations(self, k: Size) -> Size:
        return (k + self.k_per_word - 1) // self.k_per_word

    def panel_rows(self, k: Size) -> Size:
        return self.k_iterations(k)

    def operand_registers(self, target: Target) -> int:
        """How many vector registers an operand takes after `prepare_a` or `prepare_b`."""
        return dot_products.int8_operand_registers(target) if self.a in (U8, I8) else 1

    def prepare_a(self, words: Expr) -> Registers:
        """Convert loaded words of A to the form that `multiply_add` takes."""
        return dot_products.prepare_int8(words, is_signed=False) if self.a == U8 else [words]

    def prepare_b(self, packed: Expr) -> Registers:
        """Convert a vector of a panel to the form that `multiply_add` takes."""
        if self.a == U8:
            return dot_products.prepare_int8(packed, is_signed=True)
        return [half_floats.to_f32(packed) if packed.dtype in HALF_FLOATS else packed]

    def multiply_add(self, accumulator: Expr, a: Registers, b: Registers) -> Expr:
        if self.a == U8:
            return dot_products.dot_int8(accumulator, a, b)
        if self.a == F32:
            return fma(a[0], b[0], accumulator)
        return dot_products.dot_bf16(accumulator, a[0], b[0])


@dataclass(frozen=True)
class BlockQuantizedTypes(OperandTypes):
    """The types for weights of 2, 4 or 8 bits with a scale for each block along K.

    For each block, a panel has rows of words of quantized weights, a row of scales, and perhaps a
    row of zero points. If A is f32, the weights are signed and the zero points are f32. If A is i8,
    the weights are unsigned, the zero points are i32, and K includes the tails of A's blocks.
    With a `codebook`, A is f32 and the weights are 4-bit indices into it.
    """

    b: np.dtype = I32
    bits: int = 4
    block_size: int = 32
    has_zero_points: bool = False
    codebook: tuple[float, ...] = ()

    @property
    def weight_rows(self) -> int:
        """The rows of a panel that one block's quantized weights take."""
        return self.block_size * self.bits // (8 * WORD_BYTES)

    @property
    def block_rows(self) -> int:
        """The rows of a panel that one block takes, with its scales and zero points."""
        return self.weight_rows + 1 + self.has_zero_points

    @property
    def block_iterations(self) -> int:
        """The K iterations of one block, which are its words in a row of A."""
        return (
            self.block_size if self.a == F32 else self.block_size // WORD_BYTES + BLOCK_TAIL_WORDS
        )

    def panel_rows(self, k: Size) -> Size:
        return self.k_iterations(k) // self.block_iterations * self.block_rows


F32_OPERANDS = OperandTypes()
