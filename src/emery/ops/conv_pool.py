"""Convolution and pooling.

The operators registered with `spatial` also have an internal NHWC (channels last) version, which
the layout pass substitutes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F64, FLOATS, I64, NUMBERS, DtypeSet, lowest
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.base.window import Window
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Cost, Trait
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_rank, check_shape, common_dtype, partial_sizes
from emery.ops.indexing import check_indices
from emery.ops.registry import Function, operator
from emery.ops.special import widen_half
from emery.ops.windows import Integers, axis_pools, per_axis_attribute, sliding_window, tap_views

NHWC_SUFFIX = "NHWC"


def spatial(
    name: str, infer: Callable[..., TensorType], traits: Trait = Trait.NONE, *, cost: Cost
) -> Callable[[Function], Function]:
    """Register an NCHW operator, and an internal NHWC version named with `NHWC_SUFFIX`."""

    def infer_nhwc(
        context: InferenceContext, x: Value, *rest: Any, **attributes: Any
    ) -> TensorType:
        nchw = Value(x.name, x.dtype, (x.shape[0], x.shape[-1], *x.shape[1:-1]))
        dtype, (batch, channels, *spatial_shape) = infer(context, nchw, *rest, **attributes)
        return TensorType(dtype, (batch, *spatial_shape, channels))

    def define(evaluate: Function) -> Function:
        @operator(name + NHWC_SUFFIX, infer_nhwc, Trait.INTERNAL, cost=cost)
        @functools.wraps(evaluate)
        def evaluate_nhwc(x: ndarray, *rest: Any, **attributes: Any) -> ndarray:
            return np.moveaxis(evaluate(np.moveaxis(x, -1, 1), *rest, **attributes), 1, -1)

        return operator(name, infer, traits | Trait.SPATIAL, cost=cost)(evaluate)

    return define


def _require_window(context: InferenceContext, x: Value, **attributes: Any) -> Window:
    """Return a node's window, and require that it fits each spatial axis."""
    check_rank(x, 3)
    window = sliding_window(x.shape[2:], **attributes)
    for axis, count in enumerate(window.output_shape):
        what = f"the count of windows that fit spatial axis {axis} and the minimum allowed"
        context.require_at_least(count, 0 if attributes.get("allows_small_input") else 1, what)
    return window


def allow_small_input(
    build: GraphBuilder, name: str, x: Value, attributes: dict[str, Any]
) -> dict[str, Any]:
    """A pooling's attributes, with `allows_small_input` unless its window is known to fit."""
    if x.rank < 3 or "kernel_shape" not in attributes:
        return attributes  # The shape rule reports it.
    window = sliding_window(x.shape[2:], **build.graph.operators[name].bind([x], attributes))
    # A branch gets no shape guard, since it may be there to keep small inputs from the pooling.
    fits = all(
        dim.bounds(count)[0] >= 1 if build.is_branch else build.speculate_at_least(count, 1)
        for count in window.output_shape
    )
    return attributes if fits else attributes | {"allows_small_input": 1}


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
    """The shape rule of Conv, which the other convolutions also use."""
    check_rank(x, 3)
    check_rank(weights, x.rank, x.rank)
    out_channels, group_channels, *kernel = weights.shape
    if group < 1:
        raise ModelError(f"group is {group}, but must be positive")
    for stated, actual in zip(kernel_shape or kernel, kernel, strict=True):
        context.require_equal(stated, actual, "kernel_shape and the weights' size")
    context.require_equal(
        x.shape[1], group_channels * group, "the channels of the input and of the weights"
    )
    context.require_equal(
        out_channels, out_channels // group * group, "the output channels and a multiple of group"
    )
    if bias:
        check_rank(bias, 1, 1)
        context.require_equal(
            bias.size, out_channels, "the counts of biases and of output channels"
        )
    window = _require_window(context, x, kernel_shape=kernel_shape or kernel, **attributes)
    dtype = common_dtype([x, weights, bias], FLOATS)
    return TensorType(dtype, (x.shape[0], out_channels, *window.output_shape))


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
    out_channels, group_channels, *kernel = weights.shape
    window: Any = sliding_window(
        x.shape[2:],
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    x, batch, positions = widen_half(x), len(x), int(np.prod(window.output_shape))
    grouped = widen_half(weights).reshape(group, out_channels // group, group_channels, *kernel)
    by_tap = np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1))
    accumulators = np.zeros((batch, group, out_channels // group, positions), x.dtype)
    for tap, view in tap_views(x, window):
        tap_weights = np.ascontiguousarray(by_tap[tap])
        accumulators += tap_weights @ view.reshape(batch, group, group_channels, positions)
    result = accumulators.reshape(batch, out_channels, *window.output_shape)
    return result if bias is None else result + widen_half(bias).reshape(-1, *[1] * window.rank)


def _pool_type(dtypes: DtypeSet) -> Callable[..., TensorType]:
    def infer(context: InferenceContext, x: Value, **attributes: Any) -> TensorType:
        window = _require_window(context, x, **attributes)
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
    allows_small_input: int = 0,
) -> ndarray:
    for pool in axis_pools(sliding_window(x.shape[2:], **locals())):
        x = pool.max(x)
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
    allows_small_input: int = 0,
) -> ndarray:
    pools = axis_pools(sliding_window(x.shape[2:], **locals()))
    sums, counts = x.astype(F64), np.ones(())
    for pool in pools:
        sums, counts = pool.sum(sums), counts * pool.tap_counts(bool(count_include_pad))
    return sums / counts


def _lp_scales(maxima: ndarray, p: float) -> ndarray:
    """Check `p`, and return the divisors that keep an Lp norm's powers from overflowing.

    They are the absmax values `maxima`, or 1 where those are zero or not finite.
    """
    if not p > 0:
        raise ModelError(f"p is {p}, but must be positive")
    return np.where(np.isfinite(maxima) & (maxima > 0), maxima, 1)


@spatial("LpPool", _pool_type(FLOATS), cost=costs.pooling)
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
    allows_small_input: int = 0,
) -> ndarray:
    pools = axis_pools(sliding_window(x.shape[2:], **locals()))
    norms = np.abs(x.astype(F64))
    for pool in pools:
        scales = _lp_scales(pool.max(norms), p)
        powers = pool.reduce(
            np.add, 0, lambda magnitude, scale: (magnitude / scale) ** p, [norms], [scales]
        )
        norms = powers ** (1 / p) * scales
    return norms


def _max_pool_indices_type(context: InferenceContext, x: Value, **attributes: Any) -> TensorType:
    return TensorType(I64, _pool_type(NUMBERS)(context, x, **attributes).shape)


@spatial("MaxPoolIndices", _max_pool_indices_type, Trait.INTERNAL, cost=costs.pooling)
def _max_pool_indices(x: ndarray, *, storage_order: int, **attributes: Any) -> ndarray:
    """Compute MaxPool's Indices output: the flat input index of each window's first maximum."""
    window, count = sliding_window(x.shape[2:], **attributes), math.prod(x.shape[2:])

    def index_if_max(index: ndarray, value: ndarray, maximum: ndarray) -> ndarray:
        return np.where((value == maximum) | (value != value), index, count)

    indices = np.broadcast_to(np.arange(count).reshape(x.shape[2:]), x.shape)
    ordered_indices = np.arange(count).reshape(x.shape[2:], order="F" if storage_order else "C")
    for pool in axis_pools(window):
        maxima = pool.max(x)
        indices = pool.reduce(np.minimum, count, index_if_max, [indices, x], [maxima])
        x = maxima
    found = np.append(ordered_indices, -1)[indices]  # -1 for a window that holds only padding.
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * window.rank)
    return found + count * planes


def _unpooled_shape(
    shape: Shape, *, kernel_shape: Sequence[int], pads: Integers, strides: Integers
) -> Any:
    """Return MaxUnpool's default output shape."""
    rank = len(shape) - 2
    kernel = per_axis_attribute("kernel_shape", kernel_shape, rank, 1)
    axis_strides = per_axis_attribute("strides", strides, rank, 1)
    pads = per_axis_attribute("pads", pads, 2 * rank, 0)
    spatial_shape = (
        (shape[2 + a] - 1) * axis_strides[a] + kernel[a] - pads[a] - pads[rank + a]
        for a in range(rank)
    )
    return (*shape[:2], *spatial_shape)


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
    given = output_shape and (partial_sizes(output_shape) or [None] * x.rank)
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
    default_shape = _unpooled_shape(x.shape, kernel_shape=kernel_shape, pads=pads, strides=strides)
    result = np.zeros(default_shape if output_shape is None else output_shape, x.dtype)
    result.reshape(-1)[check_indices(indices, result.size)] = x
    return result


def _global_pool_type(_: InferenceContext, x: Value, **__: float) -> TensorType:
    check_rank(x, 3)
    return TensorType(common_dtype([x], FLOATS), (*x.shape[:2], *[1] * (x.rank - 2)))


@operator("GlobalAveragePool", _global_pool_type)
def global_average_pool(x: ndarray) -> ndarray:
    sums = x.astype(F64).sum(tuple(range(2, x.ndim)), keepdims=True)
    return sums / max(np.prod(x.shape[2:]), 1)


@operator("GlobalMaxPool", _global_pool_type)
def global_max_pool(x: ndarray) -> ndarray:
    return x.max(tuple(range(2, x.ndim)), keepdims=True, initial=lowest(x.dtype))


@operator("GlobalLpPool", _global_pool_type)
def global_lp_pool(x: ndarray, *, p: float = 2) -> ndarray:
    magnitudes, axes = np.abs(x.astype(F64)), tuple(range(2, x.ndim))
    scales = _lp_scales(magnitudes.max(axes, keepdims=True, initial=0), p)
    return ((magnitudes / scales) ** p).sum(axes, keepdims=True) ** (1 / p) * scales
