"""onnxruntime's quantized operators: the QLinear and DynamicQuantize families."""

from typing import Any

from emery.base.dim import product
from emery.base.dtypes import F32
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, resolve_axis
from emery.ops.microsoft.attention import packed_attention
from emery.ops.quantization import per_row_qparam, requantize
from emery.ops.registry import composite
from emery.ops.terms import Term

OptionalValue = Value | None


def _dequantize(
    build: GraphBuilder,
    x: OptionalValue,
    scale: OptionalValue,
    zero_point: OptionalValue,
    axis: int = 1,
) -> Term:
    return Term(build, build.op("DequantizeLinear", x, scale, zero_point, axis=axis))


def _quantize_like(
    x: Value, result: Term, scale: OptionalValue, zero_point: OptionalValue
) -> Value:
    """Quantize `result` to the dtype of `x`."""
    return result.op("QuantizeLinear", scale, zero_point, output_dtype=x.dtype).value


def _to_nchw(x: Term, channels_last: int) -> Term:
    """Transpose NHWC to NCHW, if `channels_last` is set."""
    rank = x.value.rank
    return x.transpose(0, rank - 1, *range(1, rank - 1)) if channels_last else x


def _to_nhwc(x: Term, channels_last: int) -> Term:
    """Transpose NCHW back to NHWC, if `channels_last` is set."""
    return x.transpose(0, *range(2, x.value.rank), 1) if channels_last else x


def _define_unary(name: str) -> None:
    """Register QLinear<name> as DequantizeLinear, the float operator, and QuantizeLinear."""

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
        dequantized = _dequantize(build, x, x_scale, x_zero_point)
        if name == "ReduceMean":
            result = dequantized.op(name, [*attributes.pop("axes", ())], **attributes)
        elif name == "Softmax" and attributes.pop("opset", 13) < 13:
            axis = resolve_axis(attributes.get("axis", -1), x.rank)
            result = (
                dequantized.reshape(*x.shape[:axis], product(x.shape[axis:]))
                .op(name)
                .reshape(*x.shape)
            )
        else:
            result = _to_nhwc(
                _to_nchw(dequantized, channels_last).op(name, **attributes), channels_last
            )
        return _quantize_like(x, result, y_scale, y_zero_point)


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


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    _define_unary(_name)
_define_binary("Add")
_define_binary("Mul")


def _dequantize_triples(build: GraphBuilder, inputs: tuple[Value, ...]) -> list[Term]:
    """Dequantize inputs that are listed as (tensor, scale, zero point) triples."""
    if not inputs or len(inputs) % 3:
        raise ModelError("each input needs its scale and its zero point")
    return [_dequantize(build, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]  # type: ignore[arg-type]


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
    result = _to_nchw(Term(build, x), channels_last).op("QLinearConv", *rest, **window)
    return _to_nhwc(result, channels_last).value


@composite("microsoft:NhwcMaxPool")
def nhwc_max_pool(build: GraphBuilder, x: Value, **window: Any) -> Value:
    return _to_nhwc(_to_nchw(Term(build, x), True).op("MaxPool", **window), True).value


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
    if y_scale and y_zero_point:
        return requantize(accumulators, scale / y_scale, y_zero_point)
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
    accumulators = Term(build, a).op("MatMulInteger", b, a_zero_point, b_zero_point).cast(F32)
    scale = per_row_qparam(Term(build, a_scale), a) * build.cast(b_scale, F32)
    return (accumulators * scale).cast(b_scale.dtype).add_optional(bias).value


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
