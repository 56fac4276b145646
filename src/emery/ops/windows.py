"""The sliding windows of convolution and pooling: their geometry, and NumPy loops over them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def per_axis_attribute(
    name: str, given: Sequence | None, count: int, minimum: int
) -> tuple[int, ...]:
    """Check an attribute of `count` integers. Each is at least `minimum`, which is the default."""
    if given is None:
        return (minimum,) * count
    values = tuple(given)
    if len(values) != count or not all(isinstance(v, int) and v >= minimum for v in values):
        raise ModelError(
            f"{name} is {list(values)}, but must be {count} integers from {minimum} up"
        )
    if max(values, default=0) > MAX_WINDOW_ATTRIBUTE:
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
    allows_small_input: int = 0,
    **_: Any,
) -> Window:
    """Resolve a node's attributes to a `Window` over the input's spatial sizes.

    With `allows_small_input`, an axis that is short of a window by less than a stride has one
    partial window.
    """
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    rank = len(source)
    kernel = per_axis_attribute("kernel_shape", kernel_shape, rank, 1)
    strides = per_axis_attribute("strides", strides, rank, 1)
    dilations = per_axis_attribute("dilations", dilations, rank, 1)
    pads = per_axis_attribute("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    before: list[Size] = list(pads[:rank])
    after: list[Size] = list(pads[rank:])
    output_shape = []
    for axis, (size, stride) in enumerate(zip(source, strides, strict=True)):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        slack = size + (before[axis] + after[axis] - extent)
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
            if allows_small_input and stride > 1:  # The division truncates, as in onnxruntime.
                partial = dim.minimum(dim.ceil_divide(slack, stride) + 1, 1)
                if extent < stride:  # An empty axis is that short too, but has no window.
                    partial = dim.minimum(partial, size + before[axis])
                count = dim.maximum(count, partial)
        output_shape.append(count)
    return Window(
        source, tuple(output_shape), kernel, strides, dilations, tuple(before), tuple(after)
    )


def convolution_window(source: Shape, weights: Shape, attributes: Mapping[str, Any]) -> Window:
    """The window of a convolution node, whose kernel has the spatial sizes of its weights."""
    resolved: dict[str, Any] = {"auto_pad": "NOTSET", **attributes, "kernel_shape": weights[2:]}
    return sliding_window(source, **resolved)


def _in_bounds(first: int, step: int, count: int, size: int) -> tuple[slice, slice] | None:
    """Find which of `count` evenly spaced positions from `first` are inside an axis of `size`.

    Return a slice of the positions and the matching slice of the axis, or None if there are none.
    """
    low, high = max(-(first // step), 0), min((size - 1 - first) // step + 1, count)
    if low >= high:
        return None
    return slice(low, high), slice(first + low * step, first + (high - 1) * step + 1, step)


def _axis_geometry(window: Window, axis: int) -> tuple[int, ...]:
    """Return (input size, output size, begin pad, kernel size, stride, dilation) of an axis."""
    sizes = window.input_shape[axis], window.output_shape[axis], window.pads_before[axis]
    return (
        *dim.static_shape(sizes),
        window.kernel_shape[axis],
        window.strides[axis],
        window.dilations[axis],
    )


def tap_slices(window: Window) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield each tap with (output slices, input slices) for where it reads input, not padding.

    A tap that only reads padding has None instead.
    """
    axes = []
    for axis in range(window.rank):
        size, count, before, kernel_size, stride, dilation = _axis_geometry(window, axis)
        axes.append(
            [_in_bounds(t * dilation - before, stride, count, size) for t in range(kernel_size)]
        )
    all_taps = itertools.product(*map(range, window.kernel_shape))
    for tap, slices in zip(all_taps, itertools.product(*axes), strict=True):
        yield tap, None if None in slices else tuple(zip(*slices, strict=True))


def tap_views(x: ndarray, window: Window) -> Iterator[tuple[tuple[int, ...], ndarray]]:
    """Yield each tap with what it reads at every output position, using zeros for padding.

    The spatial axes of `x` come last.
    """
    shape = (*x.shape[: -window.rank], *dim.static_shape(window.output_shape))
    for tap, slices in tap_slices(window):
        read = x[..., *slices[1]] if slices else None
        if read is None or read.shape != shape:
            padded = np.zeros(shape, x.dtype)
            if slices:
                padded[..., *slices[0]] = read
            read = padded
        yield tap, read


class AxisPool:
    """Pooling along one axis.

    Pooling axis by axis takes time for the sum of the kernel's sizes, not for their product.
    """

    def __init__(self, window: Window, axis: int) -> None:
        self._window = window
        self._spatial_axis = axis
        self._axis = axis - window.rank  # The array's axis, counted from the end.

    def reduce(
        self,
        combine: np.ufunc,
        initial: float,
        transform: Callable[..., ndarray],
        inputs: Sequence[ndarray],
        per_window: Sequence[ndarray] = (),
    ) -> ndarray:
        """Reduce each window with `combine`, looping over taps or outputs, whichever are fewer.

        `transform` gives the values to reduce. It takes what the taps read from each of `inputs`,
        followed by the window's element of each array in `per_window`.
        """
        size, count, before, kernel_size, stride, dilation = _axis_geometry(
            self._window, self._spatial_axis
        )
        rows, window_rows = (
            [np.moveaxis(x, self._axis, -1) for x in xs] for xs in (inputs, per_window)
        )
        shape = list(inputs[0].shape)
        shape[self._axis] = count
        output = np.full(shape, initial, inputs[0].dtype)
        totals = np.moveaxis(output, self._axis, -1)
        for i in range(min(kernel_size, count)):
            if kernel_size <= count:  # `i` is a tap. In the other branch it is an output.
                if found := _in_bounds(i * dilation - before, stride, count, size):
                    written, positions = found
                    read = (x[..., positions] for x in rows)
                    values = transform(*read, *(x[..., written] for x in window_rows))
                    part = totals[..., written]
                    combine(part, values, out=part)
            elif found := _in_bounds(i * stride - before, dilation, kernel_size, size):
                read = (x[..., found[1]] for x in rows)
                values = transform(*read, *(x[..., i, None] for x in window_rows))
                totals[..., i] = combine.reduce(values, -1)
        return output

    def sum(self, x: ndarray) -> ndarray:
        return self.reduce(np.add, 0, np.asarray, [x])

    def max(self, x: ndarray) -> ndarray:
        return self.reduce(np.maximum, lowest(x.dtype), np.asarray, [x])

    def tap_counts(self, include_pad: bool) -> ndarray:
        """Return the divisor of each window's average, shaped to broadcast along the axis."""
        size, count, before, kernel_size, stride, dilation = _axis_geometry(
            self._window, self._spatial_axis
        )
        if include_pad:
            size = size + before + dim.evaluate(self._window.pads_after[self._spatial_axis], {})
            before = 0
        firsts = np.arange(count) * stride - before
        ends = np.minimum((size - 1 - firsts) // dilation + 1, kernel_size)
        counts = np.maximum(ends - np.maximum(-(firsts // dilation), 0), 0)
        return counts.reshape(-1, *[1] * (-1 - self._axis))


def axis_pools(window: Window) -> list[AxisPool]:
    """Return a pool for each spatial axis.

    Axes that shrink come first, so no intermediate is larger than both the input and the output.
    """
    sizes, counts = dim.static_shape(window.input_shape), dim.static_shape(window.output_shape)
    order = sorted(range(window.rank), key=lambda axis: counts[axis] > sizes[axis])
    return [AxisPool(window, axis) for axis in order]
