"""Assemble the results of calls into columns, in the order of the rows."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from emery.base.dtypes import F32, HALF_FLOATS, I8, MINIFLOATS, SUB_BYTE_INTEGERS
from emery.base.types import MapOf, TensorType
from emery.batch._names import unused_name
from emery.batch._rows import Outcome

RowTypes = Mapping[str, TensorType | MapOf]


def with_results(
    kept: Mapping[str, Any], outcome: Outcome, types: RowTypes, count: int, is_arrow: bool
) -> dict[str, Any]:
    """Add a column for each output to the columns `kept`, and last one for the errors."""
    columns = dict(kept)
    rows = np.concatenate([np.empty(0, int), *(item.rows for item in outcome.results)])
    build = _arrow_column if is_arrow else _numpy_column
    for name, type_ in types.items():
        blocks = [item.outputs[name] for item in outcome.results]
        columns[unused_name(name, columns)] = build(blocks, rows, count, type_)
    errors = np.full(count, None if is_arrow else "", object)
    errors[list(outcome.failures)] = list(map(str, outcome.failures.values()))
    columns[unused_name("error", columns)] = pa.array(errors, pa.string()) if is_arrow else errors
    return columns


def _column_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a column, widening the low-precision types that columns cannot hold."""
    return F32 if dtype in HALF_FLOATS | MINIFLOATS else I8 if dtype in SUB_BYTE_INTEGERS else dtype


def _arrow_type(dtype: np.dtype) -> pa.DataType:
    return pa.string() if dtype.hasobject else pa.from_numpy_dtype(_column_dtype(dtype))


def _arrow_array(groups: Iterable[Iterable[Any]], dtype: np.dtype) -> pa.Array:
    return pa.array(np.fromiter(itertools.chain.from_iterable(groups), dtype), _arrow_type(dtype))


def _offsets(lengths: Any) -> pa.Array:
    return pa.array(np.append(0, np.cumsum(lengths, dtype=int)), pa.int32())


def _arrow_column(
    blocks: Sequence[Any], rows: np.ndarray, count: int, type_: TensorType | MapOf
) -> pa.Array:
    """Build an Arrow column, in which tensors are nested lists and a failed row is null."""
    if isinstance(type_, MapOf):
        maps = list(itertools.chain(*blocks))
        keys = _arrow_array(maps, type_.key)
        values = _arrow_array(map(dict.values, maps), type_.value)
        column = pa.MapArray.from_arrays(_offsets(list(map(len, maps))), keys, values)
    else:
        dtype = _column_dtype(type_.dtype)
        flat = [np.asarray(block, dtype) for block in (np.empty(0), *blocks)]
        column = pa.array(np.concatenate(flat, None), _arrow_type(dtype))
        for axis in range(len(type_.shape), 0, -1):
            lengths = np.array([block.shape[axis] for block in blocks], int)
            counts = np.array([math.prod(block.shape[:axis]) for block in blocks], int)
            column = pa.ListArray.from_arrays(_offsets(lengths.repeat(counts)), column)
    if np.array_equal(rows, np.arange(count)):
        return column
    positions = np.full(count, -1)
    positions[rows] = np.arange(len(rows))
    return column.take(pa.array(positions, mask=positions < 0))


def _numpy_column(
    blocks: Sequence[Any], rows: np.ndarray, count: int, type_: TensorType | MapOf
) -> np.ndarray:
    """Build a NumPy column: one stacked array if the shape is static, or else an object array.

    A failed row is NaN, zeros or empty.
    """
    if isinstance(type_, MapOf):
        cells: list[Any] = [{} for _ in range(count)]
    else:
        dtype = _column_dtype(type_.dtype)
        shape = tuple(size if isinstance(size, int) else 0 for size in type_.shape)
        blank: Any = {"f": np.nan, "O": ""}.get(dtype.kind, 0)
        blocks = [np.asarray(block, dtype) for block in blocks]
        if shape == type_.shape:
            column = np.full((count, *shape), blank, dtype)
            column[rows] = np.concatenate([column[:0], *blocks])
            return column
        cells = [np.full(shape, blank, dtype)] * count
    for row, cell in zip(rows, itertools.chain(*blocks), strict=True):
        cells[row] = cell
    return np.fromiter(cells, object, count)
