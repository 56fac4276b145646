"""From the attributes of a convolution or pooling to its window, and NumPy's walk over one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import lowest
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


def _on_data(first: int, step: int, count: int, size: int) -> tuple[slice, slice] | None:
    """Of `count` positions from `first`: those that lie on an axis of `size`, and where they do."""
    low, high = max(-(first // step), 0), min((size - 1 - first) // step + 1, count)
    if low >= high:
        return None
    return slice(low, high), slice(first + low * step, first + (high - 1) * step + 1, step)


def _along(window: Window, axis: int) -> tuple[int, ...]:
    sizes = window.input_shape[axis], window.output_shape[axis], window.pads_before[axis]
    return (
        *dim.static_shape(sizes),
        window.kernel_shape[axis],
        window.strides[axis],
        window.dilations[axis],
    )


def tap_places(window: Window) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each tap, with the results for which it lies on data and where it does so, or with None."""
    axes = []
    for axis in range(window.rank):
        size, count, before, taps, stride, dilation = _along(window, axis)
        axes.append([_on_data(t * dilation - before, stride, count, size) for t in range(taps)])
    all_taps = itertools.product(*map(range, window.kernel_shape))
    for tap, places in zip(all_taps, itertools.product(*axes), strict=True):
        yield tap, None if None in places else tuple(zip(*places, strict=True))


def tap_views(x: ndarray, window: Window) -> Iterator[tuple[tuple[int, ...], ndarray]]:
    """For each tap, what it reads at every output position. The spatial axes of `x` are last."""
    shape = (*x.shape[: -window.rank], *dim.static_shape(window.output_shape))
    for tap, places in tap_places(window):
        read = x[..., *places[1]] if places else None
        if read is None or read.shape != shape:
            padded = np.zeros(shape, x.dtype)
            if places:
                padded[..., *places[0]] = read
            read = padded
        yield tap, read


class AxisPool:
    """Pools one axis. That takes steps for the sum of a window's sides, not for their product."""

    def __init__(self, window: Window, axis: int) -> None:
        self._window, self._number, self._axis = window, axis, axis - window.rank

    def reduce(
        self,
        combine: np.ufunc,
        initial: float,
        terms: Callable[..., ndarray],
        sources: Sequence[ndarray],
        results: Sequence[ndarray] = (),
    ) -> ndarray:
        """Combine `terms` of what each tap reads of `sources`, and of the window's `results`."""
        size, count, before, taps, stride, dilation = _along(self._window, self._number)
        rows, known = ([np.moveaxis(x, self._axis, -1) for x in xs] for xs in (sources, results))
        shape = list(sources[0].shape)
        shape[self._axis] = count
        whole = np.full(shape, initial, sources[0].dtype)
        totals = np.moveaxis(whole, self._axis, -1)
        for at in range(min(taps, count)):
            if taps <= count:
                if found := _on_data(at * dilation - before, stride, count, size):
                    part, read = totals[..., found[0]], (x[..., found[1]] for x in rows)
                    combine(part, terms(*read, *(x[..., found[0]] for x in known)), out=part)
            elif found := _on_data(at * stride - before, dilation, taps, size):
                read = (x[..., found[1]] for x in rows)
                totals[..., at] = combine.reduce(
                    terms(*read, *(x[..., at, None] for x in known)), -1
                )
        return whole

    def sums(self, x: ndarray) -> ndarray:
        return self.reduce(np.add, 0, np.asarray, [x])

    def peaks(self, x: ndarray) -> ndarray:
        return self.reduce(np.maximum, lowest(x.dtype), np.asarray, [x])

    def counts(self, with_padding: bool) -> ndarray:
        """How many taps count towards each average, shaped to broadcast along the axis."""
        size, count, before, taps, stride, dilation = _along(self._window, self._number)
        if with_padding:
            size = size + before + dim.evaluate(self._window.pads_after[self._number], {})
            before = 0
        firsts = np.arange(count) * stride - before
        ends = np.minimum((size - 1 - firsts) // dilation + 1, taps)
        counts = np.maximum(ends - np.maximum(-(firsts // dilation), 0), 0)
        return counts.reshape(-1, *[1] * (-1 - self._axis))


def axis_pools(window: Window) -> list[AxisPool]:
    """Those that shrink come first, so that no tensor on the way is larger than both ends."""
    sizes, counts = dim.static_shape(window.input_shape), dim.static_shape(window.output_shape)
    order = sorted(range(window.rank), key=lambda axis: counts[axis] > sizes[axis])
    return [AxisPool(window, axis) for axis in order]
