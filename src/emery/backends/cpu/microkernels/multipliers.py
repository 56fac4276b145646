"""The multipliers of the GEMM microkernel, one for each kind of multiply-add instruction."""

from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.microkernels.protocols import Multiplier
from emery.base import tuning
from emery.base.dtypes import F32, I8, I16, I32, U8, dtype_named
from emery.base.target import Target, has_fast_int16, has_vnni
from emery.codegen import dot_products
from emery.codegen.dot_products import Registers
from emery.codegen.expr import Expr, fma


@dataclass(frozen=True)
class F32Fma(Multiplier):
    a_dtype = accumulator_dtype = F32

    def speedup(self, target: Target) -> float:
        return 1

    def multiply_add(self, accumulator: Expr, a: Registers, b: Registers) -> Expr:
        return fma(a[0], b[0], accumulator)


F32_FMA = F32Fma()


@dataclass(frozen=True)
class Bf16Dot(Multiplier):
    """Pairs of bf16, accumulated in f32."""

    accumulator_dtype = F32

    @property
    def a_dtype(self) -> np.dtype:
        return dtype_named("bf16")  # Not at import, since few models need ml_dtypes.

    def speedup(self, target: Target) -> float:
        return 2

    def multiply_add(self, accumulator: Expr, a: Registers, b: Registers) -> Expr:
        return dot_products.dot_bf16(accumulator, a[0], b[0])


@dataclass(frozen=True)
class Int16Dot(Multiplier):
    """Pairs of i16, accumulated in i32, which wraps around."""

    a_dtype, accumulator_dtype = I16, I32

    def speedup(self, target: Target) -> float:
        if has_vnni(target):
            return 2
        return tuning.PMADDWD_SPEEDUP if has_fast_int16(target) else 1

    def temporary_registers(self, target: Target) -> int:
        return 0 if has_vnni(target) else 2  # With only one, LLVM spills accumulators.

    def prepare_a(self, words: Expr) -> Registers:
        return [dot_products.broadcast_as_float(words)]

    def prepare_b(self, words: Expr) -> Registers:
        return [dot_products.pinned(words)]

    def multiply_add(self, accumulator: Expr, a: Registers, b: Registers) -> Expr:
        return dot_products.dot_int16(accumulator, a[0], b[0])


@dataclass(frozen=True)
class Int8Dot(Multiplier):
    """Four u8 times four i8, accumulated exactly in i32. B has the type that A has not.

    `pairs_fit_i16` promises that no sum of two neighboring products overflows 16 bits.
    """

    is_a_signed: bool = False
    pairs_fit_i16: bool = False
    accumulator_dtype = I32

    @property
    def a_dtype(self) -> np.dtype:
        return I8 if self.is_a_signed else U8

    def speedup(self, target: Target) -> float:
        if dot_products.int8_operand_registers(target) == 1:
            return 4
        return 2 if self.operand_registers(target) == 1 else 1

    def operand_registers(self, target: Target) -> int:
        return dot_products.int8_operand_registers(target, self.pairs_fit_i16)

    def temporary_registers(self, target: Target) -> int:
        return 0 if dot_products.int8_operand_registers(target) == 1 else 2

    def prepare_a(self, words: Expr) -> Registers:
        if self.pairs_fit_i16 and dot_products.int8_operand_registers(words.code.target) == 2:
            words = dot_products.broadcast_as_float(words)
        return dot_products.prepare_int8(words, self.is_a_signed, self.pairs_fit_i16)

    def prepare_b(self, words: Expr) -> Registers:
        return dot_products.prepare_int8(words, not self.is_a_signed, self.pairs_fit_i16)

    def multiply_add(self, accumulator: Expr, a: Registers, b: Registers) -> Expr:
        return dot_products.dot_int8(accumulator, *((b, a) if self.is_a_signed else (a, b)))
