"""tract's Fourier transforms. The last axis of their tensors has the real and imaginary parts."""

from emery.formats.nnef.operators.registry import converts
from emery.ops.checks import check_positive, check_rank, resolve_axis
from emery.ops.terms import Term, arange


@converts("tract_core_fft")
def _fft(input: Term, axis: int, inverse: int) -> Term:
    """Convert an FFT. Unlike ONNX's, the inverse is not divided by the length."""
    spectrum = input.op("DFT", None, input.build.size(axis), inverse=inverse)
    length = Term(input.build, input.build.size(input.shape[axis]))
    return spectrum * length.cast(input.value.dtype) if inverse else spectrum


@converts("tract_core_stft")
def _stft(input: Term, axis: int, frame: int, stride: int, window: Term | None = None) -> Term:
    """Convert an STFT, whose frequencies follow `axis`. A short window is centered."""
    check_rank(input.value, 2)
    check_positive(frame=frame, stride=stride)
    build, axis = input.build, resolve_axis(axis, input.value.rank - 1)
    starts = arange(build, (input.shape[axis] - frame) // stride + 1) * stride
    frames = input.op("Gather", starts.op("Unsqueeze", [1]) + arange(build, frame), axis=axis)
    if window:
        missing = frame - window.value.size
        padded = window.cast(input.value.dtype).op("Pad", [missing // 2, missing - missing // 2])
        frames *= padded.reshape(frame, *[1] * (input.value.rank - 1 - axis))
    return _fft(frames, axis + 1, 0)
