"""Operators that write updates into a copy of a tensor."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import FLOATS, NUMBERS, PRIMITIVE, SUPPORTED
from emery.base.errors import ExecutionError, ModelError
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops.checks import (
    INDEX_DTYPES,
    check_choice,
    check_rank,
    check_shape,
    common_dtype,
    resolve_axis,
    with_size,
)
from emery.ops.indexing import checked_indices, elements_type
from emery.ops.registry import operator

_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _updated_type(x: Value, updates: Value, reduction: str) -> TensorType:
    check_choice("reduction", reduction, ("none", "mean", *_COMBINATIONS))
    allowed = {"none": SUPPORTED, "mean": NUMBERS}.get(reduction, PRIMITIVE)
    return TensorType(common_dtype([x, updates], allowed), x.shape)


def _scattered(x: ndarray, index: tuple[ndarray, ...], updates: ndarray, reduction: str) -> ndarray:
    if reduction == "mean":
        # Python's integers hold a sum that the dtype would not.
        wide = np.float64 if x.dtype in FLOATS else object
        total = _scattered(x.astype(wide), index, updates.astype(wide), "add")
        count = _scattered(np.ones(x.shape, int), index, np.ones(updates.shape, int), "add")
        return total / count if x.dtype in FLOATS else total // count.astype(object)
    result = x.copy()
    if reduction == "none":
        result[index] = updates
    else:
        _COMBINATIONS[reduction].at(result, index, updates)
    return result


def _elements_type(
    context: InferenceContext,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int,
    reduction: str,
) -> TensorType:
    check_shape(context, updates, *elements_type(context, x, indices, axis=axis).shape)
    return _updated_type(x, updates, reduction)


@operator("ScatterElements", _elements_type)
def scatter_elements(
    x: ndarray, indices: ndarray, updates: ndarray, *, axis: int = 0, reduction: str = "none"
) -> ndarray:
    index: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = checked_indices(indices, x.shape[axis])
    return _scattered(x, tuple(index), updates, reduction)


def _nd_type(
    context: InferenceContext, x: Value, indices: Value, updates: Value, *, reduction: str
) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, 1)
    depth = x.rank + indices.rank - 1 - updates.rank
    if not 0 <= depth <= x.rank:
        raise ModelError(f"the updates {updates!r} do not fit {x!r} and {indices!r}")
    context.require_equal(indices.shape[-1], depth, "the count of indices and that which fits")
    check_shape(context, updates, *indices.shape[:-1], *x.shape[depth:])
    return _updated_type(x, updates, reduction)


@operator("ScatterND", _nd_type)
def scatter_nd(
    x: ndarray, indices: ndarray, updates: ndarray, *, reduction: str = "none"
) -> ndarray:
    # With an axis in front, an index of no numbers still has one place to point to.
    columns = map(checked_indices, np.moveaxis(indices, -1, 0), x.shape)
    return _scattered(x[None], (np.zeros(indices.shape[:-1], int), *columns), updates, reduction)[0]


def _cache_type(
    context: InferenceContext,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int,
    mode: str,
) -> TensorType:
    check_choice("mode", mode, ("linear", "circular"))
    check_rank(update, cache.rank, cache.rank)
    if (axis := resolve_axis(axis, cache.rank)) == 0:
        raise ModelError("its axis may not be the batch's")
    check_shape(context, update, *with_size(cache, axis, update.shape[axis]))
    context.require_at_least(
        cache.shape[axis], update.shape[axis], "the cache's and update's lengths"
    )
    if starts:
        common_dtype([starts], INDEX_DTYPES)
        check_shape(context, starts, cache.shape[0])
    return _updated_type(cache, update, "none")


@operator("TensorScatter", _cache_type)
def tensor_scatter(
    cache: ndarray,
    update: ndarray,
    starts: ndarray | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> ndarray:
    length = cache.shape[axis]
    places: Any = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if mode == "circular":
        places = places % length
    elif places.size and not 0 <= places.min() <= places.max() < length:
        raise ExecutionError(f"the update does not lie inside a cache of length {length}")
    result = cache.copy()
    np.moveaxis(result, axis, 1)[np.arange(len(cache))[:, None], places] = np.moveaxis(
        update, axis, 1
    )
    return result
