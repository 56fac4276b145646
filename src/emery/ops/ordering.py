"""Operators that sort."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import FLOATS, I64, NUMBERS, PRIMITIVE, STRINGS
from emery.base.errors import ExecutionError
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops.checks import common_dtype, known_size, resolve_axis, with_size
from emery.ops.registry import operator
from emery.ops.special import widened

# Below this share of a row, it pays to find the k best before sorting them.
_SELECTED_SHARE = 0.25


def _top_k_types(context: InferenceContext, x: Value, k: Value, *, axis: int, **_: int) -> list:
    axis, (count,) = (
        resolve_axis(axis, x.rank),
        context.fill_unknown([known_size(context, k)]),
    )
    context.require_at_least(x.shape[axis], count, f"the size of axis {axis} and k")
    shape = with_size(x, axis, count)
    return [TensorType(common_dtype([x], NUMBERS), shape), TensorType(I64, shape)]


@operator("TopK", _top_k_types)
def top_k(
    x: ndarray, k: ndarray, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[ndarray]:
    """Of equal elements the first wins. NaN counts as the largest."""
    rows, count = np.moveaxis(widened(x), axis, -1), k.item()
    if not 0 <= count <= rows.shape[-1]:
        raise ExecutionError(f"k is {count}, but the axis has {rows.shape[-1]} elements")
    keys = rows
    if rows.dtype in FLOATS:
        keys = np.where(np.isnan(rows), np.inf, rows) * (-1 if largest else 1)
    elif largest:
        keys = ~rows
    best = np.moveaxis(_least(keys, count), -1, axis)
    return [np.take_along_axis(x, best, axis), best]


def _least(keys: ndarray, count: int) -> ndarray:
    if not 0 < count < keys.shape[-1] * _SELECTED_SHARE:
        return np.argsort(keys, stable=True)[..., :count]
    last = np.partition(keys, count - 1)[..., count - 1 : count]
    below, ties = keys < last, keys == last
    wanted_ties = count - below.sum(-1, keepdims=True)
    chosen = np.nonzero(below | (ties & (ties.cumsum(-1) <= wanted_ties)))[-1]
    chosen = chosen.reshape(*keys.shape[:-1], count)
    order = np.argsort(np.take_along_axis(keys, chosen, -1), stable=True)
    return np.take_along_axis(chosen, order, -1)


def _unique_types(context: InferenceContext, x: Value, *, axis: int | None, sorted: int) -> list:
    dtype, counted = common_dtype([x], PRIMITIVE | STRINGS), context.data_dependent_shape(1)
    axis = None if axis is None else resolve_axis(axis, x.rank)
    shape = counted if axis is None else with_size(x, axis, *counted)
    each = (x.size if axis is None else x.shape[axis],)
    return [TensorType(dtype, shape), *(TensorType(I64, s) for s in (counted, each, counted))]


@operator("Unique", _unique_types)
def unique(x: ndarray, *, axis: int | None = None, sorted: int = 1) -> list[ndarray]:
    keys: Any = widened(x)
    if x.dtype.hasobject:
        keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [np.take(x, first, axis), first, inverse.ravel(), counts]
