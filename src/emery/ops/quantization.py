"""ONNX's quantization operators, and its exact integer MatMul and Conv."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dtypes import (
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    INT8_TYPES,
    MINIFLOATS,
    STORAGE_ONLY,
    SUB_BYTE_INTEGERS,
    U8,
    DtypeSet,
    integer_range,
    short_name,
)
from emery.base.errors import DtypeMismatchError, ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.cast import cast
from emery.ops.checks import check_rank, check_shape, common_dtype, resolve_axis, shape_with_size
from emery.ops.conv_pool import conv, conv_type
from emery.ops.linalg import matmul_shape
from emery.ops.registry import composite, operator
from emery.ops.terms import Term
from emery.ops.windows import Integers

_QUANTIZED = INT8_TYPES | DtypeSet("i16", "u16", "i32") | STORAGE_ONLY
_SCALES = FLOATS | DtypeSet("i32", "f8e8m0")


def _check_qparams(
    context: InferenceContext,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    axis: int,
    block_size: int,
) -> None:
    """Check the shapes of per-tensor, per-axis or blocked qparams against `x`."""
    common_dtype([scale], _SCALES)
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but must not be negative")
    if zero_point:
        context.require_equal(
            zero_point.size, scale.size, "the counts of zero points and of scales"
        )
    if block_size:
        axis = resolve_axis(axis, x.rank)
        check_shape(
            context, scale, *shape_with_size(x, axis, dim.ceil_divide(x.shape[axis], block_size))
        )
    elif scale.size != 1:
        check_rank(scale, 1, 1)
        context.broadcast_to(scale.shape, (x.shape[resolve_axis(axis, x.rank)],), "the scales")


def _broadcast_qparam(
    parameter: ndarray, scale: ndarray, x: ndarray, axis: int, block_size: int
) -> ndarray:
    """Reshape or repeat a scale or zero point so that it broadcasts over `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not block_size:
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return np.take(parameter.reshape(scale.shape), np.arange(x.shape[axis]) // block_size, axis)


def _quantized_dtype(zero_point: Value | ndarray | None, output_dtype: np.dtype | None) -> np.dtype:
    """Return QuantizeLinear's output dtype: the zero point's, `output_dtype`, or else u8."""
    stated = [
        dtype
        for dtype in (None if zero_point is None else zero_point.dtype, output_dtype)
        if dtype is not None
    ]
    if len(set(stated)) > 1 or (stated and stated[0] not in _QUANTIZED):
        raise DtypeMismatchError(f"it cannot quantize to {' and '.join(map(short_name, stated))}")
    return stated[0] if stated else U8


def _quantize_type(
    context: InferenceContext,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: np.dtype | None,
    **_: Any,
) -> TensorType:
    common_dtype([x], FLOATS | DtypeSet("i32"))
    _check_qparams(context, x, scale, zero_point, axis, block_size)
    return TensorType(_quantized_dtype(zero_point, output_dtype), x.shape)


@operator("QuantizeLinear", _quantize_type)
def quantize_linear(
    x: ndarray,
    scale: ndarray,
    zero_point: ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
    saturate: int = 1,
) -> ndarray:
    to = _quantized_dtype(zero_point, output_dtype)
    granularity = (scale, x, axis, block_size)
    compute_dtype = (
        precision if precision is not None else F64 if scale.dtype in (F64, I32) else F32
    )
    scales = _broadcast_qparam(scale.astype(compute_dtype), *granularity)
    ratio = (x.astype(compute_dtype) / scales).astype(F64 if to == I32 else F32)
    offset: Any = (
        0 if zero_point is None else _broadcast_qparam(zero_point.astype(ratio.dtype), *granularity)
    )
    if to in MINIFLOATS:
        return cast(np.asarray(ratio + offset), to=to, saturate=saturate)
    quantized = np.nan_to_num(np.clip(np.rint(ratio) + offset, *integer_range(to)))
    return quantized.astype(I32) if to in SUB_BYTE_INTEGERS else quantized


def _dequantize_type(
    context: InferenceContext,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: np.dtype | None,
) -> TensorType:
    common_dtype([x, zero_point], _QUANTIZED)
    _check_qparams(context, x, scale, zero_point, axis, block_size)
    default_dtype = scale.dtype if scale.dtype in FLOATS else F32
    return TensorType(default_dtype if output_dtype is None else output_dtype, x.shape)


@operator("DequantizeLinear", _dequantize_type)
def dequantize_linear(
    x: ndarray,
    scale: ndarray,
    zero_point: ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> ndarray:
    compute_dtype = F64 if scale.dtype == F64 else F32
    granularity = (scale, x, axis, block_size)
    quantized = x.astype(compute_dtype)
    if zero_point is not None:
        quantized = quantized - _broadcast_qparam(zero_point.astype(compute_dtype), *granularity)
    return quantized * _broadcast_qparam(scale.astype(compute_dtype), *granularity)


@composite("DynamicQuantizeLinear")
def dynamic_quantize_linear(build: GraphBuilder, x: Value) -> list[Value]:
    common_dtype([x], FLOATS)
    x_f32 = Term(build, x).cast(F32)
    min_max = x_f32.op("MinMax", batch_dims=0)
    low, span = min_max.select(0), min_max.select(1) - min_max.select(0)
    scale = span.equals(0).where(1, span / 255)
    zero_point = (-low / scale).op("Round").op("Clip", 0, 255).cast(U8)
    return [x_f32.op("QuantizeLinear", scale, zero_point).value, scale.value, zero_point.value]


def _subtract_zero_point(x: ndarray, zero_point: ndarray | None) -> ndarray:
    """Subtract the zero point, in f64, where int8 sums are exact and GEMM is fast."""
    return x.astype(F64) - (0 if zero_point is None else zero_point)


def _matmul_integer_type(
    context: InferenceContext,
    a: Value,
    b: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
) -> TensorType:
    common_dtype([a, a_zero_point], INT8_TYPES)
    common_dtype([b, b_zero_point], INT8_TYPES)
    shape = matmul_shape(context, a, b)
    if a_zero_point and a_zero_point.size != 1:
        given = (*a_zero_point.shape, 1) if a_zero_point.rank == 1 < a.rank else a_zero_point.shape
        context.broadcast_to(given, shape_with_size(a, a.rank - 1, 1), "the zero point of A")
    if b_zero_point and b_zero_point.size != 1:
        columns = shape_with_size(b, max(b.rank - 2, 0), 1)
        context.broadcast_to(b_zero_point.shape, columns, "the zero point of B")
    return TensorType(I32, shape)


@operator("MatMulInteger", _matmul_integer_type, cost=costs.matmul)
def matmul_integer(
    a: ndarray, b: ndarray, a_zero_point: ndarray | None = None, b_zero_point: ndarray | None = None
) -> ndarray:
    if a_zero_point is not None and a_zero_point.ndim == 1 < a.ndim:
        a_zero_point = a_zero_point[:, None]
    return np.asarray(
        _subtract_zero_point(a, a_zero_point) @ _subtract_zero_point(b, b_zero_point)
    ).astype(I64)


def _conv_integer_type(
    context: InferenceContext,
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> TensorType:
    common_dtype([x, x_zero_point], INT8_TYPES)
    common_dtype([weights, w_zero_point], INT8_TYPES)
    as_floats = (Value(value.name, F64, value.shape) for value in (x, weights))
    shape = conv_type(context, *as_floats, **attributes).shape
    if x_zero_point:
        context.require_equal(x_zero_point.size, 1, "the count of the input's zero points")
    if w_zero_point:
        context.broadcast_to((w_zero_point.size,), (shape[1],), "the weights' zero point")
    return TensorType(I32, shape)


@operator("ConvInteger", _conv_integer_type, cost=costs.convolution)
def conv_integer(
    x: ndarray,
    weights: ndarray,
    x_zero_point: ndarray | None = None,
    w_zero_point: ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    if w_zero_point is not None:
        w_zero_point = w_zero_point.reshape(-1, *[1] * (weights.ndim - 1))
    x = _subtract_zero_point(x, None if x_zero_point is None else x_zero_point.reshape(()))
    window: Any = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return conv(x, _subtract_zero_point(weights, w_zero_point), group=group, **window).astype(I64)


def requantize(accumulators: Term, scale: Term, zero_point: Value) -> Value:
    """Quantize accumulators. `scale` is the product of the input scales over the output scale."""
    scaled = accumulators.cast(F32) * scale
    return scaled.op("QuantizeLinear", accumulators.build.constant(1, F32), zero_point).value


def per_row_qparam(qparam: Term, matrix: Value) -> Term:
    """Cast a scale or zero point of A to f32, and make it a column if it has one entry per row."""
    is_vector = qparam.value.rank == 1 < matrix.rank
    return (qparam.reshape(*qparam.shape, 1) if is_vector else qparam).cast(F32)


def drop_vector_axis(scale: Term, a: Value) -> Term:
    """Fit the scales of a product to its result, which has no axis for rows if A is a vector."""
    return scale.op("Squeeze", [-2]) if a.rank == 1 < scale.value.rank else scale


@composite("QLinearMatMul")
def qlinear_matmul(
    build: GraphBuilder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if a.dtype in INT8_TYPES:
        accumulators = Term(build, a).op("MatMulInteger", b, a_zero_point, b_zero_point)
    else:
        a_centered = Term(build, a).cast(F32) - per_row_qparam(Term(build, a_zero_point), a)
        accumulators = a_centered @ (Term(build, b).cast(F32) - build.cast(b_zero_point, F32))
    scale = (
        per_row_qparam(Term(build, a_scale), a)
        * build.cast(b_scale, F32)
        / build.cast(y_scale, F32)
    )
    return requantize(accumulators, drop_vector_axis(scale, a), y_zero_point)


@composite("QLinearConv")
def qlinear_conv(
    build: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    weights: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    accumulators = Term(build, x).op("ConvInteger", weights, x_zero_point, w_zero_point, **window)

    def per_output_channel(vector: Value) -> Term:
        return Term(build, vector).reshape(vector.size, *[1] * (x.rank - 2))

    scale = per_output_channel(w_scale) * build.reshape(x_scale, []) / build.reshape(y_scale, [])
    return requantize(
        accumulators.add_optional(bias and per_output_channel(bias)), scale, y_zero_point
    )
