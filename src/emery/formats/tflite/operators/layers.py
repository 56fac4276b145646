"""Products, convolutions, pooling, resizing and the LSTM. Images have channels last."""

import struct
from collections.abc import Callable
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I32, I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common import arithmetic, images
from emery.formats.common.operands import sizes
from emery.formats.tflite.graphs import Operation
from emery.formats.tflite.operators import levels
from emery.formats.tflite.operators.registry import activation_bounds, converts
from emery.ir.graph import Value
from emery.ops.checks import check_positive, static
from emery.ops.control import repeat
from emery.ops.terms import Term

_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}
_CUSTOM_SAME_PADDING = 1
_CELL_ACTIVATIONS = {1: "Relu", 4: "Tanh"}


def _window(operation: Operation) -> dict[str, Any]:
    options = operation.options
    if options["padding"] not in _PADDINGS:
        raise ModelError(f"it has the padding number {options['padding']}")
    strides = options["stride_h"], options["stride_w"]
    return {"auto_pad": _PADDINGS[options["padding"]], "strides": strides}


def _is_in_bytes(operation: Operation) -> bool:
    tensors = (*operation.inputs[:2], *operation.outputs)
    return all(x and x.quantization and x.dtype.itemsize == 1 for x in tensors)


def _affine(
    operation: Operation,
    multiply: Callable[..., Term],
    x: Term,
    weights: Term,
    bias: Term | None,
) -> Term:
    """`multiply` takes the end of its operator's name, the factors, and any zero points."""
    if not _is_in_bytes(operation):
        return multiply("", x, weights).add_optional(bias)
    (result,) = operation.outputs
    given, stored, wanted = (t.quantization for t in (*operation.inputs[:2], result) if t)
    assert given and stored and wanted
    zeros = (
        x.build.constant(q.zero.ravel(), t.value.dtype) for t, q in ((x, given), (weights, stored))
    )
    sums = multiply("Integer", x, weights, *zeros).add_optional(bias and bias.cast(I32)).cast(I64)
    is_flat = operation.kind == "FULLY_CONNECTED"
    scaled = levels.scaled_in_floating_point if is_flat else levels.scaled_in_fixed_point
    steps = scaled(sums, levels.multiplier_of(given, stored, wanted))
    return levels.as_levels(steps, wanted, result.dtype, activation_bounds(operation))


@converts("CONV_2D", "DEPTHWISE_CONV_2D", takes_levels=_is_in_bytes)
def _convolution(operation: Operation, x: Term, weights: Term, bias: Term | None = None) -> Term:
    dilations = operation.options["dilation_h_factor"], operation.options["dilation_w_factor"]
    order = (0, 3, 1, 2) if operation.kind == "CONV_2D" else (3, 0, 1, 2)

    def multiply(suffix: str, x: Term, weights: Term, *zeros: Value) -> Term:
        planes, filters = images.channels_first(x), weights.transpose(*order)
        channels = x.shape[3]
        if not isinstance(channels, int):
            channels = static(filters.shape[1 if operation.kind == "CONV_2D" else 0])
        group = channels // static(filters.shape[1])
        result = planes.op(
            f"Conv{suffix}", filters, *zeros, group=group, dilations=dilations, **_window(operation)
        )
        return result.transpose(0, 2, 3, 1)

    return _affine(operation, multiply, x, weights, bias)


@converts("FULLY_CONNECTED", takes_levels=_is_in_bytes)
def _fully_connected(
    operation: Operation, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    if operation.options["weights_format"]:
        raise UnsupportedOperatorError("its weights are shuffled")
    rows = x if operation.options["keep_num_dims"] else x.reshape(-1, weights.shape[1])

    def multiply(suffix: str, x: Term, weights: Term, *zeros: Value) -> Term:
        return x.op(f"MatMul{suffix}", weights.transpose(1, 0), *zeros)

    return _affine(operation, multiply, rows, weights, bias)


@converts("BATCH_MATMUL")
def _batch_product(operation: Operation, a: Term, b: Term) -> Term:
    return arithmetic.product(a, b, operation.options["adj_x"], operation.options["adj_y"])


def _spread(
    x: Term, weights: Term, strides: tuple[int, int], spans: list[tuple[Size, Size]]
) -> Term:
    planes, filters = images.channels_first(x), weights.transpose(3, 0, 1, 2)
    return images.channels_last(images.spread(planes, filters, spans, strides=strides))


@converts("TRANSPOSE_CONV")
def _transposed_convolution(
    operation: Operation, shape: Term, weights: Term, x: Term, bias: Term | None = None
) -> Term:
    window, spans = _window(operation), []
    check_positive(strides=min(window["strides"]))
    axes = zip(sizes(shape, 4)[1:3], weights.shape[1:3], window["strides"], strict=True)
    for length, taps, stride in axes:
        start = 0 if window["auto_pad"] == "VALID" else images.same_margin(length, taps, stride)
        spans.append((start, length))
    return _spread(x, weights, window["strides"], spans).add_optional(bias)


@converts("custom 'Convolution2DTransposeBias'")
def _mediapipe_transposed_convolution(
    operation: Operation, x: Term, weights: Term, bias: Term
) -> Term:
    stored = operation.options["custom"]
    if len(stored) < struct.calcsize("<3i"):
        raise ModelError("it lacks its padding and strides")
    padding, across, down = struct.unpack_from("<3i", stored)
    check_positive(strides=min(down, across))
    spans = []
    for size, taps, stride in zip(x.shape[1:3], weights.shape[1:3], (down, across), strict=True):
        remainder = size - 1 - (size - 1) // stride * stride
        cut = dim.maximum(taps - remainder - 1, 0) if padding == _CUSTOM_SAME_PADDING else 0
        spans.append((cut // 2, stride * (size - 1) + taps - cut))
    return _spread(x, weights, (down, across), spans) + bias


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(operation: Operation, x: Term) -> Term:
    name = "MaxPool" if operation.kind == "MAX_POOL_2D" else "AveragePool"
    taps = operation.options["filter_height"], operation.options["filter_width"]
    pooled = x.transpose(0, 3, 1, 2).op(name, kernel_shape=taps, **_window(operation))
    return pooled.transpose(0, 2, 3, 1)


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(operation: Operation, x: Term, size: Term) -> Term:
    resize = images.bilinear if operation.kind == "RESIZE_BILINEAR" else images.nearest
    options = operation.options
    return resize(x, size, options["align_corners"], options["half_pixel_centers"])


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(operation: Operation, x: Term, *given: Any) -> list[Term]:
    weights, recurrent, peepholes, biases = given[:4], given[4:8], given[8:11], given[11:15]
    hidden, memory = given[17:19]
    options, is_quantized = operation.options, any(t.quantization for t in operation.outputs)
    if any((*peepholes, *given[15:17], *given[19:], is_quantized)) or not all(weights):
        raise UnsupportedOperatorError(
            "it has peepholes, a projection, normalization, coupled gates or quantized states"
        )
    if not all((*recurrent, *biases, hidden, memory)):
        raise ModelError("it lacks a state, a bias or its recurrent weights")
    if (activation := _CELL_ACTIVATIONS.get(options["fused_activation_function"])) is None:
        raise UnsupportedOperatorError("its activation is neither tanh nor ReLU")
    build, limit = x.build, options["cell_clip"]
    inputs, matrix, bias = (
        x.op_on("Concat", *parts, axis=0) for parts in (weights, recurrent, biases)
    )
    gates = (x if options["time_major"] else x.transpose(1, 0, 2)) @ inputs.transpose(1, 0) + bias
    width, matrix = hidden.shape[-1], matrix.transpose(1, 0)

    def step(inner: Any, parameters: Any) -> list[Any]:
        time, last, kept = (Term(inner, value) for value in parameters)
        sums = Term(inner, gates.value).op("Gather", time) + last @ matrix
        enter, keep, new, show = (sums.slice(1, at * width, (at + 1) * width) for at in range(4))
        kept = keep.op("Sigmoid") * kept + enter.op("Sigmoid") * new.op(activation)
        kept = kept.op("Clip", -limit, limit) if limit > 0 else kept
        last = show.op("Sigmoid") * kept.op(activation)
        return [last.value, kept.value, last.value]

    # The IR's LSTM clips the gates' inputs, and has no way to clip its memory.
    states = [state.reshape(gates.shape[1], width).value for state in (hidden, memory)]
    last, kept, history = (
        Term(build, value) for value in repeat(build, build.size(gates.shape[0]), states, step)
    )
    history = history if options["time_major"] else history.transpose(1, 0, 2)
    return [history, last.reshape(*hidden.shape), kept.reshape(*memory.shape)]
