"""Between quantized levels and real numbers, rounded as TFLite's reference kernels round."""

import numpy as np

from emery.base.dtypes import F32, F64, I32, I64
from emery.base.errors import ModelError
from emery.formats.tflite.graphs import Quantization
from emery.ops.terms import Term

_FRACTION_BITS = 31


def _constant(like: Term, array: np.ndarray, dtype: np.dtype) -> Term:
    return Term(like.build, like.build.constant(array, dtype))


def dequantized(levels: Term, quantization: Quantization) -> Term:
    (scale, zero), dtype = quantization, levels.value.dtype
    if levels.value.array is not None and dtype.itemsize == 1:  # In this form weights stay small.
        steps = _constant(levels, scale.ravel(), F32), _constant(levels, zero.ravel(), dtype)
        return levels.op(
            "DequantizeLinear", *steps, axis=int(np.argmax(scale.shape or [1])) - scale.ndim
        )
    wide = levels.cast(F32)
    return (wide - _constant(wide, zero, F32) if zero.any() else wide) * _constant(wide, scale, F32)


def _rounded(x: Term) -> Term:
    """Halves go away from zero. Adding a half would also round up the number just below one."""
    nearly_half = float(np.nextafter(x.value.dtype.type(0.5), 0))
    size = (x.op("Abs") + nearly_half).op("Floor")
    return (x < 0).where(-size, size)


def quantized(real: Term, quantization: Quantization, dtype: np.dtype) -> Term:
    steps = _rounded(real / _constant(real, quantization.scale, F32))
    limits, levels = np.iinfo(dtype), steps + _constant(real, quantization.zero, F32)
    return levels.op("Clip", float(limits.min), float(limits.max)).cast(dtype)


def scaled_in_floating_point(sums: Term, multiplier: np.ndarray) -> Term:
    return _rounded(sums.cast(F64) * _constant(sums, multiplier, F64)).cast(I64)


def scaled_in_fixed_point(sums: Term, multiplier: np.ndarray) -> Term:
    """It rounds twice: after multiplying by the fraction, and after shifting by the exponent."""
    fraction, exponent = np.frexp(multiplier)
    factor = np.floor(fraction * 2**_FRACTION_BITS + 0.5) * 2.0 ** np.maximum(exponent, 0)
    shift = np.clip(-exponent, 0, 2 * _FRACTION_BITS).astype(I64)
    product = sums * _constant(sums, factor, I64) + 2 ** (_FRACTION_BITS - 1)
    high, half = product.op("BitShift", _FRACTION_BITS, direction="RIGHT"), (1 << shift) >> 1
    nudge = (high < 0).where(*(_constant(sums, n, I64) for n in (np.maximum(half - 1, 0), half)))
    return (high + nudge).op("BitShift", _constant(sums, shift, I64), direction="RIGHT")


def multiplier_of(x: Quantization, weights: Quantization, result: Quantization) -> np.ndarray:
    """For each filter, from sums of products of levels to the result's levels."""
    with np.errstate(all="ignore"):
        multiplier = x.scale.astype(F64) * weights.scale.ravel() / result.scale.astype(F64)
    if not (np.isfinite(multiplier) & (multiplier >= 0) & (multiplier < 2**16)).all():
        raise ModelError("its scales are not positive, or lie too far apart")
    return multiplier


def as_levels(
    steps: Term, result: Quantization, dtype: np.dtype, bounds: tuple[float, float]
) -> Term:
    """`steps` count from the zero point, and are kept within the real `bounds`."""
    ends, zero = np.array(bounds) / result.scale.item(), int(result.zero.item())
    limits = np.iinfo(dtype)
    low, high = np.clip(np.trunc(ends + np.sign(ends) / 2) + zero, limits.min, limits.max)
    return (steps + zero).op("Clip", int(low), int(high)).cast(I32).cast(dtype)
