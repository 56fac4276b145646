"""Scatter operators, which write updates into a copy of a tensor."""

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, FLOATS, I64, NUMBERS, OBJECT, PRIMITIVE, SUPPORTED
from emery.base.errors import ExecutionError, ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import (
    INDEX_DTYPES,
    check_choice,
    check_rank,
    check_shape,
    common_dtype,
    resolve_axis,
    shape_with_size,
)
from emery.ops.indexing import check_indices, gather, gather_elements_type
from emery.ops.registry import expansion, operator

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter_type(x: Value, updates: Value, reduction: str) -> TensorType:
    check_choice("reduction", reduction, ("none", "mean", *_REDUCTIONS))
    allowed = {"none": SUPPORTED, "mean": NUMBERS}.get(reduction, PRIMITIVE)
    return TensorType(common_dtype([x, updates], allowed), x.shape)


def _scatter(x: ndarray, index: tuple[ndarray, ...], updates: ndarray, reduction: str) -> ndarray:
    """Return a copy of `x` with `updates` applied at `index`, combined by `reduction`."""
    if reduction == "mean":
        # Only integers get here. Python's hold sums that would overflow the dtype.
        total = _scatter(x.astype(OBJECT), index, updates.astype(OBJECT), "add")
        count = _scatter(np.ones(x.shape, int), index, np.ones(updates.shape, int), "add")
        return total // count.astype(OBJECT)
    result = x.copy()
    if reduction == "none":
        result[index] = updates
    else:
        _REDUCTIONS[reduction].at(result, index, updates)
    return result


def _scatter_elements_type(
    context: InferenceContext,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int,
    reduction: str,
) -> TensorType:
    check_shape(context, updates, *gather_elements_type(context, x, indices, axis=axis).shape)
    return _scatter_type(x, updates, reduction)


@operator("ScatterElements", _scatter_elements_type)
def scatter_elements(
    x: ndarray, indices: ndarray, updates: ndarray, *, axis: int = 0, reduction: str = "none"
) -> ndarray:
    index: list[ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = check_indices(indices, x.shape[axis])
    return _scatter(x, tuple(index), updates, reduction)


# It is never folded, since its updates may be far larger than its inputs.
@operator(
    "ScatterGathered", lambda _, x, *others, **__: x.type, Trait.INTERNAL, cost=costs.unbounded
)
def _scatter_gathered(
    x: ndarray,
    targets: ndarray,
    table: ndarray,
    sources: ndarray,
    factors: ndarray | None = None,
    *,
    axis: int,
    reduction: str,
) -> ndarray:
    """ScatterElements, whose updates are slices of `table` along the same axis, times `factors`."""
    slices = gather(table, sources, axis=axis)
    updates = slices if factors is None else slices * factors
    return scatter_elements(x, targets, updates, axis=axis, reduction=reduction)


def _scatter_nd_type(
    context: InferenceContext, x: Value, indices: Value, updates: Value, *, reduction: str
) -> TensorType:
    common_dtype([indices], INDEX_DTYPES)
    check_rank(indices, 1)
    tuple_length = x.rank + indices.rank - 1 - updates.rank
    if not 0 <= tuple_length <= x.rank:
        raise ModelError(f"the updates {updates!r} do not fit {x!r} and {indices!r}")
    context.require_equal(
        indices.shape[-1], tuple_length, "the length of an index tuple and the one needed"
    )
    check_shape(context, updates, *indices.shape[:-1], *x.shape[tuple_length:])
    return _scatter_type(x, updates, reduction)


@operator("ScatterND", _scatter_nd_type)
def scatter_nd(
    x: ndarray, indices: ndarray, updates: ndarray, *, reduction: str = "none"
) -> ndarray:
    # The extra leading axis makes empty index tuples work: they select the whole tensor.
    columns = map(check_indices, np.moveaxis(indices, -1, 0), x.shape)
    return _scatter(x[None], (np.zeros(indices.shape[:-1], int), *columns), updates, reduction)[0]


def _expand_mean(
    name: str, build: GraphBuilder, x: Value, indices: Value, updates: Value, **attributes: Any
) -> Value | None:
    """Compute a mean of floats as the quotient of two scatters that add."""
    if attributes["reduction"] != "mean" or x.dtype not in FLOATS or updates.dtype != x.dtype:
        return None
    attributes["reduction"] = "add"
    total = build.op(name, build.cast(x, F64), indices, build.cast(updates, F64), **attributes)
    ones, increments = (build.full(1, F64, value.shape) for value in (x, updates))
    count = build.op(name, ones, indices, increments, **attributes)
    return build.cast(build.op("Div", total, count), x.dtype)


for _name in ("ScatterElements", "ScatterND"):
    expansion(_name)(partial(_expand_mean, _name))


def _tensor_scatter_type(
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
        raise ModelError("its axis must not be the batch axis")
    check_shape(context, update, *shape_with_size(cache, axis, update.shape[axis]))
    context.require_at_least(
        cache.shape[axis], update.shape[axis], "the cache's and update's lengths"
    )
    if starts:
        common_dtype([starts], INDEX_DTYPES)
        check_shape(context, starts, cache.shape[0])
    return _scatter_type(cache, update, "none")


@operator("TensorScatter", _tensor_scatter_type)
def tensor_scatter(
    cache: ndarray,
    update: ndarray,
    starts: ndarray | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> ndarray:
    length = cache.shape[axis]
    first: Any = 0 if starts is None else starts[:, None].astype(I64)
    steps = np.arange(update.shape[axis])
    positions = first + steps
    if mode == "circular":
        positions = (first % max(length, 1) + steps) % length  # A huge start must not overflow.
    elif positions.size and not 0 <= positions.min() <= positions.max() < length:
        raise ExecutionError(f"the update does not fit in a cache of length {length}")
    result = cache.copy()
    batch = np.arange(len(cache))[:, None]
    np.moveaxis(result, axis, 1)[batch, positions] = np.moveaxis(update, axis, 1)
    return result
