"""Convolution and pooling. Each has a twin, made by the layout pass, that keeps channels last."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dim import Shape
from emery.base.dtypes import FLOATS, I64, NUMBERS, DtypeSet, lowest
from emery.base.errors import ModelError
from emery.base.window import Window
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Cost, Trait
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_rank, check_shape, common_dtype, partly_known
from emery.ops.indexing import checked_indices
from emery.ops.registry import Function, operator
from emery.ops.special import widened
from emery.ops.windows import Integers, axis_pools, per_axis, sliding_window, tap_views

NHWC_SUFFIX = "NHWC"


def spatial(
    name: str, infer: Callable[..., TensorType], traits: Trait = Trait.NONE, *, cost: Cost
) -> Callable[[Function], Function]:
    def infer_twin(
        context: InferenceContext, x: Value, *rest: Any, **attributes: Any
    ) -> TensorType:
        channels_first = replace(x, shape=(x.shape[0], x.shape[-1], *x.shape[1:-1]))
        dtype, (batch, channels, *places) = infer(context, channels_first, *rest, **attributes)
        return TensorType(dtype, (batch, *places, channels))

    def define(evaluate: Function) -> Function:
        @operator(name + NHWC_SUFFIX, infer_twin, Trait.INTERNAL, cost=cost)
        @functools.wraps(evaluate)
        def evaluate_twin(x: ndarray, *rest: Any, **attributes: Any) -> ndarray:
            return np.moveaxis(evaluate(np.moveaxis(x, -1, 1), *rest, **attributes), 1, -1)

        return operator(name, infer, traits | Trait.SPATIAL, cost=cost)(evaluate)

    return define


def _fitting_window(context: InferenceContext, x: Value, **attributes: Any) -> Window:
    check_rank(x, 3)
    window = sliding_window(x.shape[2:], **attributes)
    for axis, count in enumerate(window.output_shape):
        what = f"the count of windows that fit spatial axis {axis} and the least allowed"
        context.require_at_least(count, 1, what)
    return window


def conv_type(
    context: InferenceContext,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Integers,
    **attributes: Any,
) -> TensorType:
    check_rank(x, 3)
    check_rank(weights, x.rank, x.rank)
    filters, depth, *taps = weights.shape
    if group < 1:
        raise ModelError(f"group is {group}, but must be positive")
    for stated, actual in zip(kernel_shape or taps, taps, strict=True):
        context.require_equal(stated, actual, "kernel_shape and the weights' size")
    context.require_equal(x.shape[1], depth * group, "the channels of the input and of the weights")
    context.require_equal(filters, filters // group * group, "the filters and a multiple of group")
    if bias:
        check_rank(bias, 1, 1)
        context.require_equal(bias.size, filters, "the counts of biases and of filters")
    window = _fitting_window(context, x, kernel_shape=kernel_shape or taps, **attributes)
    dtype = common_dtype([x, weights, bias], FLOATS)
    return TensorType(dtype, (x.shape[0], filters, *window.output_shape))


@spatial("Conv", conv_type, cost=costs.convolution)
def conv(
    x: ndarray,
    weights: ndarray,
    bias: ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    filters, depth, *taps = weights.shape
    window: Any = sliding_window(
        x.shape[2:],
        kernel_shape=taps,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    x, batch, places = widened(x), len(x), int(np.prod(window.output_shape))
    grouped = widened(weights).reshape(group, filters // group, depth, *taps)
    by_tap = np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1))
    sums = np.zeros((batch, group, filters // group, places), x.dtype)
    for tap, view in tap_views(x, window):
        factors = np.ascontiguousarray(by_tap[tap])
        sums += factors @ view.reshape(batch, group, depth, places)
    result = sums.reshape(batch, filters, *window.output_shape)
    return result if bias is None else result + widened(bias).reshape(-1, *[1] * window.rank)


def _pool_type(dtypes: DtypeSet) -> Callable[..., TensorType]:
    def infer(context: InferenceContext, x: Value, **attributes: Any) -> TensorType:
        window = _fitting_window(context, x, **attributes)
        return TensorType(common_dtype([x], dtypes), (*x.shape[:2], *window.output_shape))

    return infer


@spatial("MaxPool", _pool_type(NUMBERS), cost=costs.pooling)
def max_pool(
    x: ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    for pool in axis_pools(sliding_window(x.shape[2:], **locals())):
        x = pool.peaks(x)
    return x


@spatial("AveragePool", _pool_type(FLOATS), cost=costs.pooling)
def average_pool(
    x: ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    pools = axis_pools(sliding_window(x.shape[2:], **locals()))
    sums, counts = x.astype(np.float64), np.ones(())
    for pool in pools:
        sums, counts = pool.sums(sums), counts * pool.counts(bool(count_include_pad))
    return sums / counts


def _unit(peaks: ndarray, p: float) -> ndarray:
    """Powers are taken of shares of the largest magnitude, which cannot overflow."""
    if not p > 0:
        raise ModelError(f"p is {p}, but must be positive")
    return np.where(np.isfinite(peaks) & (peaks > 0), peaks, 1)


@operator("LpPool", _pool_type(FLOATS), cost=costs.pooling)
def lp_pool(
    x: ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    p: float = 2,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    pools = axis_pools(sliding_window(x.shape[2:], **locals()))
    norms = np.abs(x.astype(np.float64))
    for pool in pools:
        units = _unit(pool.peaks(norms), p)
        powers = pool.reduce(np.add, 0, lambda size, unit: (size / unit) ** p, [norms], [units])
        norms = powers ** (1 / p) * units
    return norms


def _peak_places_type(context: InferenceContext, x: Value, **attributes: Any) -> TensorType:
    return TensorType(I64, _pool_type(NUMBERS)(context, x, **attributes).shape)


@operator("MaxPoolIndices", _peak_places_type, Trait.INTERNAL, cost=costs.pooling)
def _max_pool_indices(x: ndarray, *, storage_order: int, **attributes: Any) -> ndarray:
    """Where in the flattened input each window's first maximum lies."""
    window, count = sliding_window(x.shape[2:], **attributes), math.prod(x.shape[2:])

    def where_peak(place: ndarray, value: ndarray, peak: ndarray) -> ndarray:
        return np.where((value == peak) | (value != value), place, count)

    places = np.broadcast_to(np.arange(count).reshape(x.shape[2:]), x.shape)
    numbers = np.arange(count).reshape(x.shape[2:], order="F" if storage_order else "C")
    for pool in axis_pools(window):
        peaks = pool.peaks(x)
        places, x = pool.reduce(np.minimum, count, where_peak, [places, x], [peaks]), peaks
    found = np.append(numbers, -1)[places]
    return found + count * np.arange(math.prod(x.shape[:2])).reshape(
        *x.shape[:2], *[1] * window.rank
    )


def _unpooled_shape(
    shape: Shape, *, kernel_shape: Sequence[int], pads: Integers, strides: Integers
) -> Any:
    rank = len(shape) - 2
    taps = per_axis("kernel_shape", kernel_shape, rank, 1)
    steps = per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    places = (
        (shape[2 + a] - 1) * steps[a] + taps[a] - pads[a] - pads[rank + a] for a in range(rank)
    )
    return (*shape[:2], *places)


def _unpool_type(
    context: InferenceContext,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    **window: Any,
) -> TensorType:
    check_rank(x, 3)
    common_dtype([indices], INDEX_DTYPES)
    check_shape(context, indices, *x.shape)
    check_shape(context, output_shape, x.rank)
    given = output_shape and (partly_known(output_shape) or [None] * x.rank)
    return TensorType(x.dtype, context.fill_unknown(given or _unpooled_shape(x.shape, **window)))


@operator("MaxUnpool", _unpool_type)
def max_unpool(
    x: ndarray,
    indices: ndarray,
    output_shape: ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    usual = _unpooled_shape(x.shape, kernel_shape=kernel_shape, pads=pads, strides=strides)
    result = np.zeros(usual if output_shape is None else output_shape, x.dtype)
    result.reshape(-1)[checked_indices(indices, result.size)] = x
    return result


def _global_type(_: InferenceContext, x: Value, **__: float) -> TensorType:
    check_rank(x, 3)
    return TensorType(common_dtype([x], FLOATS), (*x.shape[:2], *[1] * (x.rank - 2)))


@operator("GlobalAveragePool", _global_type)
def global_average_pool(x: ndarray) -> ndarray:
    sums = x.astype(np.float64).sum(tuple(range(2, x.ndim)), keepdims=True)
    return sums / np.prod(x.shape[2:])


@operator("GlobalMaxPool", _global_type)
def global_max_pool(x: ndarray) -> ndarray:
    return x.max(tuple(range(2, x.ndim)), keepdims=True, initial=lowest(x.dtype))


@operator("GlobalLpPool", _global_type)
def global_lp_pool(x: ndarray, *, p: float = 2) -> ndarray:
    magnitudes, axes = np.abs(x.astype(np.float64)), tuple(range(2, x.ndim))
    units = _unit(magnitudes.max(axes, keepdims=True, initial=0), p)
    return ((magnitudes / units) ** p).sum(axes, keepdims=True) ** (1 / p) * units
