"""onnxruntime's fused operators, decomposed so that Emery's own passes can fuse them."""

from collections.abc import Sequence
from typing import Any

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_rank, check_shape
from emery.ops.layout import to_nchw, to_nhwc
from emery.ops.normalization import to_stash_type
from emery.ops.registry import composite
from emery.ops.terms import Term

# Each activation, and the attributes that its parameters stand for.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Clip": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "Celu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _apply_activation(x: Term, name: str, parameters: Sequence[float | None]) -> Value:
    if not name:
        return x.value
    check_choice("activation", name, list(_ACTIVATIONS))
    if name == "Clip":
        return x.op(name, *parameters).value
    pairs = zip(_ACTIVATIONS[name], parameters, strict=False)
    return x.op(name, **{key: number for key, number in pairs if number is not None}).value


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


@composite("microsoft:NhwcConv")
def nhwc_conv(
    build: GraphBuilder, x: Value, weights: Value, bias: Value | None = None, **window: Any
) -> Value:
    """The weights have their input channels last too, whatever the schema says."""
    result = to_nchw(Term(build, x)).op("Conv", to_nchw(Term(build, weights)), bias, **window)
    return to_nhwc(result).value


@composite("microsoft:FusedGemm")
def fused_gemm(
    build: GraphBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **rest: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = [given[key] for key in _ACTIVATIONS.get(activation, ())]
    return _apply_activation(Term(build, a).op("Gemm", b, c, **rest), activation, parameters)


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


@composite("microsoft:ScaledSiLU")
def scaled_silu(
    build: GraphBuilder, x: Value, scale: Value | None = None, *, alpha: float = 1.0
) -> Value:
    wide = to_stash_type(build, x)
    factor = Term(build, scale).reshape().cast(wide.value.dtype) if scale else alpha
    return (wide * factor).op("Swish").cast(x.dtype).value


@composite("microsoft:GatedAdd")
def gated_add(
    build: GraphBuilder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None
) -> Value:
    check_rank(x, 1)
    if gate_weight:
        gate = Term(build, gate).op("MatMul", gate_weight).op("Sigmoid").value
    with build.requirements_for("microsoft:GatedAdd") as context:
        check_shape(context, y, *x.shape)
        check_shape(context, gate, *x.shape[:-1], 1)
    return (Term(build, y) * gate + x).value
