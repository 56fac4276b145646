"""Check a node's attributes against the annotations in its operator's signature."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np

from emery.base.errors import ModelError


def convert_attribute(name: str, value: Any, annotation: Any) -> Any:
    """Convert an attribute to its annotated type, with tuples for sequences, or raise."""
    if type(value) is annotation:
        return value
    try:
        return _converter(annotation)(value)
    except TypeError:
        expected = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        expected = expected.removeprefix("collections.abc.")
        raise ModelError(f"the attribute {name!r} must be {expected}, not {value!r:.80}") from None


def takes_dtype(annotation: Any) -> bool:
    """Whether an attribute with this annotation holds a dtype."""
    return annotation is np.dtype or np.dtype in get_args(annotation)


@cache
def _converter(annotation: Any) -> Callable[[Any], Any]:
    """Make the function that converts a value to this type, or raises `TypeError`."""
    is_optional = isinstance(annotation, UnionType)
    if not is_optional and get_origin(annotation) is not Sequence:
        return operator.index if annotation is int else partial(_convert_item, annotation)
    (item_type,) = set(get_args(annotation)) - {NoneType}
    convert = _converter(item_type)
    if is_optional:
        return lambda value: None if value is None else convert(value)

    def convert_sequence(value: Any) -> tuple:
        if isinstance(value, str):
            raise TypeError
        return tuple(map(convert, value))

    return convert_sequence


def _convert_item(annotation: Any, value: Any) -> Any:
    if type(value) is annotation:
        return value
    if annotation is np.ndarray and isinstance(value, tuple | list):
        return np.array(value, object if value and isinstance(value[0], str) else None)
    if annotation is float and isinstance(value, Real):
        return float(value)
    if annotation is np.dtype and value is not None:
        return np.dtype(value)
    if annotation is Any or isinstance(value, annotation):
        return value
    raise TypeError
