"""Data movement: slicing, splitting, stacking, padding, gathering and rearranging blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import LimitError, ModelError
from emery.formats.common.operands import constant_integers, static_sizes
from emery.ops.checks import check_positive, resolve_axis
from emery.ops.terms import Term, arange

_I64_MIN, _I64_MAX = np.iinfo(I64).min, np.iinfo(I64).max
_MAX_OUTPUTS = 100_000


class SliceMasks(NamedTuple):
    """StridedSlice's masks. Bit `n` of each says how to interpret entry `n` of the slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def stack(items: Sequence[Term], axis: int) -> Term:
    first, *rest = (item.op("Unsqueeze", [axis]) for item in items)
    return first.op("Concat", *rest, axis=axis)


def _check_output_count(count: int) -> None:
    check_positive(outputs=count)
    if count > _MAX_OUTPUTS:
        raise LimitError(f"it has {count:,} outputs; the limit is {_MAX_OUTPUTS:,}")


def unstack(x: Term, axis: int, count: int) -> list[Term]:
    _check_output_count(count)
    if x.value.sizes is not None and x.shape[resolve_axis(axis, x.value.rank)] == count:
        return [x.select(index, axis) for index in range(count)]  # Slices of sizes stay symbolic.
    return [part.op("Squeeze", [axis]) for part in split(x, axis, [1] * count)]


def split(x: Term, axis: int, lengths: Sequence[dim.Size]) -> list[Term]:
    """Split an axis into parts of these lengths. One length may be -1, for the remainder."""
    axis = resolve_axis(axis, x.value.rank)
    rest = x.shape[axis] - (sum(lengths) + 1)  # The 1 cancels the -1 in the sum.
    return x.op_outputs("Split", [rest if n == -1 else n for n in lengths], axis=axis)


def split_evenly(x: Term, axis: int, count: int) -> list[Term]:
    _check_output_count(count)
    return split(x, axis, [x.shape[resolve_axis(axis, x.value.rank)] // count] * count)


def squeeze(x: Term, axes: Sequence[int]) -> Term:
    """Remove `axes`, or all axes of size 1 if none are given."""
    return x.op("Squeeze", sorted({resolve_axis(axis, x.value.rank) for axis in axes}) or None)


def slice_by_size(x: Term, begin: Term, lengths: Term) -> Term:
    """Convert Slice, which takes starts and lengths. A length of -1 means to the end."""
    starts, known_lengths = begin.cast(I64), lengths.cast(I64).value.sizes
    if known_lengths is None:
        ends = (lengths < 0).where(x.op("Shape"), starts + lengths.cast(I64))
        return x.op("Slice", starts, ends)
    stops = [
        Term(x.build, x.build.sizes([_I64_MAX]))
        if n == -1
        else starts.slice(0, i, i + 1) + x.build.size(n)
        for i, n in enumerate(known_lengths)
    ]
    return x.op("Slice", starts, x.op_on("Concat", *stops, axis=0))


def strided_slice(x: Term, begin: Term, end: Term, strides: Term, masks: SliceMasks) -> Term:
    starts, stops, steps = begin.cast(I64), end.cast(I64), constant_integers(strides)
    axis = 0  # The axis of `x` that the next entry of the slice applies to.

    def has(mask: int, i: int) -> bool:
        return bool(mask >> i & 1)

    for i, step in enumerate(steps):
        start: Any = starts.slice(0, i, i + 1)
        if has(masks.ellipsis, i):
            axis = x.value.rank - sum(not has(masks.new_axis, n) for n in range(i + 1, len(steps)))
        elif has(masks.new_axis, i):
            x, axis = x.op("Unsqueeze", [axis]), axis + 1
        elif has(masks.shrink_axis, i):
            x = _index_axis(x, start * 0 if has(masks.begin, i) else start, axis)
        else:
            start = [0 if step > 0 else _I64_MAX] if has(masks.begin, i) else start
            stop: Any = (
                [_I64_MAX if step > 0 else _I64_MIN]
                if has(masks.end, i)
                else stops.slice(0, i, i + 1)
            )
            x, axis = x.op("Slice", start, stop, [axis], [step]), axis + 1
    return x


def _index_axis(x: Term, index: Term, axis: int) -> Term:
    """Take one position of an axis, and remove the axis."""
    if (known := index.value.scalar) is None:
        return x.op("Gather", index.reshape(), axis=axis)
    stop = _I64_MAX if known == -1 else int(known) + 1
    return x.slice(axis, int(known), stop).op("Squeeze", [axis])


def reverse(x: Term, axes: Sequence[Any]) -> Term:
    starts, ends, steps = ([n] * len(axes) for n in (_I64_MAX, _I64_MIN, -1))
    return x.op("Slice", starts, ends, list(axes), steps)


def pad(x: Term, paddings: Term, fill: Term | None = None, mode: str = "constant") -> Term:
    """Pad `x`. `paddings` has a row of (before, after) for each axis."""
    return x.op("Pad", paddings.cast(I64).transpose(1, 0).reshape(-1), fill, mode=mode)


def pad_symmetric(x: Term, pads: Sequence[dim.Size]) -> Term:
    """Pad by reflection that includes the edge. `pads` is each axis's (before, after), flat."""
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        if (before, after) != (0, 0):
            size = x.shape[axis]
            positions = arange(x.build, before + size + after) - x.build.size(before)
            reflected = positions.op("Max", -1 - positions)
            indices = reflected.op("Min", -positions + x.build.size(2 * size - 1))
            x = x.op("Gather", indices, axis=axis)
    return x


def gather(x: Term, indices: Term, axis: int, batch_dims: int) -> Term:
    """Convert GatherV2. The first `batch_dims` axes are common to `x` and `indices`."""
    axis = resolve_axis(axis, x.value.rank)
    batch = batch_dims + (indices.value.rank if batch_dims < 0 else 0)
    if not batch:
        return x.op("Gather", indices, axis=axis)
    if not 0 < batch <= axis:
        raise ModelError(f"it has {batch_dims} batch axes, but gathers along axis {axis}")
    between, index_rank = axis - batch, indices.value.rank - batch
    transposed = x.transpose(
        *range(batch), axis, *range(batch, axis), *range(axis + 1, x.value.rank)
    )
    gathered = transposed.op("GatherND", indices.op("Unsqueeze", [-1]), batch_dims=batch)
    end = batch + index_rank + between
    middle = (*range(batch + index_rank, end), *range(batch, batch + index_rank))
    return gathered.transpose(*range(batch), *middle, *range(end, gathered.value.rank))


def one_hot(indices: Term, depth: Term, on: Term, off: Term, axis: int) -> Term:
    rank = indices.value.rank + 1
    axis = resolve_axis(axis, rank)
    count = depth.cast(I64).reshape().value
    classes = arange(indices.build, count).op("Unsqueeze", [*range(1, rank - axis)])
    return indices.cast(I64).op("Unsqueeze", [axis]).equals(classes).where(on, off)


def rearrange_blocks(x: Term, block_size: int, depth_to_space: bool) -> Term:
    """Convert DepthToSpace or SpaceToDepth, on NHWC data."""
    batch, height, width, depth = x.shape
    check_positive(block_size=block_size)
    if depth_to_space:
        blocks = x.reshape(batch, height, width, block_size, block_size, depth // block_size**2)
        shape = (height * block_size, width * block_size, depth // block_size**2)
    else:
        blocks = x.reshape(
            batch, height // block_size, block_size, width // block_size, block_size, depth
        )
        shape = (height // block_size, width // block_size, depth * block_size**2)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(batch, *shape)


def _block_shape(blocks: Term) -> list[int]:
    block = constant_integers(blocks)
    if min(block, default=0) < 1:
        raise ModelError(f"its block is {block}, but each side must be positive")
    return block


def _pad_spatial(x: Term, paddings: Sequence[dim.Size]) -> Term:
    """Pad the axes after the batch axis. Negative pads crop."""
    return x.op("Pad", [*paddings[::2], *paddings[1::2]], None, [*range(1, 1 + len(paddings) // 2)])


def space_to_batch(x: Term, blocks: Term, paddings: Term) -> Term:
    block = _block_shape(blocks)
    rank = len(block)
    x = _pad_spatial(x, static_sizes(paddings, 2 * rank))
    counts = [size // block_size for size, block_size in zip(x.shape[1:], block, strict=False)]
    rest = x.shape[1 + rank :]
    interleaved = (n for pair in zip(counts, block, strict=True) for n in pair)
    split_axes = x.reshape(x.shape[0], *interleaved, dim.product(rest))
    permuted = split_axes.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    return permuted.reshape(x.shape[0] * dim.product(block), *counts, *rest)


def batch_to_space(x: Term, blocks: Term, crops: Term) -> Term:
    block = _block_shape(blocks)
    rank, batch = len(block), x.shape[0] // dim.product(block)
    counts, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    split_axes = x.reshape(*block, batch, *counts, dim.product(rest))
    interleaved = (axis for i in range(rank) for axis in (rank + 1 + i, i))
    permuted = split_axes.transpose(rank, *interleaved, 2 * rank + 1)
    merged = permuted.reshape(
        batch, *(n * block_size for n, block_size in zip(counts, block, strict=True)), *rest
    )
    return _pad_spatial(merged, [-crop for crop in static_sizes(crops, 2 * rank)])


def broadcast_shape(a: Term, b: Term) -> Term:
    zero = Term(a.build, a.build.constant(False))
    return zero.op("Expand", a.cast(I64)).op("Expand", b.cast(I64)).op("Shape").cast(a.value.dtype)


def reverse_sequences(x: Term, lengths: Term, time_axis: int, batch_axis: int) -> Term:
    others = (axis for axis in range(x.value.rank) if axis not in (time_axis, batch_axis))
    order = [time_axis, batch_axis, *others]
    reversed_x = x.transpose(*order).op("ReverseSequence", lengths.cast(I64))
    return reversed_x.transpose(*np.argsort(order).tolist())
