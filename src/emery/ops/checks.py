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
MAX_LISTED = 2**17


def common_dtype(values: Iterable[Value | None], allowed: DtypeSet) -> np.dtype:
    first, *others = (value for value in values if value is not None)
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


def check_rank(value: Value, least: int, most: int | None = None) -> None:
    if value.rank < least or (most is not None and value.rank > most):
        wanted = f"at least {least}" if most is None else f"{least} to {most}"
        raise DimensionMismatchError(
            f"{value.name!r} has shape {shape_text(value.shape)}, "
            f"but must have {least if least == most else wanted} axes"
        )


def resolve_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= operator.index(axis) < rank:
        raise ModelError(f"axis {axis} is outside a tensor of {rank} axes")
    return int(axis) % rank


def resolve_axes(axes: Iterable, rank: int) -> tuple[int, ...]:
    resolved = tuple(resolve_axis(axis, rank) for axis in axes)
    if len(set(resolved)) != len(resolved):
        raise ModelError(f"the axes {list(resolved)} repeat")
    return resolved


def known_integers(value: Value) -> list[int] | None:
    """The elements of a tensor of axes, steps or counts, if they are plain numbers."""
    common_dtype([value], INDEX_DTYPES)
    return None if value.array is None else value.array.ravel().tolist()


def vector_length(value: Value) -> int | None:
    """The length of a vector of sizes or axes, unless it is symbolic."""
    common_dtype([value], INDEX_DTYPES)
    check_rank(value, 0, 1)
    length = value.size
    return check_length(length, repr(value.name)) if isinstance(length, int) else None


def check_length(length: int, what: str) -> int:
    """For a list that loading has to spell out, and whose length a file need only state."""
    if length > MAX_LISTED:
        raise LimitError(f"{what} has {length:,} elements; the limit is {MAX_LISTED:,}")
    return length


def partly_known(value: Value) -> list[Size | None] | None:
    """A vector's elements, with None for each that depends on data. None if its length does."""
    if (length := vector_length(value)) is None:
        return None
    if value.sizes is not None:
        return [*value.sizes]
    node = producer_skipping(value, _casts_indices)
    if node and node.op.name == "Concat":
        return [size for part in node.operands for size in _elements(part)]
    return [None] * length


def _casts_indices(node: Node) -> bool:
    return node.op.name == "Cast" and node.operands[0].dtype in INDEX_DTYPES


def _elements(vector: Value) -> Sequence[Size | None]:
    return [None] * static(vector.size) if vector.sizes is None else vector.sizes


def known_size(context: InferenceContext, value: Value) -> Size | None:
    """The one element of an integer tensor, unless it depends on data."""
    check_scalar(context, value)
    common_dtype([value], INDEX_DTYPES)
    return value.sizes[0] if value.sizes else None


def with_size(value: Value, axis: int, size: Size) -> Shape:
    return (*value.shape[:axis], size, *value.shape[axis + 1 :])


def check_scalar(context: InferenceContext, value: Value | None) -> None:
    if value:
        context.require_equal(value.size, 1, f"the element counts of {value.name!r} and a scalar")


def static(size: Size, what: str = "a size") -> int:
    if not isinstance(size, int):
        raise UnsupportedOperatorError(f"{what} is {size}, but must be known when the model loads")
    return size


def check_positive(**attributes: int | None) -> None:
    for name, value in attributes.items():
        if value is not None and value < 1:
            raise ModelError(f"{name} is {value}, but must be positive")


def check_shape(context: InferenceContext, value: Value | None, *shape: Size) -> None:
    if value:
        check_rank(value, len(shape), len(shape))
        for axis, (size, wanted) in enumerate(zip(value.shape, shape, strict=True)):
            context.require_equal(
                size, wanted, f"axis {axis} of {value.name!r} and the size it needs"
            )


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
