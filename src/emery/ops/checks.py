"""Checks that many shape rules share. The builder adds the node's name to their errors."""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from emery.base.dim import shape_text
from emery.base.dtypes import Dtypes, short_name
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
    UnsupportedOperatorError,
)
from emery.ir.graph import Value

INDEX_DTYPES = Dtypes("i32", "i64")


def common_dtype(values: Iterable[Value | None], allowed: Dtypes) -> np.dtype:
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


def vector_length(value: Value) -> int:
    """The length of a vector that decides a result's rank."""
    common_dtype([value], INDEX_DTYPES)
    check_rank(value, 0, 1)
    length = value.size
    if not isinstance(length, int):
        raise UnsupportedOperatorError(f"its rank depends on the length of {value.name!r}")
    return length


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
