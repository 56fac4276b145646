"""From the attributes of a convolution or pooling to its window, and NumPy's walk over one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.errors import LimitError, ModelError
from emery.base.window import Window
from emery.ops.checks import check_choice

# Keeps every position that a window computes far inside 64 bits.
MAX_WINDOW_ATTRIBUTE = 2**24

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Integers = Sequence[int] | None


def per_axis(name: str, given: Sequence | None, count: int, least: int) -> tuple[int, ...]:
    values = (least,) * count if given is None else tuple(given)
    if len(values) != count or not all(isinstance(v, int) and v >= least for v in values):
        raise ModelError(f"{name} is {list(values)}, but must be {count} integers from {least} up")
    if any(value > MAX_WINDOW_ATTRIBUTE for value in values):
        raise LimitError(f"{name} is {list(values)}; the limit is {MAX_WINDOW_ATTRIBUTE}")
    return values


def sliding_window(
    source: Shape,
    *,
    kernel_shape: Sequence[Size],
    strides: Integers,
    dilations: Integers,
    pads: Integers,
    auto_pad: str,
    ceil_mode: int = 0,
    **_: Any,
) -> Window:
    """The window over spatial sizes `source`, from a node's attributes."""
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    rank = len(source)
    taps = per_axis("kernel_shape", kernel_shape, rank, 1)
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    before: list[Size] = list(pads[:rank])
    after: list[Size] = list(pads[rank:])
    result = []
    for axis, (size, stride) in enumerate(zip(source, strides, strict=True)):
        extent = (taps[axis] - 1) * dilations[axis] + 1
        slack = size + before[axis] + after[axis] - extent
        if auto_pad.startswith("SAME"):
            count = dim.ceil_divide(size, stride)
            needed = dim.maximum((count - 1) * stride + extent - size, 0)
            before[axis] = (needed + (auto_pad == "SAME_LOWER")) // 2
            after[axis] = needed - before[axis]
        elif ceil_mode and auto_pad == "NOTSET":
            # The extra window is dropped if it would start beyond the data.
            starts_inside = dim.ceil_divide(size + before[axis], stride)
            count = dim.minimum(dim.ceil_divide(slack, stride) + 1, starts_inside)
        else:
            count = slack // stride + 1
        result.append(count)
    return Window(source, tuple(result), taps, strides, dilations, tuple(before), tuple(after))


def tap_views(x: ndarray, window: Window, fill: float) -> Iterator[tuple[tuple[int, ...], ndarray]]:
    """For each tap, what it reads at every output position. The spatial axes of `x` are last."""
    geometry: Any = window
    spans = [
        (n - 1) * stride + 1 for n, stride in zip(geometry.result, window.strides, strict=True)
    ]
    widths = [(0, 0)] * (x.ndim - window.rank)
    for axis, before in enumerate(geometry.pads_before):
        reach = spans[axis] + (window.taps[axis] - 1) * window.dilations[axis]
        widths.append((before, max(reach - before - geometry.source[axis], 0)))
    padded = np.pad(x, widths, constant_values=fill)
    for tap in itertools.product(*map(range, window.taps)):
        starts = (index * dilation for index, dilation in zip(tap, window.dilations, strict=True))
        cuts = zip(starts, spans, window.strides, strict=True)
        index: Any = (..., *(slice(at, at + max(span, 0), step) for at, span, step in cuts))
        yield tap, padded[index]


def tap_counts(window: Window, include_padding: bool) -> ndarray:
    """How many taps count towards the average at each output position."""
    if include_padding:
        parts = zip(window.source, window.pads_before, window.pads_after, strict=True)
        window = replace(window, source=tuple(map(sum, parts)), pads_before=(0,) * window.rank)
    source: Any = window.source
    return np.sum([view for _, view in tap_views(np.ones(source), window, 0)], axis=0)
