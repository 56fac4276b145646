"""Data movement operators: Transpose, Slice, Split, Concat, Pad and Tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import I64, SUPPORTED
from emery.base.errors import ModelError
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import (
    INDEX_DTYPES,
    check_choice,
    check_length,
    check_rank,
    common_dtype,
    known_integers,
    partial_sizes,
    resolve_axes,
    resolve_axis,
    vector_length,
)
from emery.ops.registry import expansion, operator, propagate_by_evaluation

# Exporters write "to the end" as the largest 32- or 64-bit integer.
_INT32_OPEN_ENDS = (2**31 - 1, -(2**31) + 1, -(2**31))
_BEYOND_ANY_SIZE = 2**62
# An end this large probably means "to the end" too, but that needs a shape guard.
_MIN_HUGE_END = 10**7


def permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Check and normalize Transpose's `perm`. The default reverses the axes."""
    if perm is not None and sorted(perm) == [*range(rank)]:
        return tuple(perm)
    order = tuple(reversed(range(rank))) if perm is None else resolve_axes(perm, rank)
    if len(order) != rank:
        raise ModelError(f"perm has {len(order)} axes, but its input has {rank}")
    return order


def _transpose_type(_: InferenceContext, x: Value, *, perm: Sequence[int] | None) -> TensorType:
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in permutation(perm, x.rank)))


@operator("Transpose", _transpose_type, Trait.VIEW, propagate_by_evaluation("Transpose"))
def transpose(x: ndarray, *, perm: Sequence[int] | None = None) -> ndarray:
    return x.transpose(perm)


class AxisSlice(NamedTuple):
    """The part of one axis that a Slice keeps."""

    start: Size
    step: int
    length: Size


def _clamp(index: Size, low: int, high: Size) -> Size:
    return dim.minimum(dim.maximum(index, low), high)


def _slice_axis(size: Size, start: Size, end: Size, step: int) -> AxisSlice:
    """Resolve a start, end and step on an axis of `size`, by ONNX's clamping rules."""

    def resolve_index(index: Size, low: int, high: Size) -> Size:
        min_index, max_index = dim.bounds(index)
        is_open_ended = isinstance(index, int) and (
            index in _INT32_OPEN_ENDS or abs(index) >= _BEYOND_ANY_SIZE
        )
        if is_open_ended and isinstance(size, dim.Symbolic):
            return high if min_index > 0 else dim.minimum(low, high)
        if min_index < 0 <= max_index:
            # An index of either sign: `negative` is 1 below zero and 0 from there up.
            negative = dim.minimum(dim.maximum(-index, 0), 1)
            index = index + negative * size
        elif max_index < 0:
            return dim.maximum(index + size, 0) if step > 0 else _clamp(index + size, low, high)
        return _clamp(index, low, high)

    if step == 0:
        raise ModelError("a step is zero")
    last = size if step > 0 else size - 1
    first, stop = resolve_index(start, 0, last), resolve_index(end, 0 if step > 0 else -1, last)
    span = stop - first if step > 0 else first - stop
    if step > 0 and isinstance(start, int) and 0 <= start < _MIN_HUGE_END:
        # A start past the end gives an empty slice anyway. Leaving it unclamped keeps the sizes of
        # chained slices from becoming nested min/max expressions.
        span = stop - start
    return AxisSlice(first, step, dim.ceil_divide(dim.maximum(span, 0), abs(step)))


def _slice_axes(
    shape: Shape, starts: Sequence, ends: Sequence, axes: Sequence | None, steps: Sequence | None
) -> list[AxisSlice]:
    """Return an `AxisSlice` for every axis, including those that are not sliced."""
    resolved_axes = resolve_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else steps
    slices = [AxisSlice(0, 1, size) for size in shape]
    for axis, start, end, step in zip(resolved_axes, starts, ends, steps, strict=True):
        slices[axis] = _slice_axis(shape[axis], start, end, step)
    return slices


def axis_slices(inputs: Sequence[Any]) -> list[AxisSlice] | None:
    """Return what a Slice with these inputs keeps of each axis, or None if it depends on data."""
    x, starts, ends, *optional = inputs
    axes, steps = (*optional, None, None)[:2]
    common_dtype([starts, ends], INDEX_DTYPES)
    known_axes, known_steps = (value and known_integers(value) for value in (axes, steps))
    if starts.sizes is None or ends.sizes is None:
        return None
    if (axes and known_axes is None) or (steps and known_steps is None):
        return None
    return _slice_axes(x.shape, starts.sizes, ends.sizes, known_axes, known_steps)


def _slice_type(context: InferenceContext, x: Value, *parameters: Any) -> TensorType:
    slices = axis_slices([x, *parameters])
    if slices is None:
        starts, _, axes, *_ = (*parameters, None)
        count = vector_length(starts)
        known_axes = known_integers(axes) if axes else None if count is None else range(count)
        changed = range(x.rank) if known_axes is None else resolve_axes(known_axes, x.rank)
        return TensorType(
            x.dtype,
            context.fill_unknown(None if a in changed else n for a, n in enumerate(x.shape)),
        )
    return TensorType(x.dtype, tuple(axis_slice.length for axis_slice in slices))


@operator("Slice", _slice_type, Trait.VIEW, propagate_by_evaluation("Slice"))
def take_slice(
    x: ndarray,
    starts: ndarray,
    ends: ndarray,
    axes: ndarray | None = None,
    steps: ndarray | None = None,
) -> ndarray:
    parameters: Any = (
        None if a is None else a.ravel().tolist() for a in (starts, ends, axes, steps)
    )
    index = []
    for start, step, length in _slice_axes(x.shape, *parameters):
        stop: Any = start + step * length
        index.append(slice(start, None if stop < 0 else stop, step) if length else slice(0))
    return x[(*index, ...)]


@expansion("Slice")
def _simplify_slice_bounds(
    build: GraphBuilder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value | None:
    """Simplify the bounds of a Slice under shape guards, so that equal sizes compare equal.

    The guards exclude two corner cases: `x[-n:]` with n = 0, and an axis longer than a huge end.
    """
    known_axes = known_integers(axes) if axes else range(len(starts.sizes or ()))
    if not starts.sizes or not ends.sizes or known_axes is None or starts.dtype != I64:
        return None
    if len(known_axes) != len(starts.sizes) or (steps and set(known_integers(steps) or [0]) != {1}):
        return None

    def simplify_start(start: Size, size: Size) -> Size:
        is_from_end = dim.bounds(start)[0] < 0 == dim.bounds(start)[1]
        return (
            dim.maximum(size + start, 0)
            if is_from_end and build.speculate_at_least(-start, 1)
            else start
        )

    def simplify_end(end: Size, size: Size) -> Size:
        is_huge = (
            isinstance(end, int)
            and _MIN_HUGE_END <= end < _BEYOND_ANY_SIZE
            and end not in _INT32_OPEN_ENDS
        )
        return _BEYOND_ANY_SIZE if is_huge and build.speculate_at_least(end - size, 0) else end

    sizes = [x.shape[axis] for axis in resolve_axes(known_axes, x.rank)]
    bounds = [*map(simplify_start, starts.sizes, sizes)], [*map(simplify_end, ends.sizes, sizes)]
    if bounds == (starts.sizes, ends.sizes) or ends.dtype != I64 or len(ends.sizes) != len(sizes):
        return None
    return build.op("Slice", x, *bounds, axes, steps)


def _even_parts(size: Size, count: int) -> list[Any]:
    """Split `size` into `count` equal lengths, of which the last may be shorter."""
    part = dim.ceil_divide(size, count)
    return [*[part] * (count - 1), size - part * (count - 1)]


def _split_types(
    context: InferenceContext,
    x: Value,
    split: Value | None = None,
    *,
    axis: int,
    num_outputs: int,
) -> list[TensorType]:
    axis = resolve_axis(axis, x.rank)
    num_outputs = num_outputs or (split and vector_length(split)) or 0
    if num_outputs < 1:
        raise ModelError("it needs `split`, or a positive `num_outputs`")
    check_length(num_outputs, "its list of parts")
    parts: Sequence[Size] | None
    if split is None:
        parts = _even_parts(x.shape[axis], num_outputs)
    else:
        context.require_equal(split.size, num_outputs, "the counts of parts and of outputs")
        parts = split.sizes
    if parts is None:
        parts = context.data_dependent_shape(num_outputs)
    else:
        context.require_equal(dim.total(parts), x.shape[axis], "the sum of the parts and the whole")
        for part in parts:
            context.require_at_least(part, 0, "a part's size and zero")
    return [TensorType(x.dtype, (*x.shape[:axis], part, *x.shape[axis + 1 :])) for part in parts]


@operator("Split", _split_types, Trait.VIEW)
def split_tensor(
    x: ndarray, split: ndarray | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[ndarray]:
    parts = _even_parts(x.shape[axis], num_outputs) if split is None else split.tolist()
    if min(parts) < 0 or sum(parts) != x.shape[axis]:
        raise ValueError(f"the parts {parts} do not make up {x.shape[axis]}")
    return np.split(x, np.cumsum(parts[:-1], dtype=I64), axis)


def _concat_type(context: InferenceContext, *xs: Value, axis: int) -> TensorType:
    shape = list(xs[0].shape)
    axis = resolve_axis(axis, len(shape))
    for x in xs[1:]:
        check_rank(x, len(shape), len(shape))
        for other, size in enumerate(x.shape):
            if other != axis:
                what = f"the operands' sizes on axis {other}"
                shape[other] = context.require_equal(shape[other], size, what)
    shape[axis] = dim.total(x.shape[axis] for x in xs)
    return TensorType(common_dtype(xs, SUPPORTED), tuple(shape))


@operator("Concat", _concat_type, propagate=propagate_by_evaluation("Concat", data_inputs=None))
def concatenate(*xs: ndarray, axis: int) -> ndarray:
    return np.concatenate(xs, axis)


def pad_pairs(rank: int, pads: Sequence, axes: Sequence | None) -> list[tuple[Any, Any]]:
    """Convert ONNX's flat `pads` to a (begin, end) pair for every axis."""
    resolved_axes = resolve_axes(range(rank) if axes is None else axes, rank)
    if len(pads) != 2 * len(resolved_axes):
        raise ModelError(
            f"{len(resolved_axes)} axes need {2 * len(resolved_axes)} pads, not {len(pads)}"
        )
    amounts = [(0, 0)] * rank
    for position, axis in enumerate(resolved_axes):
        amounts[axis] = (pads[position], pads[position + len(resolved_axes)])
    return amounts


def pad_amounts(x: Value, pads: Value, axes: Value | None) -> list[tuple[Size, Size]] | None:
    """Return a Pad's (begin, end) amounts for each axis, or None if they depend on data."""
    vector_length(pads)  # Checks its dtype, rank and length.
    known_axes = axes and known_integers(axes)
    if pads.sizes is None or (axes and known_axes is None):
        return None
    return pad_pairs(x.rank, pads.sizes, known_axes)


def _pad_type(
    context: InferenceContext,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> TensorType:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    common_dtype([x, fill], SUPPORTED)
    if fill:
        context.require_equal(fill.size, 1, "the element counts of the fill value and a scalar")
    amounts = pad_amounts(x, pads, axes)
    if amounts is None:
        known_axes = axes and known_integers(axes)
        partial_pads = partial_sizes(pads)
        if partial_pads is None or (axes and known_axes is None):
            return TensorType(x.dtype, context.data_dependent_shape(x.rank))
        pairs = zip(x.shape, pad_pairs(x.rank, partial_pads, known_axes), strict=True)
        return TensorType(
            x.dtype,
            context.fill_unknown(None if None in pair else n + sum(pair) for n, pair in pairs),
        )
    shape = tuple(size + sum(amount) for size, amount in zip(x.shape, amounts, strict=True))
    for size in shape:
        context.require_at_least(size, 0, "a padded size and zero")
    return TensorType(x.dtype, shape)


@operator("Pad", _pad_type)
def pad(
    x: ndarray,
    pads: ndarray,
    fill: ndarray | None = None,
    axes: ndarray | None = None,
    *,
    mode: str = "constant",
) -> ndarray:
    amounts = pad_pairs(x.ndim, pads.tolist(), None if axes is None else axes.tolist())
    if not amounts:
        return x
    shape = [max(size + sum(amount), 0) for size, amount in zip(x.shape, amounts, strict=True)]
    check_memory_fits(math.prod(shape) * x.itemsize)
    # Negative pads crop.
    crop = (
        slice(max(-before, 0), max(n + min(after, 0), 0))
        for n, (before, after) in zip(x.shape, amounts, strict=True)
    )
    cropped = x[*crop]
    widths = [(max(before, 0), max(after, 0)) for before, after in amounts]
    if mode != "constant":
        return np.pad(cropped, widths, cast(Any, mode))
    result = np.full(shape, _default_fill(x) if fill is None else fill.reshape(()), x.dtype)
    inside = (slice(start, start + n) for (start, _), n in zip(widths, cropped.shape, strict=True))
    result[*inside] = cropped
    return result


def _default_fill(x: ndarray) -> ndarray:
    """Return the default pad value: zero, or an empty string or blob."""
    kind = type(x.flat[0]) if x.size else str
    return np.array(kind() if x.dtype.hasobject else 0, x.dtype)


def _tile_type(context: InferenceContext, x: Value, repeats: Value) -> TensorType:
    context.require_equal(repeats.size, x.rank, "the counts of repeats and of axes")
    counts = partial_sizes(repeats) or [None] * x.rank
    if repeats.sizes is None:
        pairs = zip(x.shape, counts, strict=True)
        return TensorType(
            x.dtype, context.fill_unknown(None if n is None else s * n for s, n in pairs)
        )
    for count in repeats.sizes:
        context.require_at_least(count, 0, "a repeat count and zero")
    return TensorType(x.dtype, tuple(s * n for s, n in zip(x.shape, repeats.sizes, strict=True)))


@operator("Tile", _tile_type)
def tile(x: ndarray, repeats: ndarray) -> ndarray:
    counts = repeats.tolist()
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    check_memory_fits(math.prod(shape) * x.itemsize)
    # NumPy tiles one axis at a time, so it could build a huge array before it reaches a zero count.
    return np.empty(shape, x.dtype) if 0 in counts else np.tile(x, counts)
