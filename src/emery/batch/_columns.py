"""Assemble the rows' results into columns. The result of a failed row is None."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from emery.base.dtypes import F32, HALF_FLOATS, I8, MINIFLOATS, SUB_BYTE_INTEGERS
from emery.base.types import MapOf, TensorType


def _column_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a column, widening the low-precision types that columns cannot hold."""
    return F32 if dtype in HALF_FLOATS | MINIFLOATS else I8 if dtype in SUB_BYTE_INTEGERS else dtype


def _arrow_type(dtype: np.dtype) -> pa.DataType:
    return pa.string() if dtype.hasobject else pa.from_numpy_dtype(_column_dtype(dtype))


def arrow_column(results: Sequence[Any], type_: TensorType | MapOf) -> pa.Array:
    """Build an Arrow column, in which tensors are nested lists and a failed row is null."""
    if isinstance(type_, MapOf):
        return pa.array(results, pa.map_(_arrow_type(type_.key), _arrow_type(type_.value)))
    dtype = _column_dtype(type_.dtype)
    arrays = [np.asarray(result, dtype) for result in results if result is not None]
    column = pa.array(np.concatenate([np.empty(0, dtype), *arrays], None), _arrow_type(dtype))
    for axis in reversed(range(len(type_.shape))):
        lengths = np.array([array.shape[axis] for array in arrays], int)
        counts = np.array([math.prod(array.shape[:axis]) for array in arrays], int)
        offsets = pa.array(np.append(0, lengths.repeat(counts).cumsum()), pa.int32())
        column = pa.ListArray.from_arrays(offsets, column)
    numbers = itertools.count()
    indices = [None if result is None else next(numbers) for result in results]
    return column.take(pa.array(indices, pa.int64()))


def numpy_column(results: Sequence[Any], type_: TensorType | MapOf) -> np.ndarray:
    """Build a NumPy column: one stacked array if the shape is static, or else an object array.

    A failed row is NaN, zeros or empty.
    """
    column = np.empty(len(results), object)
    if isinstance(type_, MapOf):
        column[:] = [result or {} for result in results]
        return column
    dtype = _column_dtype(type_.dtype)
    shape = tuple(size if isinstance(size, int) else 0 for size in type_.shape)
    blank = np.full(shape, {"f": np.nan, "O": ""}.get(dtype.kind, 0), dtype)
    if shape == type_.shape:
        column = np.empty((len(results), *shape), dtype)
    for row, result in enumerate(results):
        column[row] = np.asarray(blank if result is None else result, dtype)[()]
    return column
