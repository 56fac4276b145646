"""Fourier transforms. A complex tensor has its two parts along an extra last axis."""

from collections.abc import Sequence

from emery.base.dim import Size
from emery.ops.terms import Term


def rfft(x: Term, lengths: Sequence[Size]) -> Term:
    """Transform the last axes of a real tensor, after cropping or padding them to `lengths`."""
    axes = range(-len(lengths), 0)
    missing = [length - x.shape[axis] for axis, length in zip(axes, lengths, strict=True)]
    signal = x.op("Pad", [*[0] * len(axes), *missing], None, [*axes]).op("Unsqueeze", [-1])
    spectrum = signal.op("DFT", None, x.build.size(-2), onesided=1)
    for axis in axes[:-1]:
        if lengths[axis] != 1:
            spectrum = spectrum.op("DFT", None, x.build.size(axis - 1))
    return spectrum


def magnitude(parts: Term) -> Term:
    real, imaginary = (parts.select(part, -1) for part in (0, 1))
    return (real * real + imaginary * imaginary).op("Sqrt")
