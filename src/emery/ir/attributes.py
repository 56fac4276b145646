"""Check a node's attributes against the annotations in its operator's signature."""

import operator
from collections.abc import Sequence
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args

import numpy as np

from emery.base.errors import ModelError


def convert_attribute(name: str, value: Any, annotation: Any) -> Any:
    """Convert an attribute to its annotated type, with tuples for sequences, or raise."""
    try:
        return _convert(value, annotation)
    except TypeError:
        expected = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        expected = expected.removeprefix("collections.abc.")
        raise ModelError(f"the attribute {name!r} must be {expected}, not {value!r:.80}") from None


def takes_dtype(annotation: Any) -> bool:
    """Whether an attribute with this annotation holds a dtype."""
    return annotation is np.dtype or np.dtype in get_args(annotation)


@cache
def _item_type(annotation: Any) -> Any:
    """The `T` of `T | None` or `Sequence[T]`."""
    (item_type,) = set(get_args(annotation)) - {NoneType}
    return item_type


def _convert(value: Any, annotation: Any) -> Any:
    if type(value) is annotation:
        return value
    if isinstance(annotation, UnionType):
        return None if value is None else _convert(value, _item_type(annotation))
    if getattr(annotation, "__origin__", None) is Sequence:
        item_type = _item_type(annotation)
        if isinstance(value, str):
            raise TypeError
        return tuple(
            item if type(item) is item_type else _convert(item, item_type) for item in value
        )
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
