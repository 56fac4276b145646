"""Checks of the names, sizes and dtypes that callers give to the builders."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from emery.base.dtypes import OBJECT, SUPPORTED
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, LimitError, ModelError
from emery.ir.graph import MAX_RANK


def checked_name(name: Any, may_be_empty: bool = False) -> str:
    if not isinstance(name, str) or not (name or may_be_empty):
        raise ModelError(f"a name must be text that is not empty, not {name!r}")
    if "\0" in name:
        raise ModelError(f"the name {name!r} holds a NUL")
    return name


def checked_dims(name: str, dims: Iterable[Any]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, dims))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise DimensionMismatchError(f"the dims of {name!r} must be whole numbers, not {dims!r}")
    if len(sizes) > MAX_RANK:
        raise LimitError(f"{name!r} has {len(sizes)} axes; the limit is {MAX_RANK}")
    return sizes


def checked_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """In this machine's byte order. All of NumPy's string types become objects."""
    try:
        given = np.dtype(dtype)
    except TypeError:
        raise DtypeMismatchError(f"{dtype!r}, given for {name!r}, is not a dtype") from None
    if given.kind in "UST":
        return OBJECT
    if given not in SUPPORTED:
        raise DtypeMismatchError(f"{name!r} is {given}, not one of {', '.join(SUPPORTED.names)}")
    return given if given.isnative else given.newbyteorder("=")


def checked_array(name: str, given: Any) -> np.ndarray:
    """Python's own floats have no width, and become f32."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise DimensionMismatchError(f"{name!r} is not an array: {error}") from None
    dtype = checked_dtype(name, array.dtype)
    if dtype.hasobject:
        return np.asarray(given, dtype)
    is_python_float = dtype.kind == "f" and type(given) in (list, tuple, float)
    return array.astype(np.float32 if is_python_float else dtype, copy=False)
