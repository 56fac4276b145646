"""Operators that rearrange, cut, join or extend tensors."""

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
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops.checks import (
    INDEX_DTYPES,
    check_choice,
    check_length,
    check_rank,
    common_dtype,
    known_integers,
    partly_known,
    resolve_axes,
    resolve_axis,
    vector_length,
)
from emery.ops.registry import expansion, moves_sizes, operator

# Exporters write "to the end" as the largest 32- or 64-bit integer.
_ENDS_32 = (2**31 - 1, -(2**31) + 1, -(2**31))
_BEYOND_ANY_SIZE = 2**62
_VAST_END = 10**7


def permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if perm is not None and sorted(perm) == [*range(rank)]:
        return tuple(perm)
    order = tuple(reversed(range(rank))) if perm is None else resolve_axes(perm, rank)
    if len(order) != rank:
        raise ModelError(f"perm has {len(order)} axes, but its input has {rank}")
    return order


def _transpose_type(_: InferenceContext, x: Value, *, perm: Sequence[int] | None) -> TensorType:
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in permutation(perm, x.rank)))


@operator("Transpose", _transpose_type, Trait.VIEW, moves_sizes("Transpose"))
def transpose(x: ndarray, *, perm: Sequence[int] | None = None) -> ndarray:
    return x.transpose(perm)


class AxisSlice(NamedTuple):
    """The part of one axis that a Slice keeps."""

    start: Size
    step: int
    length: Size


def _clamped(index: Size, low: int, high: Size) -> Size:
    return dim.minimum(dim.maximum(index, low), high)


def _cut(size: Size, start: Size, end: Size, step: int) -> AxisSlice:
    def position(index: Size, low: int, high: Size) -> Size:
        least, most = dim.bounds(index)
        is_endless = isinstance(index, int) and (
            index in _ENDS_32 or abs(index) >= _BEYOND_ANY_SIZE
        )
        if is_endless and isinstance(size, dim.Symbolic):
            return high if least > 0 else dim.minimum(low, high)
        if least < 0 <= most:
            # An index of either sign: `negative` is 1 below zero and 0 from there up.
            negative = dim.minimum(dim.maximum(-index, 0), 1)
            index = index + negative * size
        elif most < 0:
            return dim.maximum(index + size, 0) if step > 0 else _clamped(index + size, low, high)
        return _clamped(index, low, high)

    if step == 0:
        raise ModelError("a step is zero")
    last = size if step > 0 else size - 1
    first, stop = position(start, 0, last), position(end, 0 if step > 0 else -1, last)
    span = stop - first if step > 0 else first - stop
    if step > 0 and isinstance(start, int) and 0 <= start < _VAST_END:
        # A start beyond the end leaves nothing anyway. Unclamped, cuts in a row do not nest.
        span = stop - start
    return AxisSlice(first, step, dim.ceil_divide(dim.maximum(span, 0), abs(step)))


def _cuts(
    shape: Shape, starts: Sequence, ends: Sequence, axes: Sequence | None, steps: Sequence | None
) -> list[AxisSlice]:
    listed = resolve_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else steps
    cuts = [AxisSlice(0, 1, size) for size in shape]
    for axis, start, end, step in zip(listed, starts, ends, steps, strict=True):
        cuts[axis] = _cut(shape[axis], start, end, step)
    return cuts


def axis_slices(inputs: Sequence[Any]) -> list[AxisSlice] | None:
    """What a Slice with these inputs keeps of each axis, unless that depends on data."""
    x, starts, ends, *optional = inputs
    axes, steps = (*optional, None, None)[:2]
    common_dtype([starts, ends], INDEX_DTYPES)
    listed_axes, listed_steps = (value and known_integers(value) for value in (axes, steps))
    if starts.sizes is None or ends.sizes is None:
        return None
    if (axes and listed_axes is None) or (steps and listed_steps is None):
        return None
    return _cuts(x.shape, starts.sizes, ends.sizes, listed_axes, listed_steps)


def _slice_type(context: InferenceContext, x: Value, *limits: Any) -> TensorType:
    cuts = axis_slices([x, *limits])
    if cuts is None:
        starts, _, axes, *_ = (*limits, None)
        count = vector_length(starts)
        listed = known_integers(axes) if axes else None if count is None else range(count)
        changed = range(x.rank) if listed is None else resolve_axes(listed, x.rank)
        return TensorType(
            x.dtype,
            context.fill_unknown(None if a in changed else n for a, n in enumerate(x.shape)),
        )
    return TensorType(x.dtype, tuple(cut.length for cut in cuts))


@operator("Slice", _slice_type, Trait.VIEW, moves_sizes("Slice"))
def take_slice(
    x: ndarray,
    starts: ndarray,
    ends: ndarray,
    axes: ndarray | None = None,
    steps: ndarray | None = None,
) -> ndarray:
    limits: Any = (None if a is None else a.ravel().tolist() for a in (starts, ends, axes, steps))
    index = []
    for start, step, length in _cuts(x.shape, *limits):
        stop: Any = start + step * length
        index.append(slice(start, None if stop < 0 else stop, step) if length else slice(0))
    return x[(*index, ...)]


@expansion("Slice")
def _with_plainer_limits(
    build: GraphBuilder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value | None:
    """Freak cases would keep sizes apart: `x[-n:]` with no `n`, or an axis beyond a vast end."""
    listed = known_integers(axes) if axes else range(len(starts.sizes or ()))
    if not starts.sizes or not ends.sizes or listed is None or starts.dtype != I64:
        return None
    if len(listed) != len(starts.sizes) or (steps and set(known_integers(steps) or [0]) != {1}):
        return None

    def from_the_front(start: Size, size: Size) -> Size:
        counts_back = dim.bounds(start)[0] < 0 == dim.bounds(start)[1]
        return (
            dim.maximum(size + start, 0)
            if counts_back and build.speculate_at_least(-start, 1)
            else start
        )

    def endless(end: Size, size: Size) -> Size:
        is_vast = (
            isinstance(end, int) and _VAST_END <= end < _BEYOND_ANY_SIZE and end not in _ENDS_32
        )
        return _BEYOND_ANY_SIZE if is_vast and build.speculate_at_least(end - size, 0) else end

    sizes = [x.shape[axis] for axis in resolve_axes(listed, x.rank)]
    limits = [*map(from_the_front, starts.sizes, sizes)], [*map(endless, ends.sizes, sizes)]
    if limits == (starts.sizes, ends.sizes) or ends.dtype != I64 or len(ends.sizes) != len(sizes):
        return None
    return build.op("Slice", x, *limits, axes, steps)


def _even_parts(size: Size, count: int) -> list[Any]:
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
def split_up(
    x: ndarray, split: ndarray | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[ndarray]:
    parts = _even_parts(x.shape[axis], num_outputs) if split is None else split.tolist()
    if min(parts) < 0 or sum(parts) != x.shape[axis]:
        raise ValueError(f"the parts {parts} do not make up {x.shape[axis]}")
    return np.split(x, np.cumsum(parts[:-1], dtype=np.int64), axis)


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


@operator("Concat", _concat_type, propagate=moves_sizes("Concat", data_inputs=None))
def concatenate(*xs: ndarray, axis: int) -> ndarray:
    return np.concatenate(xs, axis)


def _margins(rank: int, pads: Sequence, axes: Sequence | None) -> list[tuple[Any, Any]]:
    listed = resolve_axes(range(rank) if axes is None else axes, rank)
    if len(pads) != 2 * len(listed):
        raise ModelError(f"{len(listed)} axes need {2 * len(listed)} pads, not {len(pads)}")
    margins = [(0, 0)] * rank
    for position, axis in enumerate(listed):
        margins[axis] = (pads[position], pads[position + len(listed)])
    return margins


def pad_amounts(x: Value, pads: Value, axes: Value | None) -> list[tuple[Size, Size]] | None:
    """What a Pad adds before and after each axis, unless that depends on data."""
    vector_length(pads)
    listed = axes and known_integers(axes)
    if pads.sizes is None or (axes and listed is None):
        return None
    return _margins(x.rank, pads.sizes, listed)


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
    margins = pad_amounts(x, pads, axes)
    if margins is None:
        listed, some = axes and known_integers(axes), partly_known(pads)
        if some is None or (axes and listed is None):
            return TensorType(x.dtype, context.data_dependent_shape(x.rank))
        pairs = zip(x.shape, _margins(x.rank, some, listed), strict=True)
        return TensorType(
            x.dtype, context.fill_unknown(None if None in m else n + sum(m) for n, m in pairs)
        )
    shape = tuple(size + sum(margin) for size, margin in zip(x.shape, margins, strict=True))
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
    margins = _margins(x.ndim, pads.tolist(), None if axes is None else axes.tolist())
    if not margins:
        return x
    shape = [max(size + sum(margin), 0) for size, margin in zip(x.shape, margins, strict=True)]
    check_memory_fits(math.prod(shape) * x.itemsize)
    cuts = zip(x.shape, margins, strict=True)
    kept = x[*(slice(max(-before, 0), max(n + min(after, 0), 0)) for n, (before, after) in cuts)]
    widths = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode != "constant":
        return np.pad(kept, widths, cast(Any, mode))
    result = np.full(shape, _zero(x) if fill is None else fill.reshape(()), x.dtype)
    result[*(slice(at, at + n) for (at, _), n in zip(widths, kept.shape, strict=True))] = kept
    return result


def _zero(x: ndarray) -> ndarray:
    """For strings and blobs, an empty one."""
    kind = type(x.flat[0]) if x.size else str
    return np.array(kind() if x.dtype.hasobject else 0, x.dtype)


def _tile_type(context: InferenceContext, x: Value, repeats: Value) -> TensorType:
    context.require_equal(repeats.size, x.rank, "the counts of repeats and of axes")
    counts = partly_known(repeats) or [None] * x.rank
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
    # NumPy repeats one axis at a time, and would find only at the last that nothing is left.
    return np.empty(shape, x.dtype) if 0 in counts else np.tile(x, counts)
