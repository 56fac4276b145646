"""Fully connected layers, convolutions, pooling and resizing. Images are NHWC."""

import struct
from collections.abc import Callable
from typing import Any

from emery.base import dim
from emery.base.dtypes import I8, I32, I64, SUB_BYTE_INTEGERS
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common import arithmetic, images
from emery.formats.common.operands import static_sizes
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators import quantization
from emery.formats.tflite.operators.registry import activation_bounds, converts
from emery.ir.graph import Value
from emery.ops.checks import check_positive, require_static
from emery.ops.terms import Term

_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}  # By the schema's `Padding`.
_CUSTOM_SAME_PADDING = 1  # Custom options use the C API's enum, which differs from the schema's.


def _window(operator: TfliteOperator) -> dict[str, Any]:
    """Return the IR's attributes for the strides and the padding."""
    options = operator.options
    if options["padding"] not in _PADDINGS:
        raise ModelError(f"it has the padding number {options['padding']}")
    strides = tuple(options[f"stride_{axis}"] for axis in _spatial_axes(operator))
    return {"auto_pad": _PADDINGS[options["padding"]], "strides": strides}


def _spatial_axes(operator: TfliteOperator) -> str:
    """Return the letters by which the options name the spatial axes."""
    return "dhw" if "3D" in operator.opcode else "hw"


def _dilations(operator: TfliteOperator) -> tuple[int, ...]:
    names = (f"dilation_{axis}_factor" for axis in _spatial_axes(operator))
    return tuple(operator.options.get(name, 1) for name in names)


def _is_int8(operator: TfliteOperator) -> bool:
    """Whether the input, the weights and the output all have at most 8 bits, and no blocks."""
    tensors = (*operator.inputs[:2], *operator.outputs)
    return all(
        x and x.quantization and not x.quantization.block_size and x.dtype.itemsize == 1
        for x in tensors
    )


def _affine(
    operator: TfliteOperator,
    multiply: Callable[..., Term],
    x: Term,
    weights: Term,
    bias: Term | None,
) -> Term:
    """Multiply by the weights and add the bias. For int8, accumulate in i32 and requantize.

    `multiply` takes the suffix of the IR operator's name ("" or "Integer"), the two operands, and
    any zero points.
    """
    if not _is_int8(operator):
        return multiply("", x, weights).add_optional(bias)
    weights = weights.cast(I8) if weights.value.dtype in SUB_BYTE_INTEGERS else weights
    (result,) = operator.outputs
    x_qparams, weight_qparams, result_qparams = (
        t.quantization for t in (*operator.inputs[:2], result) if t
    )
    assert x_qparams and weight_qparams and result_qparams
    zero_points = (
        x.build.constant(q.zero_point.ravel(), t.value.dtype)
        for t, q in ((x, x_qparams), (weights, weight_qparams))
    )
    accumulators = (
        multiply("Integer", x, weights, *zero_points)
        .add_optional(bias and bias.cast(I32))
        .cast(I64)
    )
    is_fully_connected = operator.opcode == "FULLY_CONNECTED"
    rescale = (
        quantization.rescale_floating_point
        if is_fully_connected
        else quantization.rescale_fixed_point
    )
    scaled = rescale(
        accumulators,
        quantization.requantization_multiplier(x_qparams, weight_qparams, result_qparams),
    )
    return quantization.clamp_to_quantized(
        scaled, result_qparams, result.dtype, activation_bounds(operator)
    )


@converts("CONV_2D", "DEPTHWISE_CONV_2D", takes_quantized=_is_int8)
def _convolution(
    operator: TfliteOperator, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    order = (0, 3, 1, 2) if operator.opcode == "CONV_2D" else (3, 0, 1, 2)

    def multiply(suffix: str, x: Term, weights: Term, *zero_points: Value) -> Term:
        nchw, oihw = images.to_nchw(x), weights.transpose(*order)
        channels = x.shape[3]
        if not isinstance(channels, int):
            channels = require_static(oihw.shape[1 if operator.opcode == "CONV_2D" else 0])
        group = channels // require_static(oihw.shape[1])
        result = nchw.op(
            f"Conv{suffix}",
            oihw,
            *zero_points,
            group=group,
            dilations=_dilations(operator),
            **_window(operator),
        )
        return result.transpose(0, 2, 3, 1)

    return _affine(operator, multiply, x, weights, bias)


@converts("CONV_3D")
def _convolution_3d(
    operator: TfliteOperator, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    oidhw, dilations = weights.transpose(4, 3, 0, 1, 2), _dilations(operator)
    result = images.to_nchw(x).op("Conv", oidhw, dilations=dilations, **_window(operator))
    return images.to_nhwc(result).add_optional(bias)


@converts("FULLY_CONNECTED", takes_quantized=_is_int8)
def _fully_connected(
    operator: TfliteOperator, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    if operator.options["weights_format"]:
        raise UnsupportedOperatorError("its weights are shuffled")
    if operator.options["has_quant_spec"]:
        raise UnsupportedOperatorError("it has a `quant_spec`")
    rows = x if operator.options["keep_num_dims"] else x.reshape(-1, weights.shape[1])

    def multiply(suffix: str, x: Term, weights: Term, *zero_points: Value) -> Term:
        return x.op(f"MatMul{suffix}", weights.transpose(1, 0), *zero_points)

    return _affine(operator, multiply, rows, weights, bias)


@converts("BATCH_MATMUL")
def _batch_matmul(operator: TfliteOperator, a: Term, b: Term) -> Term:
    return arithmetic.matmul(a, b, operator.options["adj_x"], operator.options["adj_y"])


@converts("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed_convolution(
    operator: TfliteOperator, shape: Term, weights: Term, x: Term, bias: Term | None = None
) -> Term:
    window, dilations = _window(operator), _dilations(operator)
    strides, order = window["strides"], (4, 3, 0, 1, 2) if "3D" in operator.opcode else (3, 0, 1, 2)
    check_positive(strides=min(strides))
    iohw, spans = weights.transpose(*order), []
    lengths = static_sizes(shape, len(order))[1:-1]
    for length, taps, stride, dilation in zip(
        lengths, iohw.shape[2:], strides, dilations, strict=True
    ):
        before = images.same_pad_before(length, (taps - 1) * dilation + 1, stride)
        spans.append((0 if window["auto_pad"] == "VALID" else before, length))
    result = images.conv_transpose(
        images.to_nchw(x), iohw, spans, strides=strides, dilations=dilations
    )
    return images.to_nhwc(result).add_optional(bias)


@converts("custom 'Convolution2DTransposeBias'")
def _mediapipe_transposed_convolution(
    operator: TfliteOperator, x: Term, weights: Term, bias: Term
) -> Term:
    custom_options = operator.options["custom"]
    if len(custom_options) < struct.calcsize("<3i"):
        raise ModelError("it lacks its padding and strides")
    padding, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    check_positive(strides=min(stride_h, stride_w))
    spans = []
    for size, kernel, stride in zip(
        x.shape[1:3], weights.shape[1:3], (stride_h, stride_w), strict=True
    ):
        remainder = size - 1 - (size - 1) // stride * stride
        padding_total = (
            dim.maximum(kernel - remainder - 1, 0) if padding == _CUSTOM_SAME_PADDING else 0
        )
        spans.append((padding_total // 2, stride * (size - 1) + kernel - padding_total))
    nchw, iohw = images.to_nchw(x), weights.transpose(3, 0, 1, 2)
    result = images.conv_transpose(nchw, iohw, spans, strides=(stride_h, stride_w))
    return images.to_nhwc(result) + bias


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(operator: TfliteOperator, x: Term) -> Term:
    name = "MaxPool" if operator.opcode == "MAX_POOL_2D" else "AveragePool"
    kernel = operator.options["filter_height"], operator.options["filter_width"]
    pooled = x.transpose(0, 3, 1, 2).op(name, kernel_shape=kernel, **_window(operator))
    return pooled.transpose(0, 2, 3, 1)


@converts("L2_POOL_2D")
def _l2_pool(operator: TfliteOperator, x: Term) -> Term:
    return _pool(operator, x * x).op("Sqrt")


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(operator: TfliteOperator, x: Term, size: Term) -> Term:
    resize = (
        images.resize_bilinear if operator.opcode == "RESIZE_BILINEAR" else images.resize_nearest
    )
    options = operator.options
    return resize(x, size, options["align_corners"], options["half_pixel_centers"])
