"""DequantizePacked: the block formats of GGUF files. Each decoder takes [block][byte]."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F16, F32, FLOATS, I8, DtypeSet, dtype_named
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops.checks import check_shape, common_dtype
from emery.ops.registry import operator

_NONLINEAR_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], F32
)
# Twice the values of a 4-bit float, whose scales are therefore halved.
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], F32)


class _Format(NamedTuple):
    elements: int
    parts: tuple[int, ...]  # The bytes of each field of a block. `decode` takes the fields.
    decode: Callable[..., ndarray]


def _half(field: ndarray) -> ndarray:
    return field.copy().view(F16).astype(F32)


def _planes(field: ndarray, bits: int, run: int) -> ndarray:
    """Each `run` of bytes gives its lowest `bits` first, then its next, and so on."""
    runs = field.reshape(len(field), field.shape[1] // run, 1, run)
    planes = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (2**bits - 1)
    return planes.reshape(len(field), field.shape[1] * 8 // bits).astype(np.int16)


def _times(scales: ndarray, levels: ndarray) -> ndarray:
    """Each scale applies to an equal share of the levels."""
    return np.repeat(scales, levels.shape[1] // scales.shape[1], 1) * levels.astype(F32)


def _five_bits(high: ndarray, low: ndarray) -> ndarray:
    return _planes(low, 4, 16) + 16 * _planes(high, 1, 1)


def _with_minima(scale: ndarray, least: ndarray, factors: ndarray, levels: ndarray) -> ndarray:
    """The first half of `factors` multiplies `scale`, and the second `least`."""
    of_scale, of_least = np.split(factors.astype(F32), 2, 1)
    offsets = np.repeat(_half(least) * of_least, levels.shape[1] // of_least.shape[1], 1)
    return _times(_half(scale) * of_scale, levels) - offsets


def _six_bit_factors(field: ndarray) -> ndarray:
    scales, minima, rest = np.split(field, 3, 1)
    return np.hstack(
        [scales & 63, rest & 15 | scales >> 6 << 4, minima & 63, rest >> 4 | minima >> 6 << 4]
    )


def _q3_k(high: ndarray, low: ndarray, factors: ndarray, tops: ndarray, scale: ndarray) -> ndarray:
    factors = _planes(factors, 4, 8) + 16 * _planes(tops, 2, 4) - 32
    return _times(_half(scale) * factors, _planes(low, 2, 32) + 4 * _planes(high, 1, 32) - 4)


def _q5_k(scale: ndarray, least: ndarray, factors: ndarray, high: ndarray, low: ndarray) -> ndarray:
    levels = _planes(low, 4, 32) + 16 * _planes(high, 1, 32)
    return _with_minima(scale, least, _six_bit_factors(factors), levels)


def _q6_k(low: ndarray, high: ndarray, factors: ndarray, scale: ndarray) -> ndarray:
    levels = _planes(low, 4, 64) + 16 * _planes(high, 2, 32) - 32
    return _times(_half(scale) * factors.view(I8), levels)


def _iq4_xs(scale: ndarray, tops: ndarray, factors: ndarray, codes: ndarray) -> ndarray:
    factors = _planes(factors, 4, 1) + 16 * _planes(tops, 2, 1) - 32
    return _times(_half(scale) * factors, _NONLINEAR_LEVELS[_planes(codes, 4, 16)])


def _tq1_0(first: ndarray, second: ndarray, third: ndarray, scale: ndarray) -> ndarray:
    """A byte is a fraction in base 3, whose digits come out by multiplying."""
    fields = ((first, 5), (second, 5), (third, 4))
    shifted = np.hstack([field * 3**digit for field, digits in fields for digit in range(digits)])
    return _half(scale) * ((shifted.astype(np.int16) * 3 >> 8) - 1)


def _mxfp4(exponent: ndarray, codes: ndarray) -> ndarray:
    return np.ldexp(np.float32(1), exponent.astype(int) - 128) * _DOUBLED_FP4[_planes(codes, 4, 16)]


def _nvfp4(scales: ndarray, codes: ndarray) -> ndarray:
    # The scales have no sign, and so no NaN of negative sign: that pattern is their largest value.
    decoded = np.nan_to_num((scales & 127).view(dtype_named("f8e4m3fn")).astype(F32))
    return _times(np.where(scales == 255, 480, decoded) / 2, _DOUBLED_FP4[_planes(codes, 4, 8)])


_FORMATS: dict[str, _Format] = {
    "q4_0": _Format(32, (2, 16), lambda d, q: _half(d) * (_planes(q, 4, 16) - 8)),
    "q4_1": _Format(32, (2, 2, 16), lambda d, m, q: _half(d) * _planes(q, 4, 16) + _half(m)),
    "q5_0": _Format(32, (2, 4, 16), lambda d, *q: _half(d) * (_five_bits(*q) - 16)),
    "q5_1": _Format(32, (2, 2, 4, 16), lambda d, m, *q: _half(d) * _five_bits(*q) + _half(m)),
    "q8_0": _Format(32, (2, 32), lambda d, q: _half(d) * q.view(I8)),
    "q8_1": _Format(32, (2, 2, 32), lambda d, _, q: _half(d) * q.view(I8)),
    "q2_k": _Format(
        256,
        (16, 64, 2, 2),
        lambda f, q, d, m: _with_minima(d, m, _planes(f, 4, 16), _planes(q, 2, 32)),
    ),
    "q3_k": _Format(256, (32, 64, 8, 4, 2), _q3_k),
    "q4_k": _Format(
        256,
        (2, 2, 12, 128),
        lambda d, m, f, q: _with_minima(d, m, _six_bit_factors(f), _planes(q, 4, 32)),
    ),
    "q5_k": _Format(256, (2, 2, 12, 32, 128), _q5_k),
    "q6_k": _Format(256, (128, 64, 16, 2), _q6_k),
    "q8_k": _Format(256, (4, 256, 32), lambda d, q, _: d.copy().view(F32) * q.view(I8)),
    "iq4_nl": _Format(32, (2, 16), lambda d, q: _half(d) * _NONLINEAR_LEVELS[_planes(q, 4, 16)]),
    "iq4_xs": _Format(256, (2, 2, 4, 128), _iq4_xs),
    "tq1_0": _Format(256, (32, 16, 4, 2), _tq1_0),
    "tq2_0": _Format(256, (64, 2), lambda q, d: _half(d) * (_planes(q, 2, 32) - 1)),
    "mxfp4": _Format(32, (1, 16), _mxfp4),
    "nvfp4": _Format(64, (4, 32), _nvfp4),
    "q1_0": _Format(128, (2, 16), lambda d, q: _half(d) * (2 * _planes(q, 1, 1) - 1)),
    "q2_0": _Format(64, (2, 16), lambda d, q: _half(d) * (_planes(q, 2, 1) - 1)),
}
FORMATS = {f"gguf:{name}": layout for name, layout in _FORMATS.items()}


def _packed_type(
    context: InferenceContext,
    x: Value,
    *,
    format: str,
    shape: Sequence[int],
    output_dtype: np.dtype,
) -> TensorType:
    if format not in FORMATS:
        raise UnsupportedOperatorError(f"the format {format!r} is not one of {', '.join(FORMATS)}")
    layout = FORMATS[format]
    if not shape or shape[-1] % layout.elements or output_dtype not in FLOATS:
        raise ModelError(f"it must give floats in rows of whole blocks of {layout.elements}")
    common_dtype([x], DtypeSet("u8"))
    check_shape(context, x, math.prod(shape) // layout.elements * sum(layout.parts))
    return TensorType(output_dtype, tuple(shape))


@operator("DequantizePacked", _packed_type)
def dequantize_packed(
    x: ndarray, *, format: str, shape: Sequence[int], output_dtype: np.dtype = F32
) -> ndarray:
    layout = FORMATS[format]
    ends: Any = np.cumsum(layout.parts)
    return layout.decode(*np.split(x.reshape(-1, ends[-1]), ends[:-1], 1)).reshape(shape)
