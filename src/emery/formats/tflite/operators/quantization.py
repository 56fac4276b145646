"""Quantize, dequantize and requantize, with the rounding of TFLite's reference kernels."""

import numpy as np

from emery.base.dtypes import F32, F64, I32, I64
from emery.base.errors import ModelError
from emery.formats.tflite.graphs import QuantizationParameters, TfliteTensor
from emery.ops.terms import Term

_FRACTION_BITS = 31


def _constant(like: Term, array: np.ndarray, dtype: np.dtype) -> Term:
    return Term(like.build, like.build.constant(array, dtype))


def dequantize(quantized: Term, qparams: QuantizationParameters) -> Term:
    scale, zero_point, block_size = qparams
    dtype = quantized.value.dtype
    if block_size:
        per_block = _constant(quantized, scale, F32), _constant(quantized, zero_point, dtype)
        return quantized.op("DequantizeLinear", *per_block, axis=-1, block_size=block_size)
    if quantized.value.array is not None and dtype.itemsize == 1:  # Keep weights compressed.
        operands = (
            _constant(quantized, scale.ravel(), F32),
            _constant(quantized, zero_point.ravel(), dtype),
        )
        return quantized.op(
            "DequantizeLinear", *operands, axis=int(np.argmax(scale.shape or [1])) - scale.ndim
        )
    floats = quantized.cast(F32)
    centered = floats - _constant(floats, zero_point, F32) if zero_point.any() else floats
    return centered * _constant(floats, scale, F32)


def _round_half_away(x: Term) -> Term:
    """Round to nearest, ties away from zero. Adding 0.5 would round up 0.49999997 too."""
    nearly_half = float(np.nextafter(x.value.dtype.type(0.5), 0))
    magnitude = (x.op("Abs") + nearly_half).op("Floor")
    return (x < 0).where(-magnitude, magnitude)


def quantize(real: Term, qparams: QuantizationParameters, dtype: np.dtype) -> Term:
    scaled = _round_half_away(real / _constant(real, qparams.scale, F32))
    quantized = scaled + _constant(real, qparams.zero_point, F32)
    limits = np.iinfo(dtype)
    return quantized.op("Clip", float(limits.min), float(limits.max)).cast(dtype)


def round_like(
    real: Term, tensor: TfliteTensor | None, read_as: TfliteTensor | None = None
) -> Term:
    """Round to the values that `tensor` can hold, if it is quantized.

    With `read_as`, return what the same integers mean in that tensor.
    """
    if not tensor or not tensor.quantization:
        return real
    integers = quantize(real, tensor.quantization, tensor.dtype)
    return dequantize(integers, (read_as and read_as.quantization) or tensor.quantization)


def rescale_floating_point(accumulators: Term, multiplier: np.ndarray) -> Term:
    scaled = accumulators.cast(F64) * _constant(accumulators, multiplier, F64)
    return _round_half_away(scaled).cast(I64)


def rescale_fixed_point(accumulators: Term, multiplier: np.ndarray) -> Term:
    """Multiply in fixed point, which rounds twice: after the fraction, and after the shift."""
    fraction, exponent = np.frexp(multiplier)
    factor = np.floor(fraction * 2**_FRACTION_BITS + 0.5) * 2.0 ** np.maximum(exponent, 0)
    shift = np.clip(-exponent, 0, 2 * _FRACTION_BITS).astype(I64)
    product = accumulators * _constant(accumulators, factor, I64) + 2 ** (_FRACTION_BITS - 1)
    high = product.op("BitShift", _FRACTION_BITS, direction="RIGHT")
    half = (1 << shift) >> 1
    # The second rounding breaks ties away from zero.
    nudge = (high < 0).where(
        *(_constant(accumulators, n, I64) for n in (np.maximum(half - 1, 0), half))
    )
    return (high + nudge).op("BitShift", _constant(accumulators, shift, I64), direction="RIGHT")


def requantization_multiplier(
    x: QuantizationParameters, weights: QuantizationParameters, result: QuantizationParameters
) -> np.ndarray:
    """Return the factor from accumulators to the result's scale, for each output channel."""
    with np.errstate(all="ignore"):
        multiplier = x.scale.astype(F64) * weights.scale.ravel() / result.scale.astype(F64)
    if not (np.isfinite(multiplier) & (multiplier >= 0) & (multiplier < 2**16)).all():
        raise ModelError("its scales are not positive, or differ too much")
    return multiplier


def clamp_to_quantized(
    scaled: Term, result: QuantizationParameters, dtype: np.dtype, bounds: tuple[float, float]
) -> Term:
    """Add the zero point, and clamp to the dtype's range and to the real-valued `bounds`."""
    ends = np.array(bounds) / result.scale.item()
    zero_point = int(result.zero_point.item())
    limits = np.iinfo(dtype)
    low, high = np.clip(np.trunc(ends + np.sign(ends) / 2) + zero_point, limits.min, limits.max)
    return (scaled + zero_point).op("Clip", int(low), int(high)).cast(I32).cast(dtype)
