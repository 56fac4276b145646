"""Spell compound operators in the few that have kernels, where fusion can put them together."""

from collections.abc import Callable

from emery.base import dim
from emery.base.dim import Size, product
from emery.base.dtypes import F32, F64
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules, on
from emery.ops.movement import pad_amounts
from emery.ops.terms import Term, arange

RULES = Rules()


def _gemm(build: Rewriter, node: Node) -> Value:
    a, b, *bias = node.operands
    attributes = node.attributes
    if attributes["transA"] and a.rank > 1:
        a = build.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2))
    b = build.transpose(b, (1, 0)) if attributes["transB"] else b
    result = build.op("Mul", build.op("MatMul", a, b), build.constant(attributes["alpha"], F32))
    if not bias or attributes["beta"] == 0:
        return result
    return build.op("Add", result, build.op("Mul", *bias, build.constant(attributes["beta"], F32)))


def _scale_channels(build: Rewriter, x: Value, scale: Value, shift: Value) -> Value:
    shape = (x.shape[1], *[1] * (x.rank - 2))
    scale, shift = (build.reshape(build.op("Cast", v, to=F32), shape) for v in (scale, shift))
    return build.op("Add", build.op("Mul", x, scale), shift)


def _batch_normalization(build: Rewriter, node: Node) -> Value:
    x, *statistics = node.operands
    # Stored statistics fold away, so they can afford double precision.
    dtype = F64 if all(value.is_constant for value in statistics) else F32
    gain, bias, mean, variance = (build.op("Cast", value, to=dtype) for value in statistics)
    epsilon = build.constant(node.attributes["epsilon"], dtype)
    scale = build.op("Div", gain, build.op("Sqrt", build.op("Add", variance, epsilon)))
    return _scale_channels(build, x, scale, build.op("Sub", bias, build.op("Mul", mean, scale)))


def _instance_normalization(build: Rewriter, node: Node) -> Value:
    x, scale, bias = node.operands
    planes = build.reshape(x, (*x.shape[:2], product(x.shape[2:])))
    normal = build.op("LayerNormalization", planes, build.constant(1, F32), **node.attributes)
    normal = build.reshape(normal, x.shape)
    # PyTorch exports GroupNorm through an InstanceNormalization that neither scales nor shifts.
    is_plain = all(v.array is not None and (v.array == n).all() for v, n in ((scale, 1), (bias, 0)))
    return normal if is_plain else _scale_channels(build, normal, scale, bias)


def _local_response_normalization(build: Rewriter, node: Node) -> Value:
    x, size = node.operands[0], node.attributes["size"]
    # The channels become the one spatial axis of an average.
    squares = build.reshape(build.op("Mul", x, x), (*x.shape[:2], product(x.shape[2:])))
    pads = ((size - 1) // 2, size // 2)
    mean = build.op(
        "AveragePoolNHWC", squares, kernel_shape=(size,), pads=pads, count_include_pad=1
    )
    alpha, beta, bias = (build.constant(node.attributes[k], F32) for k in ("alpha", "beta", "bias"))
    energy = build.op("Add", build.op("Mul", build.reshape(mean, x.shape), alpha), bias)
    return build.op("Div", x, build.op("Pow", energy, beta))


def _global_pool(build: Rewriter, node: Node) -> Value:
    x = node.operands[0]
    name = "ReduceMax" if node.op.name == "GlobalMaxPool" else "ReduceMean"
    return build.op(name, x, build.sizes(range(2, x.rank)))


def _norm(build: Rewriter, node: Node) -> Value:
    x, *axes = node.operands
    terms = build.op("Abs", x) if node.op.name == "ReduceL1" else build.op("Mul", x, x)
    total = build.op("ReduceSum", terms, *axes, **node.attributes)
    return build.op("Sqrt", total) if node.op.name == "ReduceL2" else total


def _log_sum(build: Rewriter, node: Node) -> Value:
    return build.op("Log", build.op("ReduceSum", *node.operands, **node.attributes))


def _log_sum_exp(build: Rewriter, node: Node) -> Value:
    (x, *axes), attributes = node.operands, node.attributes | {"keepdims": 1}
    peak = Term(build, x).op("ReduceMax", *axes, **attributes)
    peak = peak.op("IsInf").where(0, peak)
    total = (Term(build, x) - peak).op("Exp").op("ReduceSum", *axes, **attributes)
    return (total.op("Log") + peak).reshape(*node.output.shape).value


_DECOMPOSITIONS: dict[str, Callable[[Rewriter, Node], Value]] = {
    "Gemm": _gemm,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "LRN": _local_response_normalization,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "ReduceL1": _norm,
    "ReduceL2": _norm,
    "ReduceSumSquare": _norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


@RULES.on(*_DECOMPOSITIONS)
def decompose(rewriter: Rewriter, node: Node) -> Value | None:
    # Other dtypes have no kernels to gain, and would round between the parts.
    if node.output.dtype != F32:
        return None
    return _DECOMPOSITIONS[node.op.name](rewriter, node)


@RULES.on("Pad")
def decompose_padding(rewriter: Rewriter, node: Node) -> Value | None:
    """Margins that repeat the data are gathered from it."""
    mode = node.attributes["mode"]
    margins = mode != "constant" and pad_amounts(
        node.operands[0], node.operands[1], node.optional_input(3)
    )
    if not margins or any(dim.bounds(side)[0] < 0 for margin in margins for side in margin):
        return None
    x = Term(rewriter, node.operands[0])
    for axis, (before, after) in enumerate(margins):
        size = x.shape[axis]
        sides = [
            [
                x.op(
                    "Gather",
                    _repeated(arange(rewriter, n) + rewriter.size(first), size, mode),
                    axis=axis,
                )
            ]
            * (n != 0)
            for first, n in ((-before, before), (size, after))
        ]
        x = x.op_on("Concat", *sides[0], x, *sides[1], axis=axis)
    return x.value


def _repeated(places: Term, size: Size, mode: str) -> Term:
    """For places beyond either end of an axis, those that they repeat."""
    last = places.build.size(size - 1)
    if mode == "edge":
        return places.op("Min", last).op("Max", 0)
    period = places.build.size(dim.maximum(size if mode == "wrap" else 2 * size - 2, 1))
    within = places.op("Mod", period)
    return within if mode == "wrap" else within.op("Min", within.op_on("Sub", period, within))


decompose_gemm = on("Gemm")(decompose)

DECOMPOSED = (*_DECOMPOSITIONS, "QuantizeLinear", "DequantizeLinear")
