"""Requantization: lower QuantizeLinear and DequantizeLinear to cheap elementwise operators.

After an integer GEMM or convolution, the i32 accumulators are scaled, rounded and saturated to the
next layer's int8. Here the scales of that chain are merged, and fusion then makes it the epilogue.
"""

from collections.abc import Sequence

import numpy as np

from emery.base.dtypes import F32, I32, INTEGERS, ROUNDING_MAGIC, integer_range
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, Rule, on, rewrite
from emery.ops.terms import Term

# Adding ROUNDING_MAGIC to a float leaves the rounded integer plus this number in its bits.
_MAGIC_BITS = int(F32.type(ROUNDING_MAGIC).view(I32))
# Beyond any quantized value, yet small enough for ROUNDING_MAGIC to work.
_MAX_ROUNDED = 2.0**20
_MAX_FOLD_DEPTH = 4  # The nodes that an inverse scale is folded back through.
_MAX_INVERSE_SCALE = 1e37  # Both it and its reciprocal are normal f32 numbers.


def _has_kernel(node: Node, floats: Value, quantized: Value) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear is between f32 and integers, without blocks."""
    is_unblocked_f32 = (
        floats.dtype == node.operands[1].dtype == F32 and not node.attributes["block_size"]
    )
    return is_unblocked_f32 and quantized.dtype in INTEGERS


def _is_lowerable_quantize(node: Node | None) -> bool:
    """Whether the node is a QuantizeLinear that this module lowers: to at most 16 bits."""
    if not node or node.op.name != "QuantizeLinear" or node.attributes["precision"] is not None:
        return False
    return _has_kernel(node, node.operands[0], node.output) and node.output.dtype.itemsize <= 2


def _qparams(rewriter: Rewriter, node: Node) -> tuple[Term, Term]:
    """The node's scale and zero point, in f32 and shaped to broadcast along their axis."""
    x, scale, zero_point = node.operands[0], node.operands[1], node.optional_input(2)
    shape = (
        ()
        if scale.size == 1
        else (scale.size, *[1] * (x.rank - 1 - node.attributes["axis"] % x.rank))
    )
    zero_term = (
        Term(rewriter, zero_point).cast(F32).reshape(*shape)
        if zero_point
        else Term(rewriter, rewriter.constant(0, F32))
    )
    return Term(rewriter, scale).reshape(*shape), zero_term


def _divide_by_scale(rewriter: Rewriter, x: Value, scale: Term) -> Term:
    """Build `x / scale`, as a multiplication by the inverse scale if `x` is a computed value.

    Such a value already has a larger rounding error than the multiplication adds.
    """
    known = scale.value.array
    if not producer_skipping(
        x, lambda node: Trait.VIEW in node.op.traits or node.op.name == "Cast"
    ):
        return Term(rewriter, x) / scale
    if known is None:
        return Term(rewriter, x) * (1 / scale).op("Clip", -_MAX_INVERSE_SCALE, _MAX_INVERSE_SCALE)
    if not ((known > 1 / _MAX_INVERSE_SCALE) & (known < _MAX_INVERSE_SCALE)).all():
        return Term(rewriter, x) / scale
    inverse_scale = scale.op("Reciprocal")
    return (
        inverse_scale * x
        if inverse_scale.value.rank
        else _fold_scale(rewriter, x, inverse_scale, _MAX_FOLD_DEPTH)
    )


def _fold_scale(rewriter: Rewriter, x: Value, inverse_scale: Term, depth: int) -> Term:
    """Multiply `x` by a positive scalar, folding that into the constants that produce `x`."""
    node = x.producer if depth and rewriter.has_one_use(x) else None
    name, operands = (node.op.name, node.operands) if node else ("", [])
    if node and name == "Mul" and operands[1].array is not None:
        return Term(rewriter, operands[0]) * (inverse_scale * operands[1])
    if node and name in ("Relu", "Clip") and all(bound.array is not None for bound in operands[1:]):
        bounds = (bound and inverse_scale * bound for bound in node.inputs[1:])
        return _fold_scale(rewriter, operands[0], inverse_scale, depth - 1).op(name, *bounds)
    if name == "Add" and all(map(_absorbs_scale, operands)):
        first, second = (_fold_scale(rewriter, part, inverse_scale, depth - 1) for part in operands)
        return first + second
    return Term(rewriter, x) * inverse_scale


def _absorbs_scale(x: Value) -> bool:
    """Whether a constant factor folds into `x`: it is a constant, or a Mul by a constant."""
    node = x.producer
    return x.array is not None or bool(
        node and node.op.name == "Mul" and node.operands[1].array is not None
    )


def _clip(scaled: Term, zero_point: float, dtype: np.dtype) -> Term:
    """Clip to what fits `dtype` once the zero point is added, absorbing a preceding Relu."""
    low, high = (limit - zero_point for limit in integer_range(dtype))
    node = scaled.value.producer
    if node and node.op.name == "Relu":
        scaled, low = Term(scaled.build, node.operands[0]), max(low, 0)
    return scaled.op("Clip", low, high)


def round_and_saturate(scaled: Term, zero_point: Term, dtype: np.dtype) -> Term:
    """Round to even, add the zero point and saturate to `dtype`. NaN gives an arbitrary value."""
    if (known := zero_point.value.scalar) is None:
        rounded = scaled.op("Clip", -_MAX_ROUNDED, _MAX_ROUNDED) + ROUNDING_MAGIC
        quantized = rounded.op("BitCast", to=I32) + (zero_point.cast(I32) - _MAGIC_BITS)
        return quantized.op("Clip", *integer_range(dtype)).cast(dtype)
    # An odd zero point would change which way a tie goes, and so is added afterwards.
    odd = int(known) % 2
    shifted = _clip(scaled, known, dtype) + (ROUNDING_MAGIC + known - odd)
    return (shifted.op("BitCast", to=I32) + odd).cast(dtype)


@on("QuantizeLinear")
def lower_quantize(rewriter: Rewriter, node: Node) -> Value | None:
    """QuantizeLinear(x) -> saturate(round(x / scale) + zero_point)."""
    if not _is_lowerable_quantize(node):
        return None
    scale, zero_point = _qparams(rewriter, node)
    scaled = _divide_by_scale(rewriter, node.operands[0], scale)
    return round_and_saturate(scaled, zero_point, node.output.dtype).value


def lower_fake_quantize(rewriter: Rewriter, node: Node) -> Value | None:
    """Keep fake quantization in f32, if nothing else uses the quantized tensor.

    DequantizeLinear(QuantizeLinear(x)) -> Round(Clip(x / scale)) * scale
    """
    quantized = node.operands[0]
    producer = quantized.producer
    if not producer or not _is_lowerable_quantize(producer):
        return None
    quantize_scale, zero_point = _qparams(rewriter, producer)
    dequantize_scale, dequantize_zero_point = _qparams(rewriter, node)
    known = zero_point.value.scalar
    if (
        known is None
        or known != dequantize_zero_point.value.scalar
        or not rewriter.has_one_use(quantized)
    ):
        return None
    if not _has_kernel(node, node.output, quantized):
        return None
    scaled = _clip(
        _divide_by_scale(rewriter, producer.operands[0], quantize_scale), known, quantized.dtype
    )
    return (scaled.op("Round") * dequantize_scale).value


@on("DequantizeLinear")
def lower_dequantize(rewriter: Rewriter, node: Node) -> Value | None:
    """DequantizeLinear(x) -> (Cast(x) - zero_point) * scale."""
    if not _has_kernel(node, node.output, node.operands[0]):
        return None
    scale, zero_point = _qparams(rewriter, node)
    quantized = Term(rewriter, node.operands[0]).cast(F32)
    return ((quantized if zero_point.value.scalar == 0 else quantized - zero_point) * scale).value


def lower_qdq(graph: Graph, cleanup_rules: Sequence[Rule]) -> None:
    """Lower the graph's DequantizeLinear and then its QuantizeLinear nodes, with cleanup rules."""
    users = graph.users()

    def is_fake_quantized(x: Value) -> bool:
        """Whether `x` is dequantized from a QuantizeLinear that has no other consumer."""
        quantized = (
            x.producer.operands[0]
            if x.producer and x.producer.op.name == "DequantizeLinear"
            else None
        )
        return bool(
            quantized and _is_lowerable_quantize(quantized.producer) and len(users[quantized]) == 1
        )

    # Of two results that are added, one must go through memory, and is smallest if quantized.
    materialized = {
        node.operands[0]
        for node in graph.nodes
        if node.op.name == "Add" and all(map(is_fake_quantized, node.operands))
    }

    @on("DequantizeLinear")
    def lower_unless_materialized(rewriter: Rewriter, node: Node) -> Value | None:
        return None if node.output in materialized else lower_fake_quantize(rewriter, node)

    rewrite(graph, (*cleanup_rules, lower_unless_materialized, lower_dequantize))
    rewrite(graph, (*cleanup_rules, lower_quantize))
