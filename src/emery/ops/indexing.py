"""Operators that pick elements by index, or find indices."""

import numpy as np
from numpy import ndarray

from emery.base.dtypes import I64
from emery.base.errors import ExecutionError, ModelError, UnsupportedOperatorError
from emery.ir.graph import TensorType, Value
from emery.ir.requirements import Constraints
from emery.ops.checks import INDEX_DTYPES, check_rank, common_dtype, resolve_axis
from emery.ops.table import moves_sizes, operator


def _checked(indices: ndarray, size: int) -> ndarray:
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise ExecutionError(f"index {indices[outside].flat[0]} is outside an axis of size {size}")
    return indices


def _gather_type(_: Constraints, x: Value, indices: Value, *, axis: int) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    axis = resolve_axis(axis, x.rank)
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Gather", _gather_type, propagate=moves_sizes("Gather"))
def gather(x: ndarray, indices: ndarray, *, axis: int = 0) -> ndarray:
    # Indexing, unlike np.take, does not first copy a table that is unaligned in its file.
    return x[(slice(None),) * (axis % x.ndim) + (_checked(indices, x.shape[axis]),)]


def _gather_elements_type(
    constraints: Constraints, x: Value, indices: Value, *, axis: int
) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, x.rank, x.rank)
    for other in set(range(x.rank)) - {resolve_axis(axis, x.rank)}:
        what = f"the sizes of the data and of the indices on axis {other}"
        constraints.at_least(x.shape[other], indices.shape[other], what)
    return TensorType(x.dtype, indices.shape)


@operator("GatherElements", _gather_elements_type)
def gather_elements(x: ndarray, indices: ndarray, *, axis: int = 0) -> ndarray:
    index: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = _checked(indices, x.shape[axis])
    return x[tuple(index)]


def _gather_nd_type(
    constraints: Constraints, x: Value, indices: Value, *, batch_dims: int
) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, batch_dims + 1)
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise UnsupportedOperatorError(f"its rank depends on the last size of {indices.name!r}")
    if batch_dims < 0 or not 1 <= depth <= x.rank - batch_dims:
        raise ModelError(f"{depth} indices after {batch_dims} batch axes do not fit {x!r}")
    for axis in range(batch_dims):
        constraints.equal(x.shape[axis], indices.shape[axis], f"the batch sizes on axis {axis}")
    return TensorType(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


@operator("GatherND", _gather_nd_type)
def gather_nd(x: ndarray, indices: ndarray, *, batch_dims: int = 0) -> ndarray:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = np.moveaxis(indices, -1, 0)
    sizes = x.shape[batch_dims:]
    return x[(*batch, *map(_checked, columns, sizes))]


@operator("NonZero", lambda constraints, x: TensorType(I64, (x.rank, *constraints.unknown(1))))
def nonzero(x: ndarray) -> ndarray:
    return np.argwhere(x).T
