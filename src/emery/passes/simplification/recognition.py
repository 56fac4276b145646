"""Recognize normalizations, Softmax, GELU and SiLU that an exporter has decomposed."""

import math

from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.pattern import Bindings, Pattern, call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.reduction import reduced_axes
from emery.passes.simplification import arg_reductions, interpolation

RULES = Rules([*arg_reductions.RULES, *interpolation.RULES])


def _rms_patterns(x: Pattern) -> tuple[Pattern, ...]:
    """The patterns of x / Sqrt(ReduceMean(x * x) + epsilon)."""
    variance = call("ReduceMean", call("Mul", x, x), "variance_axes", name="variance")
    deviation = call("Sqrt", call("Add", variance, "epsilon"))
    return (
        call("Div", x, deviation),
        call("Mul", x, call("Reciprocal", deviation)),
        call("Mul", x, call("Div", 1.0, deviation)),
    )


_LAYER_NORMS = _rms_patterns(call("Sub", "x", call("ReduceMean", "x", "mean_axes", name="mean")))
_RMS_NORMS = _rms_patterns("x")


def _gelu_patterns(curve: Pattern) -> tuple[Pattern, ...]:
    """The patterns of x * (1 + curve) / 2, with the multiplications in each order."""
    gate = call("Add", curve, 1.0)
    return (
        call("Mul", call("Mul", "x", gate), 0.5),
        call("Mul", call("Mul", "x", 0.5), gate),
        call("Mul", call("Mul", gate, 0.5), "x"),
    )


_CUBES = (
    call("Mul", call("Mul", call("Mul", "x", "x"), "x"), 0.044715),
    call("Mul", call("Mul", call("Mul", "x", 0.044715), "x"), "x"),
)
_TANH_CURVES = [
    call("Tanh", call("Mul", call("Add", "x", c), math.sqrt(2 / math.pi))) for c in _CUBES
]
_GELUS = {
    "none": (
        *_gelu_patterns(call("Erf", call("Div", "x", math.sqrt(2)))),
        *_gelu_patterns(call("Erf", call("Mul", "x", math.sqrt(0.5)))),
    ),
    "tanh": tuple(pattern for curve in _TANH_CURVES for pattern in _gelu_patterns(curve)),
}
_SHIFTED = call("Sub", "x", call("ReduceMax", "x", "max_axes", name="max"))
_EXP = call("Exp", _SHIFTED)
_SUM = call("ReduceSum", _EXP, "sum_axes", name="sum")
_SOFTMAXES = {
    "Softmax": call("Div", _EXP, _SUM),
    "LogSoftmax": call("Sub", _SHIFTED, call("Log", _SUM)),
}
_SILU = call("Mul", "x", call("Sigmoid", "x"))


def _match_any(patterns: tuple[Pattern, ...], node: Node) -> Bindings | None:
    """Find the first match whose constants do not broadcast `x` to another shape."""
    for pattern in patterns:
        found = match(pattern, node.output)
        if found and found["x"].type == node.output.type:
            return found
    return None


def _keepdims_axes(reduced: Value) -> list[int]:
    """The sorted axes of the reduction that computes `reduced`, or none if it lacks keepdims."""
    assert reduced.producer
    x, axes_input = reduced.producer.operands
    attributes = reduced.producer.attributes
    axes = sorted(reduced_axes(x, axes_input, attributes["noop_with_empty_axes"]) or ())
    return axes if attributes["keepdims"] else []


def _first_trailing_axis(reduced: Value) -> int | None:
    """The first axis of a keepdims reduction, if it reduces all the axes from there on."""
    axes = _keepdims_axes(reduced)
    return axes[0] if axes and axes == list(range(axes[0], reduced.rank)) else None


@RULES.on("Div", "Sub")
def recognize_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """Recognize Softmax and LogSoftmax, where s = x - ReduceMax(x).

    Exp(s) / ReduceSum(Exp(s)) -> Softmax(x)
    s - Log(ReduceSum(Exp(s))) -> LogSoftmax(x)
    """
    for name, pattern in _SOFTMAXES.items():
        found = _match_any((pattern,), node)
        axes = _keepdims_axes(found["max"]) if found else []
        if found and len(axes) == 1 and axes == _keepdims_axes(found["sum"]):
            return rewriter.op(name, found["x"], axis=axes[0])
    return None


@RULES.on("Div", "Mul")
def recognize_layer_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    """(x - mean) / Sqrt(variance + epsilon) -> LayerNormalization(x, 1)."""
    found = _match_any(_LAYER_NORMS, node)
    if not found or found["x"].dtype != F32 or found["epsilon"].scalar is None:
        return None
    axis = _first_trailing_axis(found["mean"])
    if axis is None or axis != _first_trailing_axis(found["variance"]):
        return None
    one, epsilon = rewriter.constant(1, F32), found["epsilon"].scalar
    return rewriter.op("LayerNormalization", found["x"], one, axis=axis, epsilon=epsilon)


@RULES.on("Div", "Mul")
def recognize_rms_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    """x / Sqrt(ReduceMean(x * x) + epsilon) -> RMSNorm(x)."""
    found = _match_any(_RMS_NORMS, node)
    if not found or found["x"].dtype != F32 or found["epsilon"].scalar is None:
        return None
    if (axis := _first_trailing_axis(found["variance"])) is None:
        return None
    return rewriter.op("RMSNorm", found["x"], axis=axis, epsilon=found["epsilon"].scalar)


@RULES.on("Mul", "Add")
def fold_into_layer_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    """Fold a constant scale or bias into the LayerNormalization before it.

    LayerNormalization(x, 1) * s -> LayerNormalization(x, s)
    LayerNormalization(x, s) + b -> LayerNormalization(x, s, b)
    """
    for normalized, other in (node.operands, node.operands[::-1]):
        norm = normalized.producer
        if not norm or norm.op.name != "LayerNormalization" or len(norm.inputs) > 2:
            continue
        if not other.is_constant or normalized.type != node.output.type:
            continue
        x, scale = norm.operands
        if rewriter.has_one_use(normalized) and node.op.name == "Add":
            return rewriter.op("LayerNormalization", x, scale, other, **norm.attributes)
        if rewriter.has_one_use(normalized) and scale.scalar == 1:
            return rewriter.op("LayerNormalization", x, other, **norm.attributes)
    return None


@RULES.on("Mul")
def recognize_gelu(rewriter: Rewriter, node: Node) -> Value | None:
    """x * (1 + Erf(x / sqrt(2))) / 2 -> Gelu(x), and likewise for the tanh approximation."""
    for approximate, patterns in _GELUS.items():
        if found := _match_any(patterns, node):
            return rewriter.op("Gelu", found["x"], approximate=approximate)
    return None


@RULES.on("Mul")
def recognize_silu(rewriter: Rewriter, node: Node) -> Value | None:
    """x * Sigmoid(x) -> Swish(x)."""
    found = _match_any((_SILU,), node)
    return rewriter.op("Swish", found["x"]) if found else None
