"""The QLinear and DynamicQuantize families."""

from typing import Any

from emery.base.dim import product
from emery.base.dtypes import F32
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, resolve_axis
from emery.ops.microsoft.attention import packed_attention
from emery.ops.quantization import per_row, requantized
from emery.ops.registry import composite
from emery.ops.terms import Term

Optional = Value | None


def _real(build: GraphBuilder, x: Optional, scale: Optional, zero: Optional, axis: int = 1) -> Term:
    return Term(build, build.op("DequantizeLinear", x, scale, zero, axis=axis))


def _like(x: Value, result: Term, scale: Optional, zero: Optional) -> Value:
    return result.op("QuantizeLinear", scale, zero, output_dtype=x.dtype).value


def _channels_first(x: Term, is_last: int) -> Term:
    rank = x.value.rank
    return x.transpose(0, rank - 1, *range(1, rank - 1)) if is_last else x


def _channels_back(x: Term, is_last: int) -> Term:
    return x.transpose(0, *range(2, x.value.rank), 1) if is_last else x


def _define_unary(name: str) -> None:
    @composite(f"microsoft:QLinear{name}")
    def unary(
        build: GraphBuilder,
        x: Value,
        x_scale: Value,
        x_zero_point: Optional = None,
        y_scale: Optional = None,
        y_zero_point: Optional = None,
        **attributes: Any,
    ) -> Value:
        is_last, real = attributes.pop("channels_last", 0), _real(build, x, x_scale, x_zero_point)
        if name == "ReduceMean":
            result = real.op(name, [*attributes.pop("axes", ())], **attributes)
        elif name == "Softmax" and attributes.pop("opset", 13) < 13:
            axis = resolve_axis(attributes.get("axis", -1), x.rank)
            result = (
                real.reshape(*x.shape[:axis], product(x.shape[axis:])).op(name).reshape(*x.shape)
            )
        else:
            result = _channels_back(_channels_first(real, is_last).op(name, **attributes), is_last)
        return _like(x, result, y_scale, y_zero_point)


def _define_binary(name: str) -> None:
    @composite(f"microsoft:QLinear{name}")
    def binary(
        build: GraphBuilder,
        a: Value,
        a_scale: Value,
        a_zero_point: Optional = None,
        b: Optional = None,
        b_scale: Optional = None,
        b_zero_point: Optional = None,
        c_scale: Optional = None,
        c_zero_point: Optional = None,
    ) -> Value:
        result = _real(build, a, a_scale, a_zero_point).op(
            name, _real(build, b, b_scale, b_zero_point)
        )
        return _like(a, result, c_scale, c_zero_point)


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    _define_unary(_name)
_define_binary("Add")
_define_binary("Mul")


def _triples(build: GraphBuilder, inputs: tuple[Value, ...]) -> list[Term]:
    if not inputs or len(inputs) % 3:
        raise ModelError("each input needs its scale and its zero point")
    return [_real(build, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]  # type: ignore[arg-type]


@composite("microsoft:QLinearConcat")
def qlinear_concat(
    build: GraphBuilder, y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int
) -> Value:
    first, *rest = _triples(build, inputs)
    return _like(inputs[0], first.op("Concat", *rest, axis=axis), y_scale, y_zero_point)


@composite("microsoft:QLinearWhere")
def qlinear_where(build: GraphBuilder, condition: Value, *inputs: Value) -> Value:
    chosen = Term(build, condition).op("Where", *_triples(build, inputs[:-2]))
    return _like(inputs[0], chosen, *inputs[-2:])


@composite("microsoft:QLinearConv")
def qlinear_conv(
    build: GraphBuilder, x: Value, *rest: Any, channels_last: int = 0, **window: Any
) -> Value:
    result = _channels_first(Term(build, x), channels_last).op("QLinearConv", *rest, **window)
    return _channels_back(result, channels_last).value


@composite("microsoft:NhwcMaxPool")
def nhwc_max_pool(build: GraphBuilder, x: Value, **window: Any) -> Value:
    return _channels_back(_channels_first(Term(build, x), True).op("MaxPool", **window), True).value


@composite("microsoft:QGemm")
def qgemm(
    build: GraphBuilder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Optional = None,
    y_scale: Optional = None,
    y_zero_point: Optional = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left, right = (
        Term(build, build.transpose(x, (1, 0)) if t else x) for x, t in ((a, transA), (b, transB))
    )
    sums = left.op("MatMulInteger", right, a_zero_point, b_zero_point).add_optional(c)
    scale = Term(build, a_scale) * b_scale * alpha
    if y_scale and y_zero_point:
        return requantized(sums, scale / y_scale, y_zero_point)
    return (sums.cast(F32) * scale).value


@composite("microsoft:MatMulIntegerToFloat")
def matmul_integer_to_float(
    build: GraphBuilder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Optional = None,
    b_zero_point: Optional = None,
    bias: Optional = None,
) -> Value:
    sums = Term(build, a).op("MatMulInteger", b, a_zero_point, b_zero_point).cast(F32)
    scale = per_row(Term(build, a_scale), a) * build.cast(b_scale, F32)
    return (sums * scale).cast(b_scale.dtype).add_optional(bias).value


@composite("microsoft:DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    build: GraphBuilder,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Optional = None,
    bias: Optional = None,
) -> Value:
    levels, scale, zero = build.apply("DynamicQuantizeLinear", [a], {})
    return matmul_integer_to_float(build, levels, b, scale, b_scale, zero, b_zero_point, bias)


@composite("microsoft:DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    build: GraphBuilder, x: Value, weights: Value, recurrence: Value, *rest: Any, **attributes: Any
) -> list[Value]:
    """Only the weights are quantized: activations stay in f32, which is closer to the original."""
    *usual, w_scale, w_zero, r_scale, r_zero = rest

    def restored(matrices: Value, scale: Value, zero: Value) -> Value:
        check_rank(matrices, 3, 3)
        gain, shift = (
            Term(build, v).cast(F32).reshape(matrices.shape[0], 1, -1) for v in (scale, zero)
        )
        return ((Term(build, matrices).cast(F32) - shift) * gain).transpose(0, 2, 1).value

    both = restored(weights, w_scale, w_zero), restored(recurrence, r_scale, r_zero)
    return build.apply("LSTM", [x, *both, *usual], attributes)


@composite("microsoft:QAttention")
def quantized_attention(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Optional = None,
    input_zero_point: Optional = None,
    weight_zero_point: Optional = None,
    past: Optional = None,
    **attributes: Any,
) -> list[Value]:
    zeros = input_zero_point, weight_zero_point
    projected = matmul_integer_to_float(build, x, weights, input_scale, weight_scale, *zeros, bias)
    return packed_attention(Term(build, projected), mask_index, past, None, **attributes)


@composite("microsoft:QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    build: GraphBuilder,
    input_ids: Value,
    segment_ids: Optional = None,
    *rest: Any,
    **attributes: Any,
) -> list[Value]:
    """Five tables and the mask, and then the tables' scales and their zero points."""
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables = (triple[0] and _real(build, *triple).value for triple in triples)
    inputs = [input_ids, segment_ids, *tables, rest[5]]
    return build.apply("microsoft:EmbedLayerNormalization", inputs, attributes)
