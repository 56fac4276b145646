"""Check an attribute against the annotation that its operator gives it."""

import operator
from collections.abc import Sequence
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np

from emery.base.errors import ModelError


def checked_attribute(name: str, value: Any, annotation: Any) -> Any:
    """`value` in plain, hashable Python types."""
    try:
        return _converted(value, annotation)
    except TypeError:
        wanted = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        wanted = wanted.removeprefix("collections.abc.")
        raise ModelError(f"the attribute {name!r} must be {wanted}, not {value!r:.80}") from None


def takes_dtype(annotation: Any) -> bool:
    return annotation is np.dtype or np.dtype in get_args(annotation)


@cache
def _inner(annotation: Any) -> Any:
    """What an optional or a sequence holds."""
    (kind,) = set(get_args(annotation)) - {NoneType}
    return kind


def _converted(value: Any, annotation: Any) -> Any:
    if type(value) is annotation:
        return value
    if isinstance(annotation, UnionType):
        return None if value is None else _converted(value, _inner(annotation))
    if get_origin(annotation) is Sequence:
        kind = _inner(annotation)
        if isinstance(value, str):
            raise TypeError
        return tuple(item if type(item) is kind else _converted(item, kind) for item in value)
    if annotation is np.ndarray and isinstance(value, tuple | list):
        return np.array(value, object if value and isinstance(value[0], str) else None)
    if annotation is int:
        return operator.index(value)
    if annotation is float and isinstance(value, Real):
        return float(value)
    if annotation is np.dtype and value is not None:
        return np.dtype(value)
    if annotation is Any or isinstance(value, annotation):
        return value
    raise TypeError
