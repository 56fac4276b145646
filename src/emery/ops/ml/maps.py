"""Operators whose input or output is a map."""

import itertools
from collections import deque
from collections.abc import Sequence
from operator import setitem
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import tuning
from emery.base.dtypes import F32, FLOATS, I64, OBJECT
from emery.base.errors import DtypeMismatchError, ExecutionError
from emery.base.types import MapOf, SequenceOf, TensorType, Type
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.cast import cast
from emery.ops.checks import check_choice, check_rank, common_dtype
from emery.ops.ml.features import one_of_attributes
from emery.ops.registry import operator

_CAST_TARGETS = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": OBJECT}


def _map_type(value: Value) -> MapOf:
    """Return the type of `value`, which must be a map."""
    if not isinstance(value.boxed, MapOf):
        raise DtypeMismatchError(f"{value.name!r} is {value.type}, but must be a map")
    return value.boxed


def _zip_map_type(
    context: InferenceContext, x: Value, *, classlabels_int64s: Any, classlabels_strings: Any
) -> Type:
    labels = one_of_attributes("labels", (classlabels_int64s, I64), (classlabels_strings, OBJECT))
    check_rank(x, 1, 2)
    context.require_equal(x.shape[-1], len(labels), "the counts of columns and of labels")
    return SequenceOf(MapOf(labels.dtype, common_dtype([x], FLOATS)))


@operator("ml:ZipMap", _zip_map_type, Trait.BOXES | Trait.NO_ARITHMETIC | Trait.FRESH)
def zip_map(
    x: ndarray, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[Any]:
    labels = classlabels_int64s or classlabels_strings
    if x.size == len(labels):  # One row. A `strict` zip would take twice as long.
        return [[dict(zip(labels, x.ravel().tolist()))]]  # noqa: B905
    if len(x) < tuning.ZIP_MAP_MIN_ROWS_BY_COLUMN:
        return [list(map(dict, map(zip, itertools.repeat(labels), x.tolist())))]
    maps = list(map(dict.copy, itertools.repeat(dict.fromkeys(labels), len(x))))
    for label, column in zip(labels, x.T, strict=True):
        deque(map(setitem, maps, itertools.repeat(label), column.tolist()), 0)  # It only iterates.
    return [maps]


def _dict_vectorizer_type(
    _: InferenceContext, x: Value, *, int64_vocabulary: Any, string_vocabulary: Any
) -> Type:
    keys = one_of_attributes("vocabulary", (int64_vocabulary, I64), (string_vocabulary, OBJECT))
    return TensorType(_map_type(x).value, (1, len(keys)))


@operator("ml:DictVectorizer", _dict_vectorizer_type, Trait.BOXES)
def dict_vectorizer(
    x: Any, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> ndarray:
    absent = itertools.repeat("" if isinstance(next(iter(x.values()), 0), str) else 0)
    return np.array([list(map(x.get, int64_vocabulary or string_vocabulary, absent))], OBJECT)


def _cast_map_type(
    context: InferenceContext, x: Value, *, cast_to: str, map_form: str, max_map: int
) -> Type:
    check_choice("cast_to", cast_to, list(_CAST_TARGETS))
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    if _map_type(x).key.hasobject:
        raise DtypeMismatchError(f"the keys of {x.name!r} must be integers")
    return TensorType(
        _CAST_TARGETS[cast_to],
        context.fill_unknown([1, max_map if map_form == "SPARSE" else None]),
    )


@operator("ml:CastMap", _cast_map_type, Trait.BOXES)
def cast_map(
    x: Any, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> ndarray:
    keys, to = np.array(sorted(x), I64), _CAST_TARGETS[cast_to]
    items = list(map(x.get, keys.tolist()))
    values = cast(np.array(items, OBJECT if items and isinstance(items[0], str) else F32), to=to)
    if map_form == "DENSE":
        return values[None]
    if (keys < 0).any():
        raise ExecutionError(f"the key {keys[0]} is negative")
    result = cast(np.zeros(max_map, F32), to=to)
    result[keys[keys < max_map]] = values[keys < max_map]
    return result[None]
