"""Checks that many shape rules share. The builder adds the node's name to their errors."""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from emery.base.dim import Shape, Size, shape_text
from emery.base.dtypes import DtypeSet, short_name
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    LimitError,
    ModelError,
    UnsupportedOperatorError,
)
from emery.ir.graph import Node, Value
from emery.ir.inference import InferenceContext
from emery.ir.pattern import producer_skipping

INDEX_DTYPES = DtypeSet("i32", "i64")
MAX_LIST_LENGTH = 2**17  # See `check_length`.


def common_dtype(values: Iterable[Value | None], allowed: DtypeSet) -> np.dtype:
    """Check that the values that are present share one of the `allowed` dtypes, and return it."""
    first, *others = filter(None, values)
    if first.dtype not in allowed:
        names = ", ".join(allowed.names)
        raise DtypeMismatchError(
            f"{first.name!r} is {short_name(first.dtype)}, but must be one of {names}"
        )
    for other in others:
        if other.dtype != first.dtype:
            raise DtypeMismatchError(
                f"{first.name!r} is {short_name(first.dtype)} and {other.name!r} is "
                f"{short_name(other.dtype)}, but they must have one dtype"
            )
    return first.dtype


def check_rank(value: Value, min_rank: int, max_rank: int | None = None) -> None:
    """Check that the rank of `value` is from `min_rank` to `max_rank`, inclusive."""
    if value.rank < min_rank or (max_rank is not None and value.rank > max_rank):
        wanted = f"at least {min_rank}" if max_rank is None else f"{min_rank} to {max_rank}"
        raise DimensionMismatchError(
            f"{value.name!r} has shape {shape_text(value.shape)}, "
            f"but must have {min_rank if min_rank == max_rank else wanted} axes"
        )


def resolve_axis(axis: int, rank: int) -> int:
    """Check an axis, which may be negative, and return it as a non-negative index."""
    if not -rank <= operator.index(axis) < rank:
        raise ModelError(f"axis {axis} is outside a tensor of {rank} axes")
    return int(axis) % rank


def resolve_axes(axes: Iterable, rank: int) -> tuple[int, ...]:
    """Apply `resolve_axis` to each axis, and reject duplicates."""
    resolved = tuple(resolve_axis(axis, rank) for axis in axes)
    if len(set(resolved)) != len(resolved):
        raise ModelError(f"the axes {list(resolved)} repeat")
    return resolved


def known_integers(value: Value) -> list[int] | None:
    """Return the elements of an index tensor (axes, steps, counts), or None if not constant."""
    common_dtype([value], INDEX_DTYPES)
    return None if value.array is None else value.array.ravel().tolist()


def vector_length(value: Value) -> int | None:
    """Return the length of a vector of sizes or axes, or None if the length is symbolic."""
    common_dtype([value], INDEX_DTYPES)
    check_rank(value, 0, 1)
    length = value.size
    return check_length(length, repr(value.name)) if isinstance(length, int) else None


def check_length(length: int, what: str) -> int:
    """Limit the length of a list that loading must build, since a file can claim any length."""
    if length > MAX_LIST_LENGTH:
        raise LimitError(f"{what} has {length:,} elements; the limit is {MAX_LIST_LENGTH:,}")
    return length


def partial_sizes(value: Value) -> list[Size | None] | None:
    """Return the elements of a vector of sizes, with None for each that depends on data.

    Return None if the vector's length is symbolic.
    """
    if (length := vector_length(value)) is None:
        return None
    if value.sizes is not None:
        return [*value.sizes]
    node = producer_skipping(value, _is_index_cast)
    if node and node.op.name == "Concat":
        return [size for part in node.operands for size in _known_elements(part)]
    return [None] * length


def _is_index_cast(node: Node) -> bool:
    return node.op.name == "Cast" and node.operands[0].dtype in INDEX_DTYPES


def _known_elements(vector: Value) -> Sequence[Size | None]:
    """Return the elements of a vector of static length, or a None for each if they are unknown."""
    return [None] * require_static(vector.size) if vector.sizes is None else vector.sizes


def known_size(context: InferenceContext, value: Value) -> Size | None:
    """Return the only element of an index tensor, or None if it depends on data."""
    check_scalar(context, value)
    common_dtype([value], INDEX_DTYPES)
    return value.sizes[0] if value.sizes else None


def shape_with_size(value: Value, axis: int, size: Size) -> Shape:
    """Return the shape of `value`, with the size of one axis replaced."""
    return (*value.shape[:axis], size, *value.shape[axis + 1 :])


def check_scalar(context: InferenceContext, value: Value | None) -> None:
    """Require that `value`, if present, has exactly one element, whatever its rank."""
    if value:
        context.require_equal(value.size, 1, f"the element counts of {value.name!r} and a scalar")


def require_static(size: Size, what: str = "a size") -> int:
    """Return `size` as an int, or raise UnsupportedOperatorError if it is symbolic."""
    if not isinstance(size, int):
        raise UnsupportedOperatorError(f"{what} is {size}, but must be known when the model loads")
    return size


def reject_unsupported(**features: object) -> None:
    """Raise UnsupportedOperatorError for the first of these inputs or attributes that is set."""
    for name, given in features.items():
        if given:
            raise UnsupportedOperatorError(f"{name} is not supported")


def check_positive(**attributes: int | None) -> None:
    for name, value in attributes.items():
        if value is not None and value < 1:
            raise ModelError(f"{name} is {value}, but must be positive")


def check_shape(context: InferenceContext, value: Value | None, *shape: Size) -> None:
    """Require that `value`, if present, has the given shape."""
    if value:
        check_rank(value, len(shape), len(shape))
        for axis, (size, wanted) in enumerate(zip(value.shape, shape, strict=True)):
            context.require_equal(
                size, wanted, f"axis {axis} of {value.name!r} and the size it needs"
            )


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
