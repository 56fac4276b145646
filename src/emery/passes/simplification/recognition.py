"""Find normalizations, Softmax, GELU and SiLU where they are spelled in small operators."""

import math

from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.pattern import Bindings, Pattern, call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.reduction import reduced_axes

RULES = Rules()


def _divided_by_rms(x: Pattern) -> tuple[Pattern, ...]:
    variance = call("ReduceMean", call("Mul", x, x), "variance_axes", name="variance")
    deviation = call("Sqrt", call("Add", variance, "epsilon"))
    return (
        call("Div", x, deviation),
        call("Mul", x, call("Reciprocal", deviation)),
        call("Mul", x, call("Div", 1.0, deviation)),
    )


_STANDARDIZED = _divided_by_rms(call("Sub", "x", call("ReduceMean", "x", "mean_axes", name="mean")))
_DIVIDED_BY_RMS = _divided_by_rms("x")


def _halved_products(curve: Pattern) -> tuple[Pattern, ...]:
    """x * (1 + curve) / 2, in each order."""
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
        *_halved_products(call("Erf", call("Div", "x", math.sqrt(2)))),
        *_halved_products(call("Erf", call("Mul", "x", math.sqrt(0.5)))),
    ),
    "tanh": tuple(pattern for curve in _TANH_CURVES for pattern in _halved_products(curve)),
}
_SHIFTED = call("Sub", "x", call("ReduceMax", "x", "peak_axes", name="peak"))
_POWERS = call("Exp", _SHIFTED)
_TOTAL = call("ReduceSum", _POWERS, "total_axes", name="total")
_SOFTMAXES = {
    "Softmax": call("Div", _POWERS, _TOTAL),
    "LogSoftmax": call("Sub", _SHIFTED, call("Log", _TOTAL)),
}
_SILU = call("Mul", "x", call("Sigmoid", "x"))


def _find(patterns: tuple[Pattern, ...], node: Node) -> Bindings | None:
    """A match whose constants do not broadcast `x` to another shape."""
    for pattern in patterns:
        found = match(pattern, node.output)
        if found and found["x"].type == node.output.type:
            return found
    return None


def _kept_axes(reduced: Value) -> list[int]:
    """The axes of a reduction that keeps them, and otherwise none."""
    assert reduced.producer
    x, listed = reduced.producer.operands
    attributes = reduced.producer.attributes
    axes = sorted(reduced_axes(x, listed, attributes["noop_with_empty_axes"]) or ())
    return axes if attributes["keepdims"] else []


def _trailing_axes(reduced: Value) -> int | None:
    """The first axis of a reduction that keeps its axes and runs on to the last one."""
    axes = _kept_axes(reduced)
    return axes[0] if axes and axes == list(range(axes[0], reduced.rank)) else None


@RULES.on("Div", "Sub")
def recognize_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    for name, pattern in _SOFTMAXES.items():
        found = _find((pattern,), node)
        axes = _kept_axes(found["peak"]) if found else []
        if found and len(axes) == 1 and axes == _kept_axes(found["total"]):
            return rewriter.op(name, found["x"], axis=axes[0])
    return None


@RULES.on("Div", "Mul")
def recognize_layer_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    found = _find(_STANDARDIZED, node)
    if not found or found["x"].dtype != F32 or found["epsilon"].scalar is None:
        return None
    axis = _trailing_axes(found["mean"])
    if axis is None or axis != _trailing_axes(found["variance"]):
        return None
    one, epsilon = rewriter.constant(1, F32), found["epsilon"].scalar
    return rewriter.op("LayerNormalization", found["x"], one, axis=axis, epsilon=epsilon)


@RULES.on("Div", "Mul")
def recognize_rms_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    found = _find(_DIVIDED_BY_RMS, node)
    if not found or found["x"].dtype != F32 or found["epsilon"].scalar is None:
        return None
    if (axis := _trailing_axes(found["variance"])) is None:
        return None
    return rewriter.op("RMSNorm", found["x"], axis=axis, epsilon=found["epsilon"].scalar)


@RULES.on("Mul", "Add")
def absorb_scale_and_bias(rewriter: Rewriter, node: Node) -> Value | None:
    for normal, other in (node.operands, node.operands[::-1]):
        norm = normal.producer
        if not norm or norm.op.name != "LayerNormalization" or len(norm.inputs) > 2:
            continue
        if not other.is_constant or normal.type != node.output.type:
            continue
        x, scale = norm.operands
        if rewriter.has_one_use(normal) and node.op.name == "Add":
            return rewriter.op("LayerNormalization", x, scale, other, **norm.attributes)
        if rewriter.has_one_use(normal) and scale.scalar == 1:
            return rewriter.op("LayerNormalization", x, other, **norm.attributes)
    return None


@RULES.on("Mul")
def recognize_gelu(rewriter: Rewriter, node: Node) -> Value | None:
    for approximate, patterns in _GELUS.items():
        if found := _find(patterns, node):
            return rewriter.op("Gelu", found["x"], approximate=approximate)
    return None


@RULES.on("Mul")
def recognize_silu(rewriter: Rewriter, node: Node) -> Value | None:
    found = _find((_SILU,), node)
    return rewriter.op("Swish", found["x"]) if found else None
