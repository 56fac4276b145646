"""Lookups in a vocabulary, which the encoders and TfIdfVectorizer are decomposed into."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim, tuning
from emery.base.dtypes import I64, OBJECT
from emery.base.errors import ExecutionError, error_context
from emery.base.strings import are_all_str
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.registry import operator
from emery.ops.text import as_texts

NAN_KEY = "NaN"  # It stands for NaN among numbers, since NaN equals no key of a dict.
MISSING = -1
_DEFAULTS = itertools.repeat(MISSING)

# (table, start, step, vocabulary, label) looks up `tables[table].flat[start::step]`. With a label,
# which names a node for the error message, every string must be found.
Column = tuple[int, int, int, dict[Any, int], str]


def vocabulary_of(keys: Iterable[Hashable]) -> dict[Any, int]:
    """Map keys to their indices. A repeated key has its last index."""
    return {key if key == key else NAN_KEY: index for index, key in enumerate(keys)}


def _find(keys: list[Any], vocabulary: dict, must_find: bool) -> Sequence[int]:
    """Return the index of each key, with any bytes decoded first."""
    indices: Sequence[int]
    if len(keys) > max(len(vocabulary), 1):
        # An itemgetter is twice as fast as `map`, but has no default. The copy collects the misses.
        table = defaultdict(_DEFAULTS.__next__, vocabulary)
        indices = itemgetter(*keys)(table)
        missing = list(itertools.islice(table, len(vocabulary), None))
    else:
        indices = list(map(vocabulary.get, keys, _DEFAULTS))
        missing = list(itertools.filterfalse(vocabulary.__contains__, keys))
    kinds = () if are_all_str(missing) else set(map(type, missing))
    if any(issubclass(kind, bytes) for kind in kinds):
        return _find(as_texts(np.array(keys, OBJECT)), vocabulary, must_find)
    if missing and must_find:
        raise ExecutionError(f"{missing[0]!r} is not one of its categories")
    return indices


def _as_array(indices: Sequence[int]) -> ndarray:
    if len(indices) < tuning.MIN_PACKED_INDICES:
        return np.array(indices, I64)
    return np.frombuffer(bytearray(struct.Struct(f"{len(indices)}q").pack(*indices)), I64)


@operator("Lookup", lambda _, x, **__: TensorType(I64, x.shape), Trait.INTERNAL)
def lookup(x: ndarray, *, vocabulary: dict, must_find: int = 0) -> ndarray:
    """Map each element to its vocabulary index. A missing one is -1, or an error if `must_find`."""
    keys = x if x.dtype.hasobject else np.where(x == x, x.astype(OBJECT), NAN_KEY)
    indices = _find(keys.ravel().tolist(), vocabulary, bool(must_find))
    return _as_array(indices).reshape(x.shape)


def _columns_type(_: InferenceContext, *tables: Value, columns: list[Column]) -> TensorType:
    count = dim.total(tables[table].size // step for table, _, step, *_ in columns)
    return TensorType(I64, (count,))


@operator("LookupColumns", _columns_type, Trait.INTERNAL | Trait.NO_ARITHMETIC | Trait.FRESH)
def _lookup_columns(*tables: ndarray, columns: list) -> ndarray:
    """Look up each `Column` of strings in its own vocabulary, and concatenate the indices."""
    found: list[int] = []
    for table, start, step, vocabulary, label in columns:
        strings = tables[table]
        if strings.size == step:  # One row.
            index = vocabulary.get(key := strings.item(start), MISSING)
            if index != MISSING or (type(key) is str and not label):
                found.append(index)
                continue
        with error_context(label or "a column", ExecutionError):
            found += _find(strings.ravel()[start::step].tolist(), vocabulary, bool(label))
    return _as_array(found)


def _taken_type(_: InferenceContext, table: Value, indices: Value) -> TensorType:
    return TensorType(table.dtype, indices.shape)


@operator("TakeStrings", _taken_type, Trait.INTERNAL | Trait.NO_ARITHMETIC | Trait.FRESH)
def _take_strings(table: ndarray, indices: ndarray) -> ndarray:
    """Gather from a vector of strings, by indices that need no check."""
    return table.take(indices)
