"""Cast, CastLike and BitCast: conversions between dtypes, by value or by bit pattern."""

import numpy as np
from numpy import ndarray

from emery.base.dtypes import (
    BOOL,
    COMPLEX,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    MINIFLOATS,
    OBJECT,
    STORAGE_ONLY,
    U8,
    U64,
    bit_width,
    short_name,
)
from emery.base.errors import DtypeMismatchError, ExecutionError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import float_sizes
from emery.ops.checks import check_choice
from emery.ops.registry import composite, expansion, operator

_E8M0_BIAS, _E8M0_NAN = 127, 255


def _propagate_cast(x: Value, *, to: np.dtype, **_: object) -> ndarray | None:
    return x.known if to in (I32, I64) else None


def _cast_type(
    _: InferenceContext, x: Value, *, to: np.dtype, round_mode: str, **__: int
) -> TensorType:
    check_choice("round_mode", round_mode, ("up", "down", "nearest"))
    if x.dtype in COMPLEX and to not in COMPLEX:
        raise DtypeMismatchError(f"{short_name(x.dtype)} cannot be cast to {short_name(to)}")
    return TensorType(to, x.shape)


@operator("Cast", _cast_type, Trait.ELEMENTWISE, _propagate_cast)
def cast(x: ndarray, *, to: np.dtype, saturate: int = 1, round_mode: str = "up") -> ndarray:
    if x.dtype == to:
        return x
    if x.dtype in STORAGE_ONLY:
        x = x.astype(F32 if x.dtype in MINIFLOATS else I32)
    if to == OBJECT:
        return _format_numbers(x)
    if x.dtype == OBJECT:
        x = _parse_numbers(x, prefer_integers=to in INTEGERS)
    if short_name(to) == "f8e8m0":
        return _to_e8m0(x.astype(F64), saturate, round_mode).view(to)
    if to in MINIFLOATS:
        return _to_minifloat(x.astype(F64), to, saturate)
    if x.dtype not in FLOATS or to not in INTEGERS:
        return x.astype(to)
    # ONNX leaves floats out of range undefined; saturating gives one answer on every CPU.
    limits, wide = np.iinfo(to), x.astype(F64)
    too_large = wide >= float(limits.max)
    clamped = np.where(too_large | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(to)
    return np.where(too_large, to.type(limits.max), clamped)


@expansion("Cast")
def _restore_sizes(build: GraphBuilder, x: Value, *, to: np.dtype, **_: object) -> Value | None:
    """Keep sizes symbolic that were cast to floats and are cast back."""
    return float_sizes.truncated_sizes(build, x, to)


def _to_minifloat(x: ndarray, to: np.dtype, saturate: int) -> ndarray:
    """Convert to a float type of 8 bits or fewer, clamping to its finite range if `saturate`."""
    import ml_dtypes

    largest = float(ml_dtypes.finfo(to).max)
    return np.asarray(np.clip(x, -largest, largest) if saturate else x).astype(to)


def _to_e8m0(x: ndarray, saturate: int, round_mode: str) -> ndarray:
    """Encode as f8e8m0, which has an exponent and no mantissa. Return the bit patterns as u8."""
    fraction, exponent = np.frexp(np.abs(x))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    code = np.where(np.isinf(x), _E8M0_NAN, exponent - 1 + rounds_up + _E8M0_BIAS)
    code = np.where(x == 0, -1, code)
    clamped = np.clip(code, 0, _E8M0_NAN - 1)
    is_number = ~np.isnan(x) & (bool(saturate) | (code == clamped))
    return np.where(is_number, clamped, _E8M0_NAN).astype(U8)


def _format_numbers(x: ndarray) -> ndarray:
    """Format numbers as strings, with ONNX's spelling of NaN and infinity."""
    if x.dtype not in FLOATS:
        return (x.astype(U8) if x.dtype == BOOL else x).astype(str).astype(OBJECT)
    shortest = x.astype(F64 if x.dtype == F64 else F32).astype(str).astype(OBJECT)
    text = np.asarray(np.frompyfunc(lambda item: item.removesuffix(".0"), 1, 1)(shortest), OBJECT)
    for is_special, name in ((np.isnan(x), "NaN"), (x == np.inf, "INF"), (x == -np.inf, "-INF")):
        text[is_special] = name
    return text


def _parse_numbers(x: ndarray, prefer_integers: bool) -> ndarray:
    """Parse strings as f64, or as 64-bit integers if `prefer_integers` and all are integers.

    Large integers would lose digits if they went through a float.
    """
    text = x.astype(str)
    try:
        if prefer_integers and np.char.isdecimal(np.char.lstrip(text, "+- ")).all():
            return text.astype(I64 if np.char.count(text, "-").any() else U64)
        return text.astype(F64)
    except (ValueError, OverflowError) as error:
        raise ExecutionError(f"a string is not a number: {error}") from None


@composite("CastLike")
def cast_like(
    build: GraphBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return build.op("Cast", x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def _bit_cast_type(_: InferenceContext, x: Value, *, to: np.dtype) -> TensorType:
    if OBJECT in (x.dtype, to) or bit_width(x.dtype) != bit_width(to):
        raise DtypeMismatchError(f"{short_name(x.dtype)} cannot be bit-cast to {short_name(to)}")
    return TensorType(to, x.shape)


@operator("BitCast", _bit_cast_type, Trait.ELEMENTWISE)
def bit_cast(x: ndarray, *, to: np.dtype) -> ndarray:
    # Any byte but 0 and 1 would be an invalid Boolean in a kernel.
    return x.view(U8) != 0 if to == BOOL else x.view(to)
