"""Sums of products within each 32-bit lane: of four bytes, or of two bf16.

A factor is first `prepared`, once, and then meets many others.
"""

import functools
import operator

import numpy as np

from emery.base.dtypes import F32, I8, I16, I32, U16
from emery.codegen import half_floats
from emery.codegen.expr import Expr
from emery.codegen.target import Target

Registers = list[Expr]

_SIGN_BITS = 0x80808080 - 2**32
# By the count of lanes.
_PAIR_SUMS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_SATURATING_PAIR_SUMS = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.lanes <= 8)


def _has_pair_sums(target: Target) -> bool:
    needed = {8: "avx2", 16: "avx512bw"}.get(target.lanes)
    return target.architecture == "x86_64" and (not needed or target.has(needed))


def _has_neon_dot(target: Target) -> bool:
    return target.has("dotprod") and target.lanes == 4


def has_bf16(target: Target) -> bool:
    return target.has("avx512bf16") or (target.has("bf16") and target.lanes == 4)


def int8_operand_registers(target: Target) -> int:
    """How many registers a prepared factor of bytes takes."""
    return 1 if _has_vnni(target) or _has_neon_dot(target) else 2 if _has_pair_sums(target) else 4


def u8_shift(target: Target) -> int:
    """NEON multiplies signed bytes alone, so each unsigned one counts for this much less."""
    return 128 if _has_neon_dot(target) else 0


def prepare_int8(words: Expr, is_signed: bool, is_small: bool = False) -> Registers:
    """If the unsigned factor `is_small`, below 128, sums of pairs cannot pass 16 bits."""
    target = words.code.target
    if _has_neon_dot(target) and not is_signed:
        return [words ^ _SIGN_BITS]
    if int8_operand_registers(target) == 1 or (
        is_small and _has_pair_sums(target) and words.lanes > 4
    ):
        return [words]
    if int8_operand_registers(target) == 4:
        return [
            (words << 24 - at) >> 24 if is_signed else words >> at & 255 for at in (0, 8, 16, 24)
        ]
    pairs = words.bitcast_lanes(I16 if is_signed else U16)
    return [(pairs << 8) >> 8 if is_signed else pairs & 255, pairs >> 8]


def dot_int8(total: Expr, unsigned: Registers, signed: Registers) -> Expr:
    """Exactly, on every target."""
    code, lanes = total.code, total.lanes

    def call(name: str, *operands: Expr | str) -> Expr:
        return code.call(f"llvm.{name}", *operands, returns=I32, lanes=lanes)

    if len(signed) == 4:
        return functools.reduce(operator.add, map(operator.mul, unsigned, signed), total)
    if len(signed) == 2:
        even, odd = (
            call(f"x86.{_PAIR_SUMS[lanes]}", *p) for p in zip(unsigned, signed, strict=True)
        )
        return total + (even + odd)
    factors = [words.bitcast_lanes(I8) for words in (*unsigned, *signed)]
    if _has_neon_dot(code.target):
        return call("aarch64.neon.sdot.v4i32.v16i8", total, *factors)
    if _has_vnni(code.target):
        return call(f"x86.avx512.vpdpbusd.{32 * lanes}", total, *factors)
    name = f"llvm.x86.{_SATURATING_PAIR_SUMS[lanes]}"
    pairs = code.call(name, *factors, returns=I16, lanes=2 * lanes)
    return total + call(f"x86.{_PAIR_SUMS[lanes]}", pairs, code.constant(1, I16, 2 * lanes))


def dot_bf16(total: Expr, left: Expr, right: Expr) -> Expr:
    code, lanes = total.code, total.lanes
    kind = f"<{2 * lanes} x bfloat>"
    factors = (f"{kind} {code.assign(f'bitcast {words} to {kind}')}" for words in (left, right))
    is_arm = code.target.architecture == "aarch64"
    name = "aarch64.neon.bfdot.v4f32.v8bf16" if is_arm else f"x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return code.call(f"llvm.{name}", total, *factors, returns=F32, lanes=lanes)


def to_bf16_flushing(x: Expr, bf16: np.dtype) -> Expr:
    """As a Cast does, but what is too small for the products to see may become zero."""
    if not x.code.target.has("avx512bf16") or x.lanes < 8:
        return half_floats.from_f32(x, bf16)
    kind = f"<{x.lanes} x bfloat>"
    rounded = x.code.call_as(kind, f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * x.lanes}", x)
    return x.code.emit(f"bitcast {rounded} to <{x.lanes} x i16>", bf16, x.lanes)
