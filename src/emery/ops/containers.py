"""Sequences and optionals. A sequence whose items are known at load time is folded away.

At run time a sequence is a list, and an empty optional is None. An evaluation that may produce one
returns a list of its outputs, so `[[]]` is one output, an empty sequence.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL, F32, I64
from emery.base.errors import DtypeMismatchError, ExecutionError, LimitError, ModelError
from emery.base.memory import check_memory_fits
from emery.base.types import (
    Boxed,
    OptionalOf,
    PartialTensorType,
    SequenceOf,
    TensorType,
    Type,
    UnknownType,
    is_deferred,
    join,
    to_partial,
)
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import INDEX_DTYPES, check_rank, common_dtype, known_size, resolve_axis
from emery.ops.control_flow import counted_loop
from emery.ops.empty_operands import conform_empty_operands
from emery.ops.registry import composite, expansion, operator

# A longer sequence is built at run time, instead of being unrolled into a value per item.
_MAX_UNROLLED_PARTS = 256
# Each item of a list is a NumPy array, which takes a microsecond and some hundred bytes to make.
MAX_LISTED_ITEMS = 2**22


def _sequence_type(value: Value) -> SequenceOf:
    """Return the type of `value`, which must be a sequence."""
    if not isinstance(value.boxed, SequenceOf):
        raise DtypeMismatchError(f"{value.name!r} is {value.type}, but must be a sequence")
    return value.boxed


def _check_tensor(value: Value) -> Value:
    """Return `value`, which must be a tensor, though its rank may be unknown."""
    if value.boxed and not is_deferred(value.boxed):
        raise DtypeMismatchError(f"{value.name!r} is a {value.boxed}, but must be a tensor")
    return value


def _check_item_count(count: int) -> None:
    if count > MAX_LISTED_ITEMS:
        raise LimitError(f"its result has {count:,} items; the limit is {MAX_LISTED_ITEMS:,}")


def _known_items(sequence: Value) -> list[Value] | None:
    """Return the items of a sequence, or None if they are not known at load time."""
    node = sequence.producer
    is_literal = node and node.op.name in ("SequenceConstruct", "SequenceEmpty")
    return node.operands if node and is_literal else None


def _check_position(context: InferenceContext, position: Value | None) -> None:
    """Check that `position`, if present, is a single integer."""
    if position:
        known_size(context, position)


def _resolve_position(position: int, last: int, count: int) -> int:
    """Check a position from `-count` to `last`, and return it as a non-negative index."""
    if not -count <= position <= last:
        raise ExecutionError(f"position {position} is outside a sequence of {count} items")
    return position + count if position < 0 else position


def _known_position(position: Value | None, default: int) -> int | None:
    """Return the value of an optional `position` input, or None if it is not constant."""
    if position is None:
        return default
    common_dtype([position], INDEX_DTYPES)
    return None if position.scalar is None else int(position.scalar)


@operator(
    "SequenceEmpty",
    lambda _, *, dtype: SequenceOf(PartialTensorType(dtype), is_empty=True),
    Trait.BOXES,
)
def sequence_empty(*, dtype: np.dtype = F32) -> list[Any]:
    return [[]]


def _construct_type(_: InferenceContext, *xs: Value) -> Type:
    types = [_check_tensor(x).type for x in xs]
    return SequenceOf(functools.reduce(join, types, to_partial(types[0])))


@operator("SequenceConstruct", _construct_type, Trait.BOXES)
def sequence_construct(*xs: ndarray) -> list[Any]:
    return [list(xs)]


def _insert_type(
    context: InferenceContext, sequence: Value, x: Value, position: Value | None = None
) -> Type:
    _check_position(context, position)
    before, added = _sequence_type(sequence), to_partial(_check_tensor(x).type)
    joined = join(before.item, added)  # Checks the dtype, even if the sequence is empty.
    return SequenceOf(added if before.is_empty else joined)


@operator("SequenceInsert", _insert_type, Trait.BOXES)
def sequence_insert(sequence: Any, x: ndarray, position: ndarray | None = None) -> list[Any]:
    count = len(sequence)
    index = count if position is None else _resolve_position(position.item(), count, count)
    return [[*sequence[:index], x, *sequence[index:]]]


@expansion("SequenceInsert")
def _fold_insert(
    build: GraphBuilder, sequence: Value, x: Value, position: Value | None = None
) -> Value | None:
    items = _known_items(sequence)
    if items is None or len(items) >= _MAX_UNROLLED_PARTS:
        return None
    join(_sequence_type(sequence).item, x.type)  # Raises if `x` cannot be an item.
    if (index := _known_position(position, len(items))) is None:
        return None
    items.insert(_resolve_position(index, len(items), len(items)), x)
    return build.op("SequenceConstruct", *items)


def _erase_type(context: InferenceContext, sequence: Value, position: Value | None = None) -> Type:
    _check_position(context, position)
    return _sequence_type(sequence)


@operator("SequenceErase", _erase_type, Trait.BOXES)
def sequence_erase(sequence: Any, position: ndarray | None = None) -> list[Any]:
    count = len(sequence)
    index = _resolve_position(-1 if position is None else position.item(), count - 1, count)
    return [[*sequence[:index], *sequence[index + 1 :]]]


def _at_type(context: InferenceContext, sequence: Value, position: Value) -> Type:
    _check_position(context, position)
    return _sequence_type(sequence).item


@operator("SequenceAt", _at_type, Trait.BOXES)
def sequence_at(sequence: Any, position: ndarray) -> list[Any]:
    return [sequence[_resolve_position(position.item(), len(sequence) - 1, len(sequence))]]


@expansion("SequenceAt")
def _fold_at(_: GraphBuilder, sequence: Value, position: Value) -> Value | None:
    items, index = _known_items(sequence), _known_position(position, 0)
    if not items or index is None:
        return None
    return items[_resolve_position(index, len(items) - 1, len(items))]


def _length_type(_: InferenceContext, sequence: Value) -> Type:
    _sequence_type(sequence)
    return TensorType(I64, ())


@operator("SequenceLength", _length_type, Trait.BOXES)
def sequence_length(sequence: Any) -> int:
    return len(sequence)


@expansion("SequenceLength")
def _fold_length(build: GraphBuilder, sequence: Value) -> Value | None:
    items = _known_items(sequence)
    return None if items is None else build.size(len(items))


def _split_type(
    _: InferenceContext, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> Type:
    axes: list[Size | None] = list(x.shape)
    axis = resolve_axis(axis, _check_tensor(x).rank)
    if split:
        common_dtype([split], INDEX_DTYPES)
        check_rank(split, 0, 1)
    axes[axis : axis + 1] = [None] if split else [1] if keepdims else []
    return SequenceOf(PartialTensorType(x.dtype, tuple(axes)))


def _part_lengths(length: int, split: ndarray | None) -> list[int]:
    """Return the lengths of the parts that SplitToSequence makes of an axis."""
    if split is not None and split.ndim:
        _check_item_count(len(split))
        parts = split.tolist()
        if min(parts, default=0) < 0 or sum(parts) != length:
            raise ValueError(f"the parts {parts} do not make up {length}")
        return parts
    part_length = 1 if split is None else split.item()
    if part_length < 1:
        raise ValueError(f"parts cannot have the length {part_length}")
    _check_item_count(dim.ceil_divide(length, part_length))
    return [min(part_length, length - start) for start in range(0, length, part_length)]


@operator("SplitToSequence", _split_type, Trait.BOXES)
def split_to_sequence(
    x: ndarray, split: ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Any]:
    bounds = itertools.accumulate(_part_lengths(x.shape[axis], split), initial=0)
    before = (slice(None),) * (axis % x.ndim)
    keeps_axis = keepdims or split is not None
    pairs = itertools.pairwise(bounds)
    return [[x[*before, slice(start, end) if keeps_axis else start, ...] for start, end in pairs]]


@expansion("SplitToSequence")
def _unroll_split(
    build: GraphBuilder, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> Value | None:
    axis = resolve_axis(axis, _check_tensor(x).rank)
    length = x.shape[axis]
    sizes = split and split.rank == 1 and split.sizes
    if not sizes and isinstance(length, int) and (split is None or split.array is not None):
        part_length = int(split.scalar or 1) if split and split.rank == 0 else 1
        is_short = length <= _MAX_UNROLLED_PARTS * part_length or part_length < 0
        sizes = [*_part_lengths(length, split and split.array)] if is_short else None
    if not sizes or len(sizes) > _MAX_UNROLLED_PARTS:
        return None
    parts = build.apply("Split", [x, sizes], {"axis": axis})
    if split is None and not keepdims:
        parts = [build.op("Squeeze", part, [axis]) for part in parts]
    return build.op("SequenceConstruct", *parts)


def _concat_type(_: InferenceContext, sequence: Value, *, axis: int, new_axis: int) -> Type:
    item = _sequence_type(sequence).item
    if not isinstance(item, PartialTensorType | UnknownType):
        raise DtypeMismatchError(f"it cannot concatenate a {sequence.type}")
    if isinstance(item, UnknownType) or item.axes is None:
        return item
    axes, axis = list(item.axes), resolve_axis(axis, len(item.axes) + bool(new_axis))
    axes[axis : axis + (not new_axis)] = [None]
    return PartialTensorType(item.element, tuple(axes))


@operator("ConcatFromSequence", _concat_type, Trait.BOXES)
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> ndarray:
    check_memory_fits(sum(item.nbytes for item in sequence))  # One item may be listed many times.
    if new_axis:
        return np.stack(sequence, axis)
    return np.concatenate([item for item in sequence if item.shape[axis]] or sequence[:1], axis)


@expansion("ConcatFromSequence")
def _fold_concat(build: GraphBuilder, sequence: Value, *, axis: int, new_axis: int) -> Value | None:
    items = _known_items(sequence)
    if not items or any(item.boxed for item in items):
        return None
    parts = [build.op("Unsqueeze", item, [axis]) if new_axis else item for item in items]
    return build.op("Concat", *conform_empty_operands(build, parts, axis), axis=axis)


def _unpack_type(_: InferenceContext, rows: Value, sizes: Value, *, order: Sequence[int]) -> Type:
    axes = [*[None] * (len(order) - len(rows.shape[1:])), *rows.shape[1:]]
    return SequenceOf(PartialTensorType(rows.dtype, tuple(axes[axis] for axis in order)))


@operator("UnpackSequence", _unpack_type, Trait.BOXES | Trait.INTERNAL)
def _unpack_sequence(rows: ndarray, sizes: ndarray, *, order: Sequence[int]) -> list[Any]:
    """Cut `rows` into items, whose leading axes have these `sizes`, and transpose each."""
    _check_item_count(len(sizes))
    items, end = [], 0
    for shape in sizes.tolist():
        part = rows[end : (end := end + math.prod(shape))]
        items.append(part.reshape(*shape, *rows.shape[1:]).transpose(order))
    return [items]


@composite("SequenceMap", Trait.CONTROL)
def sequence_map(build: GraphBuilder, *inputs: Value, body: Any) -> list[Value]:
    def loop_body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, *collected = parameters
        items = [inner.op("SequenceAt", x, iteration) if x.boxed else x for x in inputs]
        pairs = zip(collected, body(inner, items), strict=True)
        return [inner.op("SequenceInsert", *pair) for pair in pairs]

    empty = build.op("UntypedSequenceEmpty")
    return counted_loop(
        build, build.op("SequenceLength", inputs[0]), [empty] * body.result_count, loop_body
    )


@operator(
    "UntypedSequenceEmpty",
    lambda _: SequenceOf(UnknownType(), is_empty=True),
    Trait.BOXES | Trait.INTERNAL,
)
def _untyped_sequence_empty() -> list[Any]:
    """Return an empty sequence whose item type, unlike SequenceEmpty's, is still unknown."""
    return [[]]


def _optional_type(_: InferenceContext, x: Value | None = None, *, type: Boxed | None) -> Type:
    if x is None and type is None:
        raise ModelError("it needs an input or a type")
    return OptionalOf(to_partial(x.type if x else type or UnknownType()))


@operator("Optional", _optional_type, Trait.BOXES)
def optional(x: Any = None, *, type: Boxed | None = None) -> list[Any]:
    return [x]


@operator("OptionalHasElement", lambda *_: TensorType(BOOL, ()), Trait.BOXES)
def optional_has_element(x: Any = None) -> bool:
    return x is not None


@expansion("OptionalHasElement")
def _fold_has_element(build: GraphBuilder, x: Value | None = None) -> Value | None:
    return None if x and isinstance(x.boxed, OptionalOf) else build.constant(x is not None)


@operator("OptionalGetElement", lambda _, x: x.boxed.content, Trait.BOXES)
def optional_get_element(x: Any) -> list[Any]:
    if x is None:
        raise ExecutionError("the optional is empty")
    return [x]


@expansion("OptionalGetElement")
def _fold_get_element(_: GraphBuilder, x: Value) -> Value | None:
    return None if isinstance(x.boxed, OptionalOf) else x
