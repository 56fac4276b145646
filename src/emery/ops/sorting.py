"""Operators that sort: TopK and Unique."""

import numpy as np
from numpy import ndarray

from emery.base import tuning
from emery.base.dtypes import FLOATS, I64, NUMBERS, PRIMITIVE, STRINGS
from emery.base.errors import ExecutionError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops.checks import common_dtype, known_size, resolve_axis, shape_with_size
from emery.ops.registry import operator
from emery.ops.special import widen_half


def _sort_keys(x: ndarray) -> ndarray:
    """Integers in the order of the elements. All NaNs are equal, and greater than infinity."""
    if x.dtype.hasobject:
        return np.unique(x, return_inverse=True)[1].reshape(x.shape)
    if x.dtype not in FLOATS:
        return x
    x = widen_half(x)
    magnitudes = np.abs(x).view(f"i{x.itemsize}")
    signed = np.where(x < 0, -magnitudes, magnitudes)
    return np.where(np.isnan(x), np.iinfo(magnitudes.dtype).max, signed)


def _top_k_types(context: InferenceContext, x: Value, k: Value, *, axis: int, **_: int) -> list:
    axis = resolve_axis(axis, x.rank)
    (count,) = context.fill_unknown([known_size(context, k)])
    context.require_at_least(count, 0, "k and the minimum allowed")
    context.require_at_least(x.shape[axis], count, f"the size of axis {axis} and k")
    shape = shape_with_size(x, axis, count)
    return [TensorType(common_dtype([x], NUMBERS), shape), TensorType(I64, shape)]


@operator("TopK", _top_k_types)
def top_k(
    x: ndarray, k: ndarray, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[ndarray]:
    """Select the top k. Ties go to the lower index, and NaN counts as the largest value."""
    keys, count = np.moveaxis(_sort_keys(x), axis, -1), k.item()
    if not 0 <= count <= keys.shape[-1]:
        raise ExecutionError(f"k is {count}, but the axis has {keys.shape[-1]} elements")
    # Inverting the bits reverses the order, without the overflow of negation.
    best = np.moveaxis(_smallest_indices(~keys if largest else keys, count), -1, axis)
    return [np.take_along_axis(x, best, axis), best]


def _smallest_indices(keys: ndarray, count: int) -> ndarray:
    """Return the indices of the `count` smallest keys along the last axis, in stable order."""
    if not 0 < count < keys.shape[-1] * tuning.MAX_TOP_K_PARTITION_FRACTION:
        return np.argsort(keys, stable=True)[..., :count]
    last = np.partition(keys, count - 1)[..., count - 1 : count]
    below, ties = keys < last, keys == last
    wanted_ties = count - below.sum(-1, keepdims=True)
    chosen = np.nonzero(below | (ties & (ties.cumsum(-1) <= wanted_ties)))[-1]
    chosen = chosen.reshape(*keys.shape[:-1], count)
    order = np.argsort(np.take_along_axis(keys, chosen, -1), stable=True)
    return np.take_along_axis(chosen, order, -1)


def _unique_types(context: InferenceContext, x: Value, *, axis: int | None, sorted: int) -> list:
    dtype = common_dtype([x], PRIMITIVE | STRINGS)
    unique_shape = context.data_dependent_shape(1)
    axis = None if axis is None else resolve_axis(axis, x.rank)
    shape = unique_shape if axis is None else shape_with_size(x, axis, *unique_shape)
    inverse_shape = (x.size if axis is None else x.shape[axis],)
    return [
        TensorType(dtype, shape),
        *(TensorType(I64, s) for s in (unique_shape, inverse_shape, unique_shape)),
    ]


@operator("Unique", _unique_types)
def unique(x: ndarray, *, axis: int | None = None, sorted: int = 1) -> list[ndarray]:
    _, first, inverse, counts = np.unique(
        _sort_keys(x), return_index=True, return_inverse=True, return_counts=True, axis=axis
    )
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [np.take(x, first, axis), first, inverse.ravel(), counts]
