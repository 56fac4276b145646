"""Operators on images. They are NHWC (channels last, at any rank) unless stated otherwise."""

from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.ops import layout
from emery.ops.checks import check_rank
from emery.ops.terms import Term, arange


def to_nchw(x: Term) -> Term:
    check_rank(x.value, 3)
    return layout.to_nchw(x)


to_nhwc = layout.to_nhwc


def lrn(x: Term, radius: int, bias: float, alpha: float, beta: float) -> Term:
    """Apply local response normalization. Unlike ONNX's, `alpha` is not divided by the size."""
    size = 2 * radius + 1
    nchw = to_nchw(x)
    return to_nhwc(nchw.op("LRN", size=size, alpha=alpha * size, beta=beta, bias=bias))


def same_pad_before(length: Size, extent: Size, stride: int) -> Size:
    """Return SAME padding's leading pad for an axis. `extent` is the dilated window's size."""
    return dim.maximum((dim.ceil_divide(length, stride) - 1) * stride + extent - length, 0) // 2


def conv_transpose(
    nchw: Term, weights: Term, spans: Sequence[tuple[Size, Size]], **window: Any
) -> Term:
    """Apply a transposed convolution to NCHW data.

    `spans` gives, for each spatial axis, the start and length of the part of the full result to
    return. Anything beyond the full result is zero.
    """
    full = nchw.op("ConvTranspose", weights, **window)
    ends = (start + n - size for (start, n), size in zip(spans, full.shape[2:], strict=True))
    pads = [*(-start for start, _ in spans), *ends]
    return full.op("Pad", pads, None, [*range(2, full.value.rank)])


def resize_bilinear(x: Term, size: Term, align_corners: bool, half_pixel_centers: bool) -> Term:
    mode = (
        "half_pixel" if half_pixel_centers else "align_corners" if align_corners else "asymmetric"
    )
    attributes = {"axes": (1, 2), "mode": "linear", "coordinate_transformation_mode": mode}
    return x.op("Resize", None, None, size.cast(I64), **attributes)


def source_coordinates(
    x: Term, size: Term, axis: int, align_corners: bool, half_pixel_centers: bool
) -> Term:
    """Return the input coordinate of each output position, from the first pixel's edge."""
    length = size.cast(I64).select(axis - 1)
    corner = int(align_corners)  # With aligned corners, the scale is (old - 1) / (new - 1).
    old = Term(x.build, x.build.size(x.shape[axis] - corner)).cast(F32)
    new = (length - corner).cast(F32)
    positions = arange(x.build, length.value).cast(F32) + half_pixel_centers / 2
    return positions * (old / new.op("Max", 1))


def resize_nearest(x: Term, size: Term, align_corners: bool, half_pixel_centers: bool) -> Term:
    """Resize by Gather, since Resize would divide by the scale and break some ties differently."""
    for axis in (2, 1):
        coordinates = source_coordinates(x, size, axis, align_corners, half_pixel_centers)
        indices = (
            (coordinates + align_corners / 2).cast(I64).op("Min", x.build.size(x.shape[axis] - 1))
        )
        x = x.op("Gather", indices, axis=axis)
    return x
