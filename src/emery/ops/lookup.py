"""Lookups in a vocabulary, which the encoders and TfIdfVectorizer are decomposed into."""

from collections.abc import Hashable, Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dtypes import I64, OBJECT
from emery.base.errors import ExecutionError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.registry import operator
from emery.ops.text import as_texts

NAN_KEY = "NaN"  # It stands for NaN among numbers, since NaN equals no key of a dict.
MISSING = -1
_DEFAULTS = repeat(MISSING)

# (table, start, step, vocabulary, label) looks up `tables[table].flat[start::step]`. With a label,
# which names a node for the error message, every string must be found.
Column = tuple[int, int, int, dict[Any, int], str]


def vocabulary_of(keys: Iterable[Hashable]) -> dict[Any, int]:
    """Map keys to their indices. A repeated key has its last index."""
    return {key if key == key else NAN_KEY: index for index, key in enumerate(keys)}


def _not_a_category(item: Any) -> str:
    return f"{item!r} is not one of its categories"


@operator("Lookup", lambda _, x, **__: TensorType(I64, x.shape), Trait.INTERNAL)
def lookup(x: ndarray, *, vocabulary: dict, must_find: int = 0) -> ndarray:
    """Map each element to its vocabulary index. A missing one is -1, or an error if `must_find`."""
    if x.dtype.hasobject:
        keys = as_texts(x)
    else:
        keys = np.where(x == x, x.astype(OBJECT), NAN_KEY).ravel().tolist()
    found = np.fromiter(map(vocabulary.get, keys, _DEFAULTS), I64, x.size).reshape(x.shape)
    if must_find and (found < 0).any():
        raise ExecutionError(_not_a_category(x[found < 0].tolist()[0]))
    return found


def _columns_type(_: InferenceContext, *tables: Value, columns: list[Column]) -> TensorType:
    return TensorType(
        I64, (dim.total(tables[table].size // step for table, _, step, *_ in columns),)
    )


@operator("LookupColumns", _columns_type, Trait.INTERNAL)
def _lookup_columns(*tables: ndarray, columns: list) -> ndarray:
    """Look up each `Column` of strings in its own vocabulary, and concatenate the indices."""
    found: list[int] = []
    for table, start, step, vocabulary, label in columns:
        strings = tables[table]
        if strings.size == step and (index := vocabulary.get(strings.item(start))) is not None:
            found.append(index)
            continue
        strings = strings.ravel()[start::step]
        indices = list(map(vocabulary.get, strings.tolist(), _DEFAULTS))
        if MISSING in indices:
            indices = _recheck(strings, indices, vocabulary, label)
        found += indices
    return np.fromiter(found, I64, len(found))


def _recheck(strings: ndarray, indices: list[int], vocabulary: dict, label: str) -> list[int]:
    """Deal with strings that were not found, which may be only because they are bytes."""
    if set(map(type, strings.tolist())) != {str}:
        indices = list(map(vocabulary.get, as_texts(strings), _DEFAULTS))
    if label and MISSING in indices:
        raise ExecutionError(f"{label}: {_not_a_category(strings[indices.index(MISSING)])}")
    return indices
