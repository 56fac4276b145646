"""onnxruntime's quantized operators: the QLinear and DynamicQuantize families."""

from collections.abc import Callable, Sequence
from typing import Any

from emery.base.dim import product
from emery.base.dtypes import F32
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, resolve_axis
from emery.ops.conv_pool import allow_small_input
from emery.ops.layout import to_nchw, to_nhwc
from emery.ops.microsoft.attention import packed_attention
from emery.ops.quantization import drop_vector_axis, requantize
from emery.ops.registry import composite
from emery.ops.terms import Term

OptionalValue = Value | None


def _per_tensor(build: GraphBuilder, *qparams: OptionalValue) -> list[OptionalValue]:
    """Make scalars of qparams, which may be vectors of one element."""
    return [value and (build.reshape(value, []) if value.rank else value) for value in qparams]


def _dequantize(
    build: GraphBuilder, x: OptionalValue, scale: OptionalValue, zero_point: OptionalValue
) -> Term:
    return Term(build, build.op("DequantizeLinear", x, *_per_tensor(build, scale, zero_point)))


def _quantize_like(
    x: Value, result: Term, scale: OptionalValue, zero_point: OptionalValue
) -> Value:
    """Quantize `result` to the dtype of `x`."""
    qparams = _per_tensor(result.build, scale, zero_point)
    return result.op("QuantizeLinear", *qparams, output_dtype=x.dtype).value


def _define_unary(name: str, compute: Callable[..., Term] | None = None) -> None:
    """Register QLinear<name> as DequantizeLinear, the float operator, and QuantizeLinear.

    `compute` takes the place of the float operator where their attributes differ.
    """

    @composite(f"microsoft:QLinear{name}")
    def unary(
        build: GraphBuilder,
        x: Value,
        x_scale: Value,
        x_zero_point: OptionalValue = None,
        y_scale: OptionalValue = None,
        y_zero_point: OptionalValue = None,
        **attributes: Any,
    ) -> Value:
        channels_last = attributes.pop("channels_last", 0)
        floats = to_nchw(_dequantize(build, x, x_scale, x_zero_point), channels_last)
        result = compute(floats, **attributes) if compute else floats.op(name, **attributes)
        return _quantize_like(x, to_nhwc(result, channels_last), y_scale, y_zero_point)


def _reduce_mean(x: Term, axes: Sequence[int] = (), **attributes: Any) -> Term:
    return x.op("ReduceMean", [*axes], **attributes)


def _softmax(x: Term, opset: int = 13, axis: int = -1, **attributes: Any) -> Term:
    if opset >= 13:
        return x.op("Softmax", axis=axis, **attributes)
    axis = resolve_axis(axis, x.value.rank)
    rows = x.reshape(*x.shape[:axis], product(x.shape[axis:]))
    return rows.op("Softmax", **attributes).reshape(*x.shape)


def _is_same(window: dict[str, Any]) -> bool:
    return window.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _pool(x: Term, name: str, window: dict[str, Any]) -> Term:
    """Apply one of ONNX's poolings. Here `ceil_mode` holds even if `auto_pad` is VALID."""
    if window.get("auto_pad") == "VALID":
        window = window | {"auto_pad": "NOTSET", "pads": None}
    return x.op(name, **allow_small_input(x.build, name, x.value, window))


def _average_pool(x: Term, **window: Any) -> Term:
    """With `count_include_pad`, even a window that overhangs the padding is divided by its size."""
    result = _pool(x, "AveragePool", window)
    pooling = result.value.producer
    may_overhang = window.get("ceil_mode") or (pooling and pooling.attributes["allows_small_input"])
    if not (may_overhang and window.get("count_include_pad")) or _is_same(window):
        return result
    axes = [*range(2, x.value.rank)]
    pads = window.get("pads") or [0] * 2 * len(axes)
    strides = window.get("strides") or [1] * len(axes)
    ends = [pad + stride - 1 for pad, stride in zip(pads[len(axes) :], strides, strict=True)]
    padded = x.op("Pad", [*pads[: len(axes)], *ends], None, axes)
    means = padded.op("AveragePool", **window | {"ceil_mode": 0, "pads": None})
    return means.op("Slice", [0] * len(axes), [*result.shape[2:]], axes)


def _define_binary(name: str) -> None:
    """Like `_define_unary`, for an operator with two inputs."""

    @composite(f"microsoft:QLinear{name}")
    def binary(
        build: GraphBuilder,
        a: Value,
        a_scale: Value,
        a_zero_point: OptionalValue = None,
        b: OptionalValue = None,
        b_scale: OptionalValue = None,
        b_zero_point: OptionalValue = None,
        c_scale: OptionalValue = None,
        c_zero_point: OptionalValue = None,
    ) -> Value:
        result = _dequantize(build, a, a_scale, a_zero_point).op(
            name, _dequantize(build, b, b_scale, b_zero_point)
        )
        return _quantize_like(a, result, c_scale, c_zero_point)


for _name in ("Sigmoid", "LeakyRelu", "GlobalAveragePool"):
    _define_unary(_name)
_define_unary("AveragePool", _average_pool)
_define_unary("ReduceMean", _reduce_mean)
_define_unary("Softmax", _softmax)
_define_binary("Add")
_define_binary("Mul")


def _dequantize_triples(build: GraphBuilder, inputs: tuple[Value, ...]) -> list[Term]:
    """Dequantize inputs that are listed as (tensor, scale, zero point) triples."""
    if not inputs or len(inputs) % 3:
        raise ModelError("each input needs its scale and its zero point")
    return [_dequantize(build, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


@composite("microsoft:QLinearConcat")
def qlinear_concat(
    build: GraphBuilder, y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int
) -> Value:
    first, *rest = _dequantize_triples(build, inputs)
    return _quantize_like(inputs[0], first.op("Concat", *rest, axis=axis), y_scale, y_zero_point)


@composite("microsoft:QLinearWhere")
def qlinear_where(build: GraphBuilder, condition: Value, *inputs: Value) -> Value:
    chosen = Term(build, condition).op("Where", *_dequantize_triples(build, inputs[:-2]))
    return _quantize_like(inputs[0], chosen, *inputs[-2:])


@composite("microsoft:QLinearConv")
def qlinear_conv(
    build: GraphBuilder, x: Value, *rest: Any, channels_last: int = 0, **window: Any
) -> Value:
    result = to_nchw(Term(build, x), channels_last).op("QLinearConv", *rest, **window)
    return to_nhwc(result, channels_last).value


@composite("microsoft:NhwcMaxPool")
def nhwc_max_pool(build: GraphBuilder, x: Value, **window: Any) -> Value:
    if _is_same(window) and set(window.get("dilations", ())) - {1}:
        # onnxruntime pads as if there were no dilations, so its result is smaller than MaxPool's.
        raise UnsupportedOperatorError("dilations cannot be combined with an auto_pad of SAME")
    return to_nhwc(_pool(to_nchw(Term(build, x)), "MaxPool", window)).value


@composite("microsoft:QGemm")
def qgemm(
    build: GraphBuilder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: OptionalValue = None,
    y_scale: OptionalValue = None,
    y_zero_point: OptionalValue = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a = build.transpose(a, (1, 0)) if transA else a
    b = build.transpose(b, (1, 0)) if transB else b
    accumulators = Term(build, a).op("MatMulInteger", b, a_zero_point, b_zero_point).add_optional(c)
    scale = Term(build, a_scale) * b_scale * alpha
    scale = scale / y_scale if y_scale else scale
    if y_zero_point:
        return requantize(accumulators, scale, y_zero_point)
    return (accumulators.cast(F32) * scale).value


@composite("microsoft:MatMulIntegerToFloat")
def matmul_integer_to_float(
    build: GraphBuilder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: OptionalValue = None,
    b_zero_point: OptionalValue = None,
    bias: OptionalValue = None,
) -> Value:
    """The scales broadcast over the result, so their order does not matter.

    onnxruntime relies on that: its fusion cannot always tell which is whose.
    """
    accumulators = Term(build, a).op("MatMulInteger", b, a_zero_point, b_zero_point)
    scale = drop_vector_axis(Term(build, a_scale).cast(F32) * build.cast(b_scale, F32), a)
    return (accumulators.cast(F32) * scale).cast(b_scale.dtype).add_optional(bias).value


@composite("microsoft:DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    build: GraphBuilder,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: OptionalValue = None,
    bias: OptionalValue = None,
) -> Value:
    quantized, scale, zero_point = build.apply("DynamicQuantizeLinear", [a], {})
    return matmul_integer_to_float(
        build, quantized, b, scale, b_scale, zero_point, b_zero_point, bias
    )


@composite("microsoft:DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    build: GraphBuilder, x: Value, weights: Value, recurrence: Value, *rest: Any, **attributes: Any
) -> list[Value]:
    """Dequantize the weights, and leave the activations in f32, which is more accurate."""
    *lstm_inputs, w_scale, w_zero_point, r_scale, r_zero_point = rest

    def dequantize_weights(matrices: Value, scale: Value, zero_point: Value) -> Value:
        check_rank(matrices, 3, 3)
        scales, zero_points = (
            Term(build, v).cast(F32).reshape(matrices.shape[0], 1, -1) for v in (scale, zero_point)
        )
        return ((Term(build, matrices).cast(F32) - zero_points) * scales).transpose(0, 2, 1).value

    float_weights = (
        dequantize_weights(weights, w_scale, w_zero_point),
        dequantize_weights(recurrence, r_scale, r_zero_point),
    )
    return build.apply("LSTM", [x, *float_weights, *lstm_inputs], attributes)


@composite("microsoft:QAttention")
def quantized_attention(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: OptionalValue = None,
    input_zero_point: OptionalValue = None,
    weight_zero_point: OptionalValue = None,
    past: OptionalValue = None,
    **attributes: Any,
) -> list[Value]:
    zero_points = input_zero_point, weight_zero_point
    packed_qkv = matmul_integer_to_float(
        build, x, weights, input_scale, weight_scale, *zero_points, bias
    )
    return packed_attention(Term(build, packed_qkv), mask_index, past, None, **attributes)


@composite("microsoft:QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    build: GraphBuilder,
    input_ids: Value,
    segment_ids: OptionalValue = None,
    *rest: Any,
    **attributes: Any,
) -> list[Value]:
    """Dequantize the embeddings, gamma and beta, and apply EmbedLayerNormalization.

    `rest` holds those five tensors, the mask, their five scales and their five zero points.
    """
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables = (triple[0] and _dequantize(build, *triple).value for triple in triples)
    inputs = [input_ids, segment_ids, *tables, rest[5]]
    return build.apply("microsoft:EmbedLayerNormalization", inputs, attributes)
