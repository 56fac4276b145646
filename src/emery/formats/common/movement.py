"""Operators that rearrange, cut, join, extend or make tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import LimitError, ModelError
from emery.formats.common.operands import integers, sizes
from emery.ops.checks import check_positive, resolve_axis
from emery.ops.terms import Term, arange

_FIRST, _LAST = np.iinfo(I64).min, np.iinfo(I64).max
_MOST_PARTS = 100_000


class Masks(NamedTuple):
    """Bit `n` of each says how to take entry `n` of a strided slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def stacked(items: Sequence[Term], axis: int) -> Term:
    first, *rest = (item.op("Unsqueeze", [axis]) for item in items)
    return first.op("Concat", *rest, axis=axis)


def _check_parts(count: int) -> None:
    check_positive(outputs=count)
    if count > _MOST_PARTS:
        raise LimitError(f"it has {count:,} outputs; the limit is {_MOST_PARTS:,}")


def unstacked(x: Term, axis: int, count: int) -> list[Term]:
    _check_parts(count)
    if x.value.sizes is not None and x.shape[resolve_axis(axis, x.value.rank)] == count:
        return [x.select(index, axis) for index in range(count)]  # These stay known.
    return [part.op("Squeeze", [axis]) for part in split(x, axis, [1] * count)]


def split(x: Term, axis: int, lengths: Sequence[dim.Size]) -> list[Term]:
    """One length may be -1, for the rest."""
    axis = resolve_axis(axis, x.value.rank)
    rest = x.shape[axis] - sum(lengths) - 1
    return x.op_outputs("Split", [rest if n == -1 else n for n in lengths], axis=axis)


def split_evenly(x: Term, axis: int, count: int) -> list[Term]:
    _check_parts(count)
    return split(x, axis, [x.shape[resolve_axis(axis, x.value.rank)] // count] * count)


def squeezed(x: Term, axes: Sequence[int]) -> Term:
    return x.op("Squeeze", sorted({resolve_axis(axis, x.value.rank) for axis in axes}) or None)


def sliced(x: Term, begin: Term, lengths: Term) -> Term:
    starts, listed = begin.cast(I64), lengths.cast(I64).value.sizes
    if listed is None:
        ends = (lengths < 0).where(x.op("Shape"), starts + lengths.cast(I64))
        return x.op("Slice", starts, ends)
    stops = [
        Term(x.build, x.build.sizes([_LAST]))
        if n == -1
        else starts.slice(0, at, at + 1) + x.build.size(n)
        for at, n in enumerate(listed)
    ]
    return x.op("Slice", starts, x.op_on("Concat", *stops, axis=0))


def strided_slice(x: Term, begin: Term, end: Term, strides: Term, masks: Masks) -> Term:
    starts, stops, steps, axis = begin.cast(I64), end.cast(I64), integers(strides), 0

    def has(mask: int, at: int) -> bool:
        return bool(mask >> at & 1)

    for at, step in enumerate(steps):
        start: Any = starts.slice(0, at, at + 1)
        if has(masks.ellipsis, at):
            axis = x.value.rank - sum(not has(masks.new_axis, n) for n in range(at + 1, len(steps)))
        elif has(masks.new_axis, at):
            x, axis = x.op("Unsqueeze", [axis]), axis + 1
        elif has(masks.shrink_axis, at):
            x = _picked(x, start * 0 if has(masks.begin, at) else start, axis)
        else:
            start = [0 if step > 0 else _LAST] if has(masks.begin, at) else start
            stop: Any = (
                [_LAST if step > 0 else _FIRST]
                if has(masks.end, at)
                else stops.slice(0, at, at + 1)
            )
            x, axis = x.op("Slice", start, stop, [axis], [step]), axis + 1
    return x


def _picked(x: Term, index: Term, axis: int) -> Term:
    if (known := index.value.scalar) is None:
        return x.op("Gather", index.reshape(), axis=axis)
    stop = _LAST if known == -1 else int(known) + 1
    return x.slice(axis, int(known), stop).op("Squeeze", [axis])


def reversed_along(x: Term, axes: Sequence[Any]) -> Term:
    starts, ends, steps = ([n] * len(axes) for n in (_LAST, _FIRST, -1))
    return x.op("Slice", starts, ends, list(axes), steps)


def padded(x: Term, pairs: Term, fill: Term | None = None, mode: str = "constant") -> Term:
    return x.op("Pad", pairs.cast(I64).transpose(1, 0).reshape(-1), fill, mode=mode)


def mirrored(x: Term, margins: Sequence[dim.Size]) -> Term:
    """The edges are repeated too. `margins` has two sizes for each axis in turn."""
    for axis, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True)):
        if (before, after) != (0, 0):
            size = x.shape[axis]
            at = arange(x.build, before + size + after) - x.build.size(before)
            inside = at.op("Max", -1 - at).op("Min", -at + x.build.size(2 * size - 1))
            x = x.op("Gather", inside, axis=axis)
    return x


def gathered(x: Term, indices: Term, axis: int, batch_axes: int) -> Term:
    axis = resolve_axis(axis, x.value.rank)
    batch = batch_axes + (indices.value.rank if batch_axes < 0 else 0)
    if not batch:
        return x.op("Gather", indices, axis=axis)
    if not 0 < batch <= axis:
        raise ModelError(f"it has {batch_axes} batch axes, but gathers along axis {axis}")
    between, picked = axis - batch, indices.value.rank - batch
    near = x.transpose(*range(batch), axis, *range(batch, axis), *range(axis + 1, x.value.rank))
    found = near.op("GatherND", indices.op("Unsqueeze", [-1]), batch_dims=batch)
    end = batch + picked + between
    middle = (*range(batch + picked, end), *range(batch, batch + picked))
    return found.transpose(*range(batch), *middle, *range(end, found.value.rank))


def one_hot(indices: Term, depth: Term, on: Term, off: Term, axis: int) -> Term:
    rank = indices.value.rank + 1
    axis = resolve_axis(axis, rank)
    count = depth.cast(I64).reshape().value
    classes = arange(indices.build, count).op("Unsqueeze", [*range(1, rank - axis)])
    return indices.cast(I64).op("Unsqueeze", [axis]).equals(classes).where(on, off)


def trade_depth(x: Term, side: int, for_space: bool) -> Term:
    batch, height, width, depth = x.shape
    check_positive(block_size=side)
    if for_space:
        blocks = x.reshape(batch, height, width, side, side, depth // side**2)
        shape = (height * side, width * side, depth // side**2)
    else:
        blocks = x.reshape(batch, height // side, side, width // side, side, depth)
        shape = (height // side, width // side, depth * side**2)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(batch, *shape)


def _block_sides(blocks: Term) -> list[int]:
    sides = integers(blocks)
    if min(sides, default=0) < 1:
        raise ModelError(f"its block is {sides}, but each side must be positive")
    return sides


def _with_margins(x: Term, pairs: Sequence[dim.Size]) -> Term:
    return x.op("Pad", [*pairs[::2], *pairs[1::2]], None, [*range(1, 1 + len(pairs) // 2)])


def space_to_batch(x: Term, blocks: Term, pairs: Term) -> Term:
    sides = _block_sides(blocks)
    x, rank = _with_margins(x, sizes(pairs, 2 * len(sides))), len(sides)
    counts = [size // side for size, side in zip(x.shape[1:], sides, strict=False)]
    rest = x.shape[1 + rank :]
    in_turn = (n for pair in zip(counts, sides, strict=True) for n in pair)
    parted = x.reshape(x.shape[0], *in_turn, dim.product(rest))
    moved = parted.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    return moved.reshape(x.shape[0] * dim.product(sides), *counts, *rest)


def batch_to_space(x: Term, blocks: Term, crops: Term) -> Term:
    sides = _block_sides(blocks)
    rank, batch = len(sides), x.shape[0] // dim.product(sides)
    counts, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    parted = x.reshape(*sides, batch, *counts, dim.product(rest))
    in_turn = (axis for at in range(rank) for axis in (rank + 1 + at, at))
    moved = parted.transpose(rank, *in_turn, 2 * rank + 1)
    whole = moved.reshape(batch, *(n * side for n, side in zip(counts, sides, strict=True)), *rest)
    return _with_margins(whole, [-crop for crop in sizes(crops, 2 * rank)])
