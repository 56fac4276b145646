"""Fully connected layers, convolutions, pooling, resizing and the LSTM. Images are NHWC."""

import struct
from collections.abc import Callable
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I32, I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common import arithmetic, images
from emery.formats.common.operands import static_sizes
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators import quantization
from emery.formats.tflite.operators.registry import activation_bounds, converts
from emery.ir.graph import Value
from emery.ops.checks import check_positive, require_static
from emery.ops.control_flow import counted_loop
from emery.ops.terms import Term

_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}  # By the schema's `Padding`.
_CUSTOM_SAME_PADDING = 1  # Custom options use the C API's enum, which differs from the schema's.
_CELL_ACTIVATIONS = {1: "Relu", 4: "Tanh"}  # By the schema's `ActivationFunctionType`.


def _window(operator: TfliteOperator) -> dict[str, Any]:
    """Return the IR's attributes for the strides and the padding."""
    options = operator.options
    if options["padding"] not in _PADDINGS:
        raise ModelError(f"it has the padding number {options['padding']}")
    strides = options["stride_h"], options["stride_w"]
    return {"auto_pad": _PADDINGS[options["padding"]], "strides": strides}


def _is_int8(operator: TfliteOperator) -> bool:
    """Whether the input, the weights and the output are all quantized to i8 or u8."""
    tensors = (*operator.inputs[:2], *operator.outputs)
    return all(x and x.quantization and x.dtype.itemsize == 1 for x in tensors)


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
    dilations = operator.options["dilation_h_factor"], operator.options["dilation_w_factor"]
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
            dilations=dilations,
            **_window(operator),
        )
        return result.transpose(0, 2, 3, 1)

    return _affine(operator, multiply, x, weights, bias)


@converts("FULLY_CONNECTED", takes_quantized=_is_int8)
def _fully_connected(
    operator: TfliteOperator, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    if operator.options["weights_format"]:
        raise UnsupportedOperatorError("its weights are shuffled")
    rows = x if operator.options["keep_num_dims"] else x.reshape(-1, weights.shape[1])

    def multiply(suffix: str, x: Term, weights: Term, *zero_points: Value) -> Term:
        return x.op(f"MatMul{suffix}", weights.transpose(1, 0), *zero_points)

    return _affine(operator, multiply, rows, weights, bias)


@converts("BATCH_MATMUL")
def _batch_matmul(operator: TfliteOperator, a: Term, b: Term) -> Term:
    return arithmetic.matmul(a, b, operator.options["adj_x"], operator.options["adj_y"])


def _conv_transpose(
    x: Term, weights: Term, strides: tuple[int, int], spans: list[tuple[Size, Size]]
) -> Term:
    nchw, iohw = images.to_nchw(x), weights.transpose(3, 0, 1, 2)
    return images.to_nhwc(images.conv_transpose(nchw, iohw, spans, strides=strides))


@converts("TRANSPOSE_CONV")
def _transposed_convolution(
    operator: TfliteOperator, shape: Term, weights: Term, x: Term, bias: Term | None = None
) -> Term:
    window = _window(operator)
    check_positive(strides=min(window["strides"]))
    axes = zip(static_sizes(shape, 4)[1:3], weights.shape[1:3], window["strides"], strict=True)
    spans = []
    for length, kernel, stride in axes:
        start = (
            0 if window["auto_pad"] == "VALID" else images.same_pad_before(length, kernel, stride)
        )
        spans.append((start, length))
    return _conv_transpose(x, weights, window["strides"], spans).add_optional(bias)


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
    return _conv_transpose(x, weights, (stride_h, stride_w), spans) + bias


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(operator: TfliteOperator, x: Term) -> Term:
    name = "MaxPool" if operator.opcode == "MAX_POOL_2D" else "AveragePool"
    kernel = operator.options["filter_height"], operator.options["filter_width"]
    pooled = x.transpose(0, 3, 1, 2).op(name, kernel_shape=kernel, **_window(operator))
    return pooled.transpose(0, 2, 3, 1)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(operator: TfliteOperator, x: Term, size: Term) -> Term:
    resize = (
        images.resize_bilinear if operator.opcode == "RESIZE_BILINEAR" else images.resize_nearest
    )
    options = operator.options
    return resize(x, size, options["align_corners"], options["half_pixel_centers"])


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(operator: TfliteOperator, x: Term, *operands: Any) -> list[Term]:
    weights, recurrent = operands[:4], operands[4:8]
    peepholes, biases = operands[8:11], operands[11:15]
    projection, normalization = operands[15:17], operands[19:]
    hidden_state, cell_state = operands[17:19]
    options = operator.options
    is_quantized = any(t.quantization for t in operator.outputs)
    if any((*peepholes, *projection, *normalization, is_quantized)) or not all(weights):
        raise UnsupportedOperatorError(
            "it has peepholes, a projection, normalization, coupled gates or quantized states"
        )
    if not all((*recurrent, *biases, hidden_state, cell_state)):
        raise ModelError("it lacks a state, a bias or its recurrent weights")
    if (activation := _CELL_ACTIVATIONS.get(options["fused_activation_function"])) is None:
        raise UnsupportedOperatorError("its activation is neither tanh nor ReLU")
    build, limit = x.build, options["cell_clip"]
    input_weights, recurrent_weights, bias = (
        x.op_on("Concat", *parts, axis=0) for parts in (weights, recurrent, biases)
    )
    time_major_x = x if options["time_major"] else x.transpose(1, 0, 2)
    gates = time_major_x @ input_weights.transpose(1, 0) + bias
    width = hidden_state.shape[-1]
    recurrent_weights = recurrent_weights.transpose(1, 0)

    def step(inner: Any, parameters: Any) -> list[Any]:
        time, hidden, cell = (Term(inner, value) for value in parameters)
        preactivations = Term(inner, gates.value).op("Gather", time) + hidden @ recurrent_weights
        input_gate, forget_gate, candidate, output_gate = (
            preactivations.slice(1, i * width, (i + 1) * width) for i in range(4)
        )
        retained = forget_gate.op("Sigmoid") * cell
        cell = retained + input_gate.op("Sigmoid") * candidate.op(activation)
        cell = cell.op("Clip", -limit, limit) if limit > 0 else cell
        hidden = output_gate.op("Sigmoid") * cell.op(activation)
        return [hidden.value, cell.value, hidden.value]

    # This is a loop because the IR's LSTM can clip the gates' inputs, but not the cell state.
    states = [state.reshape(gates.shape[1], width).value for state in (hidden_state, cell_state)]
    hidden, cell, sequence = (
        Term(build, value)
        for value in counted_loop(build, build.size(gates.shape[0]), states, step)
    )
    sequence = sequence if options["time_major"] else sequence.transpose(1, 0, 2)
    return [sequence, hidden.reshape(*hidden_state.shape), cell.reshape(*cell_state.shape)]
