"""Fourier transforms, and the windows and filters that go with them."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from emery.base.dim import Size
from emery.base.dtypes import F32, F64, FLOATS
from emery.base.errors import ModelError
from emery.base.memory import check_memory_fits
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops.checks import (
    check_rank,
    check_scalar,
    check_shape,
    common_dtype,
    known_size,
    resolve_axis,
)
from emery.ops.registry import composite, operator
from emery.ops.special import widened
from emery.ops.terms import Term, arange


def _as_complex(x: ndarray) -> ndarray:
    """The last axis holds a real part, and perhaps an imaginary one."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the signal's last axis has {x.shape[-1]} parts, not 1 or 2")
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _as_parts(x: ndarray) -> ndarray:
    return np.stack([x.real, x.imag], -1)


def _forward(signal: ndarray, length: int, axis: int, onesided: int) -> ndarray:
    check_memory_fits(16 * length * (signal.size // max(signal.shape[axis], 1)))
    if onesided and signal.dtype.kind != "c":
        return _as_parts(np.fft.rfft(signal, length, axis))
    bins = np.arange(length // 2 + 1 if onesided else length)
    return _as_parts(np.take(np.fft.fft(signal, length, axis), bins, axis))


def _signal_axis(axis: int, rank: int) -> int:
    if (resolved := resolve_axis(axis, rank)) == rank - 1:
        raise ModelError("the last axis holds the parts of each number, so it is no signal's")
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
    along = known_size(context, axis) if axis else -2
    if isinstance(along, int):
        along = _signal_axis(along, x.rank)
        usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
        length = known_size(context, dft_length) if dft_length else usual
        sizes[along] = (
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
    along, signal = _signal_axis(-2 if axis is None else axis.item(), x.ndim), _as_complex(x)
    length = None if dft_length is None else dft_length.item()
    if not inverse:
        return _forward(signal, x.shape[along] if length is None else length, along, onesided)
    if onesided:
        return np.fft.irfft(signal, length, along)[..., None]
    return _as_parts(np.fft.ifft(signal, length, along))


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
    usual = signal.shape[1] if window is None else len(window)
    length = usual if frame_length is None else frame_length.item()
    if frame_step.item() < 1:
        raise ValueError(f"frame_step is {frame_step.item()}, but must be positive")
    samples = _as_complex(signal if signal.ndim == 3 else signal[..., None])
    starts = np.arange(0, samples.shape[1] - length + 1, frame_step.item())
    check_memory_fits(16 * len(samples) * len(starts) * length)
    frames = samples[:, starts[:, None] + np.arange(length)]
    return _forward(frames if window is None else frames * widened(window), length, -1, onesided)


def _cosine_sum(
    build: GraphBuilder, size: Value, factors: Sequence[float], periodic: int, dtype: np.dtype
) -> Value:
    count = Term(build, size).reshape()
    angles = arange(build, count.value).cast(F64) * (2 * np.pi) / (count.cast(F64) - (not periodic))
    terms = ((angles * multiple).op("Cos") * f for multiple, f in enumerate(factors[1:], 1))
    return (functools.reduce(Term.add_optional, terms) + factors[0]).cast(dtype).value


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
    """Triangles whose corners are whole bins, evenly spaced on the mel scale."""
    bands, length = num_mel_bins.item(), dft_length.item()
    check_memory_fits(32 * abs(bands * length))
    low, high = (np.log1p(edge.item() / 700) for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners = (length + 1) * hertz // sample_rate.item()
    bins, peaks = np.arange(length // 2 + 1)[:, None], corners[1:-1]
    feet = np.where(bins < peaks, corners[:-2], corners[2:])
    return np.maximum(1 - np.abs(bins - peaks) / np.maximum(np.abs(feet - peaks), 1), 0)
