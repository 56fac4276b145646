"""Operators on images, which have their channels last."""

from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.ops.checks import check_rank
from emery.ops.terms import Term, arange


def channels_first(x: Term) -> Term:
    check_rank(x.value, 3)
    return x.transpose(0, x.value.rank - 1, *range(1, x.value.rank - 1))


def channels_last(x: Term) -> Term:
    return x.transpose(0, *range(2, x.value.rank), 1)


def local_response(x: Term, radius: int, bias: float, alpha: float, beta: float) -> Term:
    size = 2 * radius + 1
    planes = channels_first(x)
    return channels_last(planes.op("LRN", size=size, alpha=alpha * size, beta=beta, bias=bias))


def same_margin(length: Size, reach: Size, stride: int) -> Size:
    """What SAME padding puts before an axis, for a window that covers `reach` positions."""
    return dim.maximum((dim.ceil_divide(length, stride) - 1) * stride + reach - length, 0) // 2


def spread(planes: Term, filters: Term, spans: Sequence[tuple[Size, Size]], **window: Any) -> Term:
    """A transposed convolution with channels first. Each axis keeps a start and a length."""
    whole = planes.op("ConvTranspose", filters, **window)
    ends = (start + n - size for (start, n), size in zip(spans, whole.shape[2:], strict=True))
    pads = [*(-start for start, _ in spans), *ends]
    return whole.op("Pad", pads, None, [*range(2, whole.value.rank)])


def bilinear(x: Term, size: Term, aligns_corners: bool, by_centers: bool) -> Term:
    mode = "half_pixel" if by_centers else "align_corners" if aligns_corners else "asymmetric"
    how = {"axes": (1, 2), "mode": "linear", "coordinate_transformation_mode": mode}
    return x.op("Resize", None, None, size.cast(I64), **how)


def source_places(x: Term, size: Term, axis: int, aligns_corners: bool, by_centers: bool) -> Term:
    """Where each position of a resized axis lies, measured from the start of the first pixel."""
    length, lost = size.cast(I64).select(axis - 1), int(aligns_corners)
    old, new = (
        Term(x.build, x.build.size(x.shape[axis] - lost)).cast(F32),
        (length - lost).cast(F32),
    )
    return (arange(x.build, length.value).cast(F32) + by_centers / 2) * (old / new.op("Max", 1))


def nearest(x: Term, size: Term, aligns_corners: bool, by_centers: bool) -> Term:
    """Resize would divide by the scale, and so settle some ties the other way."""
    for axis in (2, 1):
        places = source_places(x, size, axis, aligns_corners, by_centers)
        chosen = (places + aligns_corners / 2).cast(I64).op("Min", x.build.size(x.shape[axis] - 1))
        x = x.op("Gather", chosen, axis=axis)
    return x
