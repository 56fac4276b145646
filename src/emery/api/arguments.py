"""Validation of the names, dims, dtypes and arrays that users give to the public classes."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from emery.base.dtypes import F32, OBJECT, SUPPORTED
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, LimitError, ModelError
from emery.base.types import MAX_RANK


def validate_name(name: Any, may_be_empty: bool = False) -> str:
    """Return `name` if it is a string that has no NUL and, unless allowed, is not empty."""
    if not isinstance(name, str) or not (name or may_be_empty):
        raise ModelError(f"a name must be a non-empty string, not {name!r}")
    if "\0" in name:
        raise ModelError(f"the name {name!r} holds a NUL")
    return name


def validate_dims(name: str, dims: Iterable[Any]) -> tuple[int, ...]:
    """Return the dims of the tensor `name` as non-negative ints."""
    try:
        sizes = tuple(map(operator.index, dims))
    except TypeError:
        sizes = (-1,)  # Rejected below, like a negative size.
    if min(sizes, default=0) < 0:
        raise DimensionMismatchError(f"the dims of {name!r} must be whole numbers, not {dims!r}")
    if len(sizes) > MAX_RANK:
        raise LimitError(f"{name!r} has {len(sizes)} axes; the limit is {MAX_RANK}")
    return sizes


def validate_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """Return a supported dtype in native byte order. NumPy's string dtypes become `object`."""
    try:
        given = np.dtype(dtype)
    except TypeError:
        raise DtypeMismatchError(f"{dtype!r}, given for {name!r}, is not a dtype") from None
    if given.kind in "UST":
        return OBJECT
    if given not in SUPPORTED:
        raise DtypeMismatchError(f"{name!r} is {given}, not one of {', '.join(SUPPORTED.names)}")
    return given if given.isnative else given.newbyteorder("=")


def validate_array(name: str, given: Any) -> np.ndarray:
    """Convert to an array of a supported dtype. Python floats have no width, and become f32."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise DimensionMismatchError(f"{name!r} is not an array: {error}") from None
    dtype = validate_dtype(name, array.dtype)
    if dtype.hasobject:
        return np.asarray(given, dtype)
    is_python_float = dtype.kind == "f" and type(given) in (list, tuple, float)
    return array.astype(F32 if is_python_float else dtype, copy=False)
