"""Softmax and the normalization operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dim import product
from emery.base.dtypes import F32, F64, FLOATS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.base.window import Window
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import check_positive, check_rank, common_dtype, resolve_axis
from emery.ops.registry import composite, operator
from emery.ops.terms import Term
from emery.ops.windows import AxisPool


def along_axis_type(_: InferenceContext, x: Value, *, axis: int) -> TensorType:
    """The shape rule of a float operator that works along `axis` and preserves the shape."""
    resolve_axis(axis, x.rank)
    return TensorType(common_dtype([x], FLOATS), x.shape)


def _subtract_max(x: ndarray, axis: int) -> ndarray:
    x = x.astype(F64)
    return x - x.max(axis, keepdims=True, initial=-np.inf)


@operator("Softmax", along_axis_type)
def softmax(x: ndarray, *, axis: int = -1) -> ndarray:
    exponentials = np.exp(_subtract_max(x, axis))
    return exponentials / exponentials.sum(axis, keepdims=True)


@operator("LogSoftmax", along_axis_type)
def log_softmax(x: ndarray, *, axis: int = -1) -> ndarray:
    shifted = _subtract_max(x, axis)
    # The maximum's own exp(0) = 1 is left out of the sum, where it would swamp small terms.
    is_max = shifted == 0
    others = np.where(is_max, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (is_max.sum(axis, keepdims=True) - 1))


@operator("Hardmax", along_axis_type)
def hardmax(x: ndarray, *, axis: int = -1) -> ndarray:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, np.argmax(x, axis, keepdims=True), 1, axis)
    return result


def _standardize(x: ndarray, first_axis: int, epsilon: float) -> ndarray:
    """Normalize to zero mean and unit variance over the axes from `first_axis` on, in f64."""
    x = x.astype(F64)
    if not x.size:
        return x
    axes = tuple(range(first_axis, x.ndim))
    centered = x - x.mean(axes, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(axes, keepdims=True) + epsilon)


def _layer_norm_type(
    context: InferenceContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
) -> TensorType:
    resolve_axis(axis, x.rank)
    for value in filter(None, (scale, bias)):
        context.broadcast_to(value.shape, x.shape, repr(value.name))
    return TensorType(common_dtype([x, scale, bias], FLOATS), x.shape)


@operator("LayerNormalization", _layer_norm_type)
def layer_normalization(
    x: ndarray,
    scale: ndarray,
    bias: ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> ndarray:
    scaled = _standardize(x, axis % x.ndim, epsilon) * scale.astype(F64)
    return scaled if bias is None else scaled + bias.astype(F64)


@operator("RMSNorm", lambda _, x, **__: x.type, Trait.INTERNAL)
def _rms_norm(x: ndarray, *, axis: int, epsilon: float) -> ndarray:
    """Divide by the root mean square over the axes from `axis` on. There is no scale input."""
    wide, axes = x.astype(F64), tuple(range(axis, x.ndim))
    squares = (wide * wide).sum(axes, keepdims=True) / np.prod(x.shape[axis:])
    return wide / np.sqrt(squares + epsilon)


def _per_channel_type(context: InferenceContext, x: Value, *vectors: Value, **_: Any) -> TensorType:
    check_rank(x, 2)
    for vector in vectors:
        common_dtype([vector], FLOATS)
        check_rank(vector, 1, 1)
        context.require_equal(
            vector.size, x.shape[1], f"the length of {vector.name!r} and the channels"
        )
    return TensorType(common_dtype([x], FLOATS), x.shape)


def _broadcast_per_channel(x: ndarray, *vectors: ndarray) -> list[ndarray]:
    """Convert per-channel vectors to f64, shaped to broadcast over axis 1 of `x`."""
    return [vector.astype(F64).reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


@operator("BatchNormalization", _per_channel_type)
def batch_normalization(
    x: ndarray,
    scale: ndarray,
    bias: ndarray,
    mean: ndarray,
    variance: ndarray,
    *,
    epsilon: float = 1e-5,
) -> ndarray:
    scale, bias, mean, variance = _broadcast_per_channel(x, scale, bias, mean, variance)
    return (x.astype(F64) - mean) / np.sqrt(variance + epsilon) * scale + bias


@operator("InstanceNormalization", _per_channel_type)
def instance_normalization(
    x: ndarray, scale: ndarray, bias: ndarray, *, epsilon: float = 1e-5
) -> ndarray:
    scale, bias = _broadcast_per_channel(x, scale, bias)
    return _standardize(x, 2, epsilon) * scale + bias


def _local_response_type(context: InferenceContext, x: Value, *, size: int, **_: Any) -> TensorType:
    if size < 1:
        raise ModelError(f"size is {size}, but must be positive")
    return _per_channel_type(context, x)


@operator("LRN", _local_response_type, cost=costs.unbounded)
def local_response_normalization(
    x: ndarray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> ndarray:
    x = x.astype(F64)
    channels = x.shape[1:2]
    window = Window(channels, channels, (size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    neighbors = np.moveaxis(AxisPool(window, 0).sum(np.moveaxis(x * x, 1, -1)), -1, 1)
    return x / (bias + alpha / size * neighbors) ** beta


def to_stash_type(build: GraphBuilder, x: Value, stash_type: np.dtype = F32) -> Term:
    """Cast `x` to the dtype for statistics: f64 if `x` or `stash_type` is f64, and else f32."""
    return Term(build, x).cast(F64 if F64 in (common_dtype([x], FLOATS), stash_type) else F32)


def inverse_root_mean_square(x: Term, axis: int, epsilon: float) -> Term:
    """Return `1 / sqrt(mean(x * x) + epsilon)` over the axes from `axis` on."""
    axes = [*range(resolve_axis(axis, x.value.rank), x.value.rank)]
    return ((x * x).op("ReduceMean", axes) + epsilon).op("Sqrt").op("Reciprocal")


def layer_statistics(x: Term, axis: int, epsilon: float) -> list[Value]:
    """Return LayerNormalization's optional outputs: the mean and the inverse standard deviation."""
    mean = x.op("ReduceMean", [*range(resolve_axis(axis, x.value.rank), x.value.rank)])
    return [mean.value, inverse_root_mean_square(x - mean, axis, epsilon).value]


@composite("RMSNormalization")
def rms_normalization(
    build: GraphBuilder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = F32,
) -> Value:
    wide = to_stash_type(build, x, stash_type)
    with build.requirements_for("RMSNormalization") as context:
        context.broadcast_to(scale.shape, x.shape, repr(scale.name))
    normalized = wide * inverse_root_mean_square(wide, axis, epsilon)
    return (normalized * build.cast(scale, wide.value.dtype)).cast(scale.dtype).value


@composite("GroupNormalization")
def group_normalization(
    build: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: np.dtype = F32,
) -> Value:
    check_rank(x, 2)
    check_positive(num_groups=num_groups)
    batch, channels, *spatial_shape = x.shape
    wide = to_stash_type(build, x, stash_type)
    groups = wide.reshape(batch, num_groups, channels // num_groups * product(spatial_shape))
    normalized = groups.op("LayerNormalization", 1, epsilon=epsilon).reshape(*x.shape)
    gamma, beta = (
        Term(build, v).cast(wide.value.dtype).reshape(channels, *[1] * len(spatial_shape))
        for v in (scale, bias)
    )
    return (normalized * gamma + beta).cast(x.dtype).value


@composite("LpNormalization")
def lp_normalization(build: GraphBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ModelError(f"p is {p}, but must be 1 or 2")
    wide = to_stash_type(build, x)
    norm = wide.op(f"ReduceL{p}", [axis])
    return (wide / norm.equals(0).where(1, norm)).cast(x.dtype).value


@composite("MeanVarianceNormalization")
def mean_variance_normalization(
    build: GraphBuilder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    wide = to_stash_type(build, x)
    centered = wide - wide.op("ReduceMean", [*axes])
    deviation = (centered * centered).op("ReduceMean", [*axes]).op("Sqrt")
    return (centered / (deviation + epsilon)).cast(x.dtype).value


@composite("ImageScaler")
def image_scaler(
    build: GraphBuilder, x: Value, *, bias: Sequence[float] = (0.0,), scale: float = 1.0
) -> Value:
    check_rank(x, 4, 4)
    return (Term(build, x) * scale + build.constant(np.reshape(bias, (-1, 1, 1)), x.dtype)).value
