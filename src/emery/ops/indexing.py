"""Operators that gather elements by index, or find indices."""

import numpy as np
from numpy import ndarray

from emery.base.dtypes import BOOLEANS, I64
from emery.base.errors import ExecutionError, ModelError
from emery.base.types import PartialTensorType, TensorType, Type
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import (
    INDEX_DTYPES,
    check_rank,
    check_shape,
    common_dtype,
    resolve_axis,
    shape_with_size,
)
from emery.ops.registry import operator, propagate_by_evaluation


def check_indices(indices: ndarray, size: int) -> ndarray:
    """Check that indices, which may be negative, are within an axis of `size`, and return them."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise ExecutionError(f"index {indices[outside].flat[0]} is outside an axis of size {size}")
    return indices


def _gather_type(_: InferenceContext, x: Value, indices: Value, *, axis: int) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    axis = resolve_axis(axis, x.rank)
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Gather", _gather_type, propagate=propagate_by_evaluation("Gather"), cost=costs.free)
def gather(x: ndarray, indices: ndarray, *, axis: int = 0) -> ndarray:
    # Indexing, unlike np.take, does not first copy a table that is unaligned in its file.
    return x[(slice(None),) * (axis % x.ndim) + (check_indices(indices, x.shape[axis]),)]


def gather_elements_type(
    context: InferenceContext, x: Value, indices: Value, *, axis: int
) -> TensorType:
    """The shape rule of GatherElements, which ScatterElements also uses."""
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, x.rank, x.rank)
    for other in set(range(x.rank)) - {resolve_axis(axis, x.rank)}:
        what = f"the sizes of the data and of the indices on axis {other}"
        context.require_at_least(x.shape[other], indices.shape[other], what)
    return TensorType(x.dtype, indices.shape)


@operator("GatherElements", gather_elements_type)
def gather_elements(x: ndarray, indices: ndarray, *, axis: int = 0) -> ndarray:
    index: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = check_indices(indices, x.shape[axis])
    return x[tuple(index)]


def _gather_nd_type(
    context: InferenceContext, x: Value, indices: Value, *, batch_dims: int
) -> Type:
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, batch_dims + 1)
    tuple_length = indices.shape[-1]
    if not isinstance(tuple_length, int):
        return PartialTensorType(x.dtype)
    if batch_dims < 0 or not 1 <= tuple_length <= x.rank - batch_dims:
        raise ModelError(f"{tuple_length} indices after {batch_dims} batch axes do not fit {x!r}")
    for axis in range(batch_dims):
        context.require_equal(x.shape[axis], indices.shape[axis], f"the batch sizes on axis {axis}")
    return TensorType(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + tuple_length :]))


@operator("GatherND", _gather_nd_type)
def gather_nd(x: ndarray, indices: ndarray, *, batch_dims: int = 0) -> ndarray:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = np.moveaxis(indices, -1, 0)
    sizes = x.shape[batch_dims:]
    return x[(*batch, *map(check_indices, columns, sizes))]


@operator(
    "NonZero",
    lambda context, x: TensorType(I64, (x.rank, *context.data_dependent_shape(1))),
)
def nonzero(x: ndarray) -> ndarray:
    return np.array(x.nonzero()) if x.ndim else np.argwhere(x).T


def _compress_type(
    context: InferenceContext, x: Value, condition: Value, *, axis: int | None
) -> TensorType:
    common_dtype([condition], BOOLEANS)
    check_rank(condition, 1, 1)
    selected = context.data_dependent_shape(1)
    return TensorType(
        x.dtype,
        selected if axis is None else shape_with_size(x, resolve_axis(axis, x.rank), *selected),
    )


@operator("Compress", _compress_type)
def compress(x: ndarray, condition: ndarray, *, axis: int | None = None) -> ndarray:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


def _reverse_type(
    context: InferenceContext, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Type:
    check_rank(x, 2)
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("batch_axis and time_axis must be the first two axes")
    common_dtype([lengths], INDEX_DTYPES)
    check_shape(context, lengths, x.shape[batch_axis])
    return x.type


@operator("ReverseSequence", _reverse_type)
def reverse_sequence(
    x: ndarray, sequence_lens: ndarray, *, batch_axis: int = 1, time_axis: int = 0
) -> ndarray:
    rows, lengths = x.swapaxes(0, batch_axis), sequence_lens[:, None]
    if ((lengths < 0) | (lengths > rows.shape[1])).any():
        raise ExecutionError(f"a sequence's length is outside 0 to {rows.shape[1]}")
    batch, time = np.arange(len(rows))[:, None], np.arange(rows.shape[1])
    return rows[batch, np.where(time < lengths, lengths - 1 - time, time)].swapaxes(0, batch_axis)
