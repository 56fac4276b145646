"""Signal processing: DFT, STFT, window functions and the mel filter bank."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from emery.base.dim import Size
from emery.base.dtypes import F32, F64, FLOATS
from emery.base.errors import ModelError
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops.checks import (
    check_rank,
    check_scalar,
    check_shape,
    common_dtype,
    known_size,
    resolve_axis,
)
from emery.ops.registry import composite, operator
from emery.ops.special import widen_half
from emery.ops.terms import Term, arange

_COMPLEX_BYTES = 16


def _as_complex(x: ndarray) -> ndarray:
    """Convert a last axis of (real) or (real, imaginary) to real or complex numbers."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the signal's last axis has {x.shape[-1]} parts, not 1 or 2")
    x = widen_half(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _as_pairs(x: ndarray) -> ndarray:
    """Convert complex numbers to a last axis of (real, imaginary)."""
    return np.stack([x.real, x.imag], -1)


def _forward_fft(signal: ndarray, length: int, axis: int, onesided: int) -> ndarray:
    """Compute a forward FFT along `axis`, as (real, imaginary) pairs."""
    check_memory_fits(_COMPLEX_BYTES * length * (signal.size // max(signal.shape[axis], 1)))
    if onesided and signal.dtype.kind != "c":
        return _as_pairs(np.fft.rfft(signal, length, axis))
    bins = np.arange(length // 2 + 1 if onesided else length)
    return _as_pairs(np.take(np.fft.fft(signal, length, axis), bins, axis))


def _resolve_signal_axis(axis: int, rank: int) -> int:
    if (resolved := resolve_axis(axis, rank)) == rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, not the signal")
    return resolved


def _dft_type(
    context: InferenceContext,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int,
    onesided: int,
) -> TensorType:
    check_rank(x, 2)
    sizes: list[Size | None] = [*x.shape[:-1], 1 if inverse and onesided else 2]
    signal_axis = known_size(context, axis) if axis else -2
    if isinstance(signal_axis, int):
        signal_axis = _resolve_signal_axis(signal_axis, x.rank)
        default_length = (
            2 * (x.shape[signal_axis] - 1) if inverse and onesided else x.shape[signal_axis]
        )
        length = known_size(context, dft_length) if dft_length else default_length
        sizes[signal_axis] = (
            length // 2 + 1 if length is not None and onesided and not inverse else length
        )
    else:
        sizes[:-1] = [None] * (x.rank - 1)
    return TensorType(common_dtype([x], FLOATS), context.fill_unknown(sizes))


@operator("DFT", _dft_type)
def dft(
    x: ndarray,
    dft_length: ndarray | None = None,
    axis: ndarray | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> ndarray:
    signal_axis = _resolve_signal_axis(-2 if axis is None else axis.item(), x.ndim)
    signal = _as_complex(x)
    length = None if dft_length is None else dft_length.item()
    if not inverse:
        return _forward_fft(
            signal, x.shape[signal_axis] if length is None else length, signal_axis, onesided
        )
    check_memory_fits(_COMPLEX_BYTES * (length or 0) * (x.size // max(x.shape[signal_axis], 1)))
    if onesided:
        if length and not signal.shape[signal_axis]:  # NumPy would read a bin that is not there.
            signal = signal.sum(signal_axis, keepdims=True)
        return np.fft.irfft(signal, length, signal_axis)[..., None]
    return _as_pairs(np.fft.ifft(signal, length, signal_axis))


def _stft_type(
    context: InferenceContext,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> TensorType:
    check_rank(signal, 2, 3)
    step, samples = known_size(context, frame_step), signal.shape[1]
    length = (
        window.size if window else known_size(context, frame_length) if frame_length else samples
    )
    frames = bins = None
    if length is not None:
        check_shape(context, window, length)
        context.require_at_least(samples, length, "the lengths of the signal and of a frame")
        bins = length // 2 + 1 if onesided else length
        frames = None if step is None else (samples - length) // step + 1
    shape = context.fill_unknown([signal.shape[0], frames, bins, 2])
    return TensorType(common_dtype([signal, window], FLOATS), shape)


@operator("STFT", _stft_type)
def stft(
    signal: ndarray,
    frame_step: ndarray,
    window: ndarray | None = None,
    frame_length: ndarray | None = None,
    *,
    onesided: int = 1,
) -> ndarray:
    default_length = signal.shape[1] if window is None else len(window)
    length = default_length if frame_length is None else frame_length.item()
    if frame_step.item() < 1:
        raise ValueError(f"frame_step is {frame_step.item()}, but must be positive")
    samples = _as_complex(signal if signal.ndim == 3 else signal[..., None])
    starts = np.arange(0, samples.shape[1] - length + 1, frame_step.item())
    check_memory_fits(_COMPLEX_BYTES * len(samples) * len(starts) * length)
    frames = samples[:, starts[:, None] + np.arange(length)]
    return _forward_fft(
        frames if window is None else frames * widen_half(window), length, -1, onesided
    )


def _cosine_sum(
    build: GraphBuilder, size: Value, coefficients: Sequence[float], periodic: int, dtype: np.dtype
) -> Value:
    """Build a cosine-sum window, whose k-th term is `coefficients[k] * cos(k * angle)`."""
    count = Term(build, size).reshape()
    angles = arange(build, count.value).cast(F64) * (2 * np.pi) / (count.cast(F64) - (not periodic))
    terms = ((angles * k).op("Cos") * c for k, c in enumerate(coefficients[1:], 1))
    return (functools.reduce(Term.add_optional, terms) + coefficients[0]).cast(dtype).value


@composite("HannWindow")
def hann_window(
    build: GraphBuilder, size: Value, *, output_datatype: np.dtype = F32, periodic: int = 1
) -> Value:
    return _cosine_sum(build, size, (0.5, -0.5), periodic, output_datatype)


@composite("HammingWindow")
def hamming_window(
    build: GraphBuilder,
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: np.dtype = F32,
    periodic: int = 1,
) -> Value:
    return _cosine_sum(build, size, (alpha, -beta), periodic, output_datatype)


@composite("BlackmanWindow")
def blackman_window(
    build: GraphBuilder, size: Value, *, output_datatype: np.dtype = F32, periodic: int = 1
) -> Value:
    return _cosine_sum(build, size, (0.42, -0.5, 0.08), periodic, output_datatype)


def _mel_type(
    context: InferenceContext,
    bands: Value,
    dft_length: Value,
    *rest: Value,
    output_datatype: np.dtype,
) -> TensorType:
    for value in rest:
        check_scalar(context, value)
    length = known_size(context, dft_length)
    sizes = [None if length is None else length // 2 + 1, known_size(context, bands)]
    return TensorType(output_datatype, context.fill_unknown(sizes))


@operator("MelWeightMatrix", _mel_type)
def mel_weight_matrix(
    num_mel_bins: ndarray,
    dft_length: ndarray,
    sample_rate: ndarray,
    lower_edge_hertz: ndarray,
    upper_edge_hertz: ndarray,
    *,
    output_datatype: np.dtype = F32,
) -> ndarray:
    """Compute triangular filters, evenly spaced on the mel scale, with corners at whole bins."""
    bands, length = num_mel_bins.item(), dft_length.item()
    check_memory_fits(32 * abs(bands * length))
    # The mel scale is proportional to log(1 + hertz / 700).
    low, high = (np.log1p(edge.item() / 700) for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners = (length + 1) * hertz // sample_rate.item()
    bins, centers = np.arange(length // 2 + 1)[:, None], corners[1:-1]
    edges = np.where(bins < centers, corners[:-2], corners[2:])
    return np.maximum(1 - np.abs(bins - centers) / np.maximum(np.abs(edges - centers), 1), 0)
