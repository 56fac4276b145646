"""Convert between f32 and f16 or bf16, mostly in integer arithmetic that every CPU has."""

import numpy as np

from emery.base.dtypes import F16, F32, I32, U16, U32
from emery.base.target import Target
from emery.codegen.expr import Expr, select, type_text

_DROPPED_BITS = 13  # The mantissa bits that f32 has and f16 lacks.
_BIAS_DIFFERENCE = (127 - 15) << 23
# Bit patterns of 16-bit floats.
_F16_MIN_NORMAL, _F16_INFINITY, _F16_NAN, _BF16_NAN = 0x0400, 0x7C00, 0x7E00, 0x7FC0
# Bit patterns of f32: infinity, 2⁻¹⁴ (the smallest normal f16), and 2¹⁶ (too large for f16).
_F32_INFINITY, _F32_MIN_NORMAL_F16, _F32_OVERFLOWS_F16 = 0x7F800000, 0x38800000, 0x47800000


def has_f16_conversion(target: Target) -> bool:
    return target.has("f16c") or target.architecture == "aarch64"


def to_f32(x: Expr) -> Expr:
    """Widen f16 or bf16 to f32."""
    bits = x.bitcast(U16).to(U32)
    if x.dtype != F16:
        return (bits << 16).bitcast(F32)
    if has_f16_conversion(x.code.target):
        half_type = "half" if x.lanes == 1 else f"<{x.lanes} x half>"
        half = x.code.assign(f"bitcast {x} to {half_type}")
        return x.code.emit(f"fpext {half_type} {half} to {type_text(F32, x.lanes)}", F32, x.lanes)
    magnitude = bits & 0x7FFF
    normal = (magnitude << _DROPPED_BITS) + _BIAS_DIFFERENCE
    subnormal = (magnitude.bitcast(I32).to(F32) * 2.0**-24).bitcast(U32)
    unsigned = select(magnitude >= _F16_INFINITY, normal | _F32_INFINITY, normal)
    unsigned = select(magnitude < _F16_MIN_NORMAL, subnormal, unsigned)
    return (unsigned | (bits & 0x8000) << 16).bitcast(F32)


def from_f32(x: Expr, dtype: np.dtype) -> Expr:
    """Narrow f32 to f16 or bf16, rounding to nearest even."""
    bits = x.bitcast(U32)
    if dtype != F16:
        return select(x.ne(x), _BF16_NAN, _shift_right_rounded(bits, 16)).to(U16).bitcast(dtype)
    magnitude = bits & 0x7FFFFFFF
    # At 0.5, f32's ULP equals f16's smallest subnormal, so the addition does the rounding.
    subnormal = (magnitude.bitcast(F32) + 0.5).bitcast(U32) & 0x7FF
    finite = select(
        magnitude < _F32_MIN_NORMAL_F16,
        subnormal,
        _shift_right_rounded(magnitude - _BIAS_DIFFERENCE, _DROPPED_BITS),
    )
    unsigned = select(
        x.ne(x), _F16_NAN, select(magnitude >= _F32_OVERFLOWS_F16, _F16_INFINITY, finite)
    )
    return (unsigned | (bits >> 16) & 0x8000).to(U16).bitcast(dtype)


def _shift_right_rounded(bits: Expr, dropped: int) -> Expr:
    """Shift right by `dropped` bits, rounding to nearest even."""
    return (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped
