"""onnxruntime's fused operators, decomposed so that Emery's own passes can fuse them."""

from collections.abc import Sequence
from typing import Any

from emery.base.dtypes import I32
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_rank
from emery.ops.normalization import inverse_root_mean_square, layer_statistics, to_stash_type
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

# Each activation, and the attributes that its parameters stand for.
_ACTIVATIONS = {
    "": (),
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Clip": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _apply_activation(x: Term, name: str, parameters: Sequence[float]) -> Value:
    check_choice("activation", name, list(_ACTIVATIONS))
    if name == "Clip":
        return x.op(name, *parameters).value
    return x.op(name or "Identity", **dict(zip(_ACTIVATIONS[name], parameters, strict=False))).value


@composite("microsoft:FusedConv")
def fused_conv(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    result = Term(build, x).op("Conv", weights, bias, **window).add_optional(residual)
    return _apply_activation(result, activation, activation_params)


@composite("microsoft:FusedGemm")
def fused_gemm(
    build: GraphBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    **rest: Any,
) -> Value:
    given = {key: rest.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    check_choice("activation", activation, list(_ACTIVATIONS))
    attributes = {key: given[key] for key in _ACTIVATIONS[activation] if given[key] is not None}
    return Term(build, a).op("Gemm", b, c, **rest).op(activation or "Identity", **attributes).value


@composite("microsoft:TransposeMatMul")
@composite("microsoft:FusedMatMul")
def fused_matmul(
    build: GraphBuilder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def transpose_operand(x: Value, trans: int, trans_batch: int) -> Term:
        """Apply an operand's `transBatch` and then its `trans` attribute."""
        order = [*range(x.rank)]
        if trans_batch and x.rank > 2:
            order = [*order[1:-1], 0, order[-1]]
        return Term(build, x).transpose(*order[:-2], *order[-2:][:: -1 if trans else 1])

    return (
        transpose_operand(a, transA, transBatchA)
        @ transpose_operand(b, transB, transBatchB)
        * alpha
    ).value


@composite("microsoft:Gelu")
def gelu(build: GraphBuilder, x: Value) -> Value:
    return build.op("Gelu", x)


@composite("microsoft:BiasGelu")
def bias_gelu(build: GraphBuilder, x: Value, bias: Value) -> Value:
    return (Term(build, x) + bias).op("Gelu").value


@composite("microsoft:FastGelu")
def fast_gelu(build: GraphBuilder, x: Value, bias: Value | None = None) -> Value:
    return Term(build, x).add_optional(bias).op("Gelu", approximate="tanh").value


@composite("microsoft:GemmFastGelu")
def gemm_fast_gelu(
    build: GraphBuilder, x: Value, weights: Value, bias: Value | None = None
) -> Value:
    return fast_gelu(build, build.op("MatMul", x, weights), bias)


@composite("microsoft:QuickGelu")
def quick_gelu(build: GraphBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return build.op("Swish", x, alpha=alpha)


@composite("microsoft:BiasSplitGelu")
def bias_split_gelu(build: GraphBuilder, x: Value, bias: Value) -> Value:
    linear, gate = build.apply("Split", [build.op("Add", x, bias)], {"axis": -1, "num_outputs": 2})
    return build.op("GeGLU", gate, linear)


@composite("microsoft:BiasAdd")
def bias_add(build: GraphBuilder, x: Value, bias: Value, skip: Value) -> Value:
    return build.op("Sum", x, bias, skip)


@composite("microsoft:SkipLayerNormalization")
def skip_layer_normalization(
    build: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = Term(build, x).add_optional(bias) + skip
    result = total.op("LayerNormalization", gamma, beta, epsilon=epsilon)
    return [
        result.value,
        *layer_statistics(to_stash_type(build, total.value), -1, epsilon),
        total.value,
    ]


@composite("microsoft:SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    build: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = Term(build, x).add_optional(bias) + skip
    inverse = inverse_root_mean_square(to_stash_type(build, total.value), -1, epsilon).value
    result = total.op("RMSNormalization", gamma, epsilon=epsilon)
    return [result.value, build.full(0, inverse.dtype, inverse.shape), inverse, total.value]


@composite("microsoft:EmbedLayerNormalization")
def embed_layer_normalization(
    build: GraphBuilder,
    input_ids: Value,
    segment_ids: Value | None = None,
    word_embedding: Value | None = None,
    position_embedding: Value | None = None,
    segment_embedding: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    check_rank(input_ids, 2, 2)
    batch, length = input_ids.shape
    total = Term(build, build.op("Gather", word_embedding, input_ids))
    total += build.op("Gather", position_embedding, position_ids or arange(build, length).value)
    total = total.add_optional(segment_ids and build.op("Gather", segment_embedding, segment_ids))
    if mask:
        lengths = Term(build, mask).equals(1).cast(I32).op("ReduceSum", [1], keepdims=0).value
    else:
        lengths = build.full(0, I32, [batch])
    return [
        total.op("LayerNormalization", gamma, beta, epsilon=epsilon).value,
        lengths,
        total.value,
    ]


def _define_alias(name: str) -> None:
    """Register a contrib operator as an alias of the ONNX operator of the same name.

    onnxruntime had these before ONNX did, or supported more dtypes for them.
    """

    @composite(f"microsoft:{name}")
    def alias(build: GraphBuilder, *inputs: Any, **attributes: Any) -> list[Value]:
        return build.apply(name, inputs, attributes)


for _name in ("QuantizeLinear", "DequantizeLinear", "Trilu", "GridSample", "GatherND"):
    _define_alias(_name)
