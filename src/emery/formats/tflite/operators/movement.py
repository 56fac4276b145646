"""Operators that rearrange, cut, join, extend or make tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.tflite.graphs import Operation
from emery.formats.tflite.operators.table import Function, converts, integers, sizes
from emery.ops.checks import check_positive, resolve_axis
from emery.ops.terms import Term, positions

_FIRST, _LAST = np.iinfo(I64).min, np.iinfo(I64).max


def _keeps_levels(operation: Operation) -> bool:
    tensors = filter(None, (*operation.inputs, *operation.outputs))
    scales = [tensor.quantisation for tensor in tensors if tensor.quantisation]
    is_plain = not operation.options["fused_activation_function"]
    return is_plain and all(each.scale.ndim == 0 and each.same_as(scales[0]) for each in scales)


def _moves(*kinds: str) -> Callable[[Function], Function]:
    return converts(*kinds, takes_levels=_keeps_levels)


def _parts(x: Term, lengths: Term | None, axis: int, count: int) -> list[Term]:
    attributes = {"axis": resolve_axis(axis, x.value.rank), "num_outputs": count}
    values = x.build.apply("Split", [x.value, lengths.value if lengths else None], attributes)
    return [Term(x.build, value) for value in values]


@_moves("RESHAPE")
def _reshape(operation: Operation, x: Term, shape: Term | None = None) -> Term:
    if shape and shape.value.rank == 1:
        return x.then("Reshape", shape, allowzero=1)
    stated = operation.options["new_shape"] or []
    return x.shaped(*([] if stated == [0] else stated))  # Old files spell a scalar so.


@_moves("SQUEEZE")
def _squeeze(operation: Operation, x: Term) -> Term:
    axes = {resolve_axis(axis, x.value.rank) for axis in operation.options["squeeze_dims"] or ()}
    return x.then("Squeeze", sorted(axes) or None)


@_moves("EXPAND_DIMS")
def _expand_dims(_: Operation, x: Term, axis: Term) -> Term:
    return x.then("Unsqueeze", integers(axis))


@_moves("TRANSPOSE")
def _transpose(_: Operation, x: Term, order: Term) -> Term:
    return x.transposed(*integers(order))


@_moves("CONCATENATION")
def _concatenate(operation: Operation, first: Term, *rest: Term) -> Term:
    return first.then("Concat", *rest, axis=operation.options["axis"])


@_moves("PACK")
def _pack(operation: Operation, *items: Term) -> Term:
    axis = operation.options["axis"]
    first, *rest = (item.then("Unsqueeze", [axis]) for item in items)
    return first.then("Concat", *rest, axis=axis)


@_moves("UNPACK")
def _unpack(operation: Operation, x: Term) -> list[Term]:
    axis = operation.options["axis"]
    return [part.then("Squeeze", [axis]) for part in _parts(x, None, axis, len(operation.outputs))]


@_moves("SPLIT")
def _split(operation: Operation, axis: Term, x: Term) -> list[Term]:
    (at,), count = integers(axis), len(operation.outputs)
    lengths = x.build.sizes([x.shape[resolve_axis(at, x.value.rank)] // count] * count)
    return _parts(x, Term(x.build, lengths), at, count)


@_moves("SPLIT_V")
def _split_unevenly(operation: Operation, x: Term, lengths: Term, axis: Term) -> list[Term]:
    (at,), listed = integers(axis), sizes(lengths)
    rest = x.shape[resolve_axis(at, x.value.rank)] - sum(listed) - 1
    whole = x.build.sizes([rest if length == -1 else length for length in listed])
    return _parts(x, Term(x.build, whole), at, len(operation.outputs))


@_moves("SLICE")
def _slice(_: Operation, x: Term, begin: Term, lengths: Term) -> Term:
    starts, listed = begin.to(I64), lengths.to(I64).value.sizes
    if listed is None:
        ends = (lengths < 0).picks(x.then("Shape"), starts + lengths.to(I64))
        return x.then("Slice", starts, ends)
    stops = [
        Term(x.build, x.build.sizes([_LAST]))
        if n == -1
        else starts.cut(0, at, at + 1) + x.build.size(n)
        for at, n in enumerate(listed)
    ]
    return x.then("Slice", starts, x.with_("Concat", *stops, axis=0))


@_moves("STRIDED_SLICE")
def _strided_slice(operation: Operation, x: Term, begin: Term, end: Term, strides: Term) -> Term:
    options, steps, axis = operation.options, integers(strides), 0
    starts, stops = begin.to(I64), end.to(I64)
    stops = starts + stops if options["offset"] else stops

    def has(mask: str, at: int) -> bool:
        return bool(options[f"{mask}_mask"] >> at & 1)

    for at, step in enumerate(steps):
        start: Any = starts.cut(0, at, at + 1)
        if has("ellipsis", at):
            axis = x.value.rank - sum(not has("new_axis", n) for n in range(at + 1, len(steps)))
        elif has("new_axis", at):
            x, axis = x.then("Unsqueeze", [axis]), axis + 1
        elif has("shrink_axis", at):
            x = _picked(x, start * 0 if has("begin", at) else start, axis)
        else:
            start = [0 if step > 0 else _LAST] if has("begin", at) else start
            stop: Any = (
                [_LAST if step > 0 else _FIRST] if has("end", at) else stops.cut(0, at, at + 1)
            )
            x, axis = x.then("Slice", start, stop, [axis], [step]), axis + 1
    return x


def _picked(x: Term, index: Term, axis: int) -> Term:
    if (known := index.value.scalar) is None:
        return x.then("Gather", index.shaped(), axis=axis)
    stop = _LAST if known == -1 else int(known) + 1
    return x.cut(axis, int(known), stop).then("Squeeze", [axis])


@_moves("REVERSE_V2")
def _reverse(_: Operation, x: Term, axes: Term) -> Term:
    listed = integers(axes)
    starts, ends, steps = ([n] * len(listed) for n in (_LAST, _FIRST, -1))
    return x.then("Slice", starts, ends, listed, steps)


def _pads(pairs: Term) -> Term:
    return pairs.to(I64).transposed(1, 0).shaped(-1)


@converts("PAD", "PADV2")
def _pad(_: Operation, x: Term, pairs: Term, fill: Term | None = None) -> Term:
    return x.then("Pad", _pads(pairs), fill)


@_moves("MIRROR_PAD")
def _mirror(operation: Operation, x: Term, pairs: Term) -> Term:
    if not operation.options["mode"]:
        return x.then("Pad", _pads(pairs), mode="reflect")
    margins = sizes(pairs, 2 * x.value.rank)
    for axis, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True)):
        if (before, after) != (0, 0):
            size = x.shape[axis]
            at = positions(x.build, before + size + after) - x.build.size(before)
            inside = at.then("Max", -1 - at).then("Min", -at + x.build.size(2 * size - 1))
            x = x.then("Gather", inside, axis=axis)
    return x


@_moves("TILE")
def _tile(_: Operation, x: Term, repeats: Term) -> Term:
    return x.then("Tile", repeats.to(I64))


@_moves("BROADCAST_TO")
def _broadcast(_: Operation, x: Term, shape: Term) -> Term:
    return x.then("Expand", shape.to(I64))


@_moves("FILL")
def _fill(_: Operation, shape: Term, value: Term) -> Term:
    return value.shaped().then("Expand", shape.to(I64))


@converts("ZEROS_LIKE")
def _zeros_like(_: Operation, x: Term) -> Term:
    return Term(x.build, x.build.filled(0, x.value.dtype, x.shape))


@_moves("GATHER")
def _gather(operation: Operation, x: Term, indices: Term) -> Term:
    axis, batch = (
        resolve_axis(operation.options["axis"], x.value.rank),
        operation.options["batch_dims"],
    )
    batch += indices.value.rank if batch < 0 else 0
    if not batch:
        return x.then("Gather", indices, axis=axis)
    if batch != axis:
        raise UnsupportedOperatorError("its axis must be the first after its batch axes")
    return x.then("GatherND", indices.then("Unsqueeze", [-1]), batch_dims=batch)


@_moves("GATHER_ND")
def _gather_nd(_: Operation, x: Term, indices: Term) -> Term:
    return x.then("GatherND", indices)


@converts("EMBEDDING_LOOKUP")
def _look_up(_: Operation, indices: Term, table: Term) -> Term:
    return table.then("Gather", indices)


@converts("SHAPE", "RANK", takes_levels=lambda _: True)
def _shape(operation: Operation, x: Term) -> Term:
    return x.then("Shape") if operation.kind == "SHAPE" else x.then("Shape").then("Size")


@converts("RANGE")
def _range(_: Operation, start: Term, limit: Term, step: Term) -> Term:
    return start.then("Range", limit, step)


@converts("WHERE")
def _where(_: Operation, x: Term) -> Term:
    return x.then("NonZero").transposed(1, 0)


@converts("ONE_HOT")
def _one_hot(operation: Operation, indices: Term, depth: Term, on: Term, off: Term) -> Term:
    rank = indices.value.rank + 1
    axis = resolve_axis(operation.options["axis"], rank)
    classes = positions(indices.build, *sizes(depth, 1)).shaped(-1, *[1] * (rank - 1 - axis))
    return indices.to(I64).then("Unsqueeze", [axis]).equals(classes).picks(on, off)


@_moves("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _trade_depth(operation: Operation, x: Term) -> Term:
    side, (batch, height, width, depth) = operation.options["block_size"], x.shape
    check_positive(block_size=side)
    if operation.kind == "DEPTH_TO_SPACE":
        split = x.shaped(batch, height, width, side, side, depth // side**2)
        shape = (height * side, width * side, depth // side**2)
    else:
        split = x.shaped(batch, height // side, side, width // side, side, depth)
        shape = (height // side, width // side, depth * side**2)
    return split.transposed(0, 1, 3, 2, 4, 5).shaped(batch, *shape)


def _block_sides(blocks: Term) -> list[int]:
    sides = integers(blocks)
    if min(sides, default=0) < 1:
        raise ModelError(f"its block is {sides}, but each side must be positive")
    return sides


def _with_margins(x: Term, pairs: Sequence[dim.Size]) -> Term:
    return x.then("Pad", [*pairs[::2], *pairs[1::2]], None, [*range(1, 1 + len(pairs) // 2)])


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(_: Operation, x: Term, blocks: Term, pairs: Term) -> Term:
    sides = _block_sides(blocks)
    x, rank = _with_margins(x, sizes(pairs, 2 * len(sides))), len(sides)
    counts = [size // side for size, side in zip(x.shape[1:], sides, strict=False)]
    rest, in_turn = (
        x.shape[1 + rank :],
        (n for pair in zip(counts, sides, strict=True) for n in pair),
    )
    split = x.shaped(x.shape[0], *in_turn, dim.product(rest))
    moved = split.transposed(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2))
    return moved.shaped(x.shape[0] * dim.product(sides), *counts, *rest)


@_moves("BATCH_TO_SPACE_ND")
def _batch_to_space(_: Operation, x: Term, blocks: Term, crops: Term) -> Term:
    sides = _block_sides(blocks)
    rank, batch = len(sides), x.shape[0] // dim.product(sides)
    counts, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    split = x.shaped(*sides, batch, *counts, dim.product(rest))
    in_turn = (axis for at in range(rank) for axis in (rank + 1 + at, at))
    moved = split.transposed(rank, *in_turn, 2 * rank + 1)
    whole = moved.shaped(batch, *(n * side for n, side in zip(counts, sides, strict=True)), *rest)
    return _with_margins(whole, [-crop for crop in sizes(crops, 2 * rank)])
