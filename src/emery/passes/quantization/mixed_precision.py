"""Trade accuracy for speed, as `precision` asks. The graph has its channels last by now."""

import functools
import math
from collections.abc import Container

import numpy as np

from emery.base import tuning
from emery.base.dtypes import F32, I8, U8, dtype_named
from emery.ir.graph import Graph, Node, Value
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, rewrite
from emery.ops.terms import Term
from emery.passes.quantization.integer_ops import less_zero_point
from emery.passes.quantization.requantization import as_levels

_LONGEST_BYTE_SUM = 2**31 // (255 * 127)
_LEAST_SPAN = 1e-30

_CONV, _MIXED_CONV = "ConvNHWC", "LowPrecisionConvNHWC"
_KEEPING_SIGNS = ("MaxPoolNHWC", "Transpose", "Reshape")


def _stored_weights(node: Node) -> np.ndarray | None:
    """Those of a product of floats that is large enough to gain."""
    if node.op.name not in (_CONV, "MatMul", "LowPrecisionMatMul") or node.operands[0].dtype != F32:
        return None
    weights = node.operands[1].array
    if weights is None or weights.ndim < 2:
        return None
    depth, columns = weights.shape[-2:]
    if node.op.name == _CONV:
        depth, columns = math.prod(weights.shape[1:]), len(weights) // node.attributes["group"]
    return (
        weights
        if depth >= tuning.MIN_LOW_PRECISION_K and columns >= tuning.MIN_LOW_PRECISION_N
        else None
    )


def _multiplied(node: Node, x: Term, weights: np.ndarray, fill: Value | None = None) -> Term:
    if node.op.name == _CONV:
        return x.op(_MIXED_CONV, x.build.constant(weights), fill, **node.attributes)
    return x.op("LowPrecisionMatMul", x.build.constant(weights))


def _takes_bf16(node: Node, weights: np.ndarray) -> bool:
    """Factors come in pairs. An image's odd channel gets a partner of zeros."""
    if node.op.name != _CONV:
        return weights.shape[-2] % 2 == 0
    return weights.shape[1] % 2 == 0 or (node.attributes["group"] == 1 and weights.shape[1] > 1)


def in_bf16(graph: Graph, kept_in_f32: Container[Node]) -> None:
    users, outputs = graph.users(), set(graph.outputs.values())
    chosen = {
        node: weights
        for node in graph.nodes
        if (weights := _stored_weights(node)) is not None
        and _takes_bf16(node, weights)
        and node not in kept_in_f32
    }

    @functools.cache
    def is_stored_once(x: Value) -> bool:
        """An image that only feeds convolutions and residuals needs no copy in f32."""
        readers = [user for user in users[x] if user.op.name != "Add"]
        return x not in outputs and all(r in chosen and r.op.name == _CONV for r in readers)

    # Values are replaced on the way, so these are known by their readers.
    image_readers = {node for node in chosen if is_stored_once(node.operands[0])}
    rounded: dict[Value, Value] = {}
    residuals: dict[Value, Value] = {}

    def convert(build: Rewriter, node: Node) -> Value | None:
        x = node.operands[0]
        if node.op.name == "Add" and not residuals.keys().isdisjoint(node.operands):
            return build.op("Add", *(build.cast(residuals.get(v, v), F32) for v in node.operands))
        if (weights := chosen.get(node)) is None:
            return None
        if x not in rounded:
            rounded[x] = build.op("ToBf16", x)
        if node in image_readers:
            residuals[x] = rounded[x]
        left = Term(build, rounded[x])
        if node.op.name == _CONV and weights.shape[1] % 2:
            left = left.op("Pad", [0, 1], None, [-1])
            weights = np.concatenate([weights, np.zeros_like(weights[:, :1])], 1)
        sums = _multiplied(node, left, weights.astype(dtype_named("bf16")))
        return sums.add_optional(node.optional_input(2)).value

    rewrite(graph, [convert])


def in_int8(graph: Graph) -> None:
    quantized: dict[tuple[Value, bool], tuple[Term, Term, Term]] = {}

    def convert(build: Rewriter, node: Node) -> Value | None:
        weights, is_conv = _stored_weights(node), node.op.name == _CONV
        if weights is None or not np.isfinite(weights := weights.astype(F32, copy=False)).all():
            return None
        axes = tuple(range(1, weights.ndim)) if is_conv else (-2,)
        peaks = np.abs(weights).max(axes, keepdims=True)
        if weights.size // peaks.size > _LONGEST_BYTE_SUM:
            return None
        steps = np.maximum(peaks, _LEAST_SPAN) / 127
        levels = np.rint(weights / steps).astype(I8)
        x = node.operands[0]
        spans_rows = is_conv and not _is_wide_and_pointwise(node, weights)
        if (x, spans_rows) not in quantized:
            quantized[x, spans_rows] = (_by_image if spans_rows else _by_row)(Term(build, x))
        left, scale, zero = quantized[x, spans_rows]

        def per_column(numbers: np.ndarray) -> Value:
            return build.constant(
                numbers.ravel() if is_conv else numbers if x.rank > 1 else numbers.squeeze(-2)
            )

        sums = _multiplied(node, left, levels, zero.cast(U8).value if spans_rows else None)
        sums = less_zero_point(sums, zero, levels, axes, per_column)
        return (
            (sums.cast(F32) * per_column(steps) * scale).add_optional(node.optional_input(2)).value
        )

    rewrite(graph, [convert])


def _is_wide_and_pointwise(conv: Node, weights: np.ndarray) -> bool:
    """Then a scale for each pixel is right, and there is enough work in a pixel to pay for it."""
    pads, strides = (conv.attributes[name] or () for name in ("pads", "strides"))
    is_pointwise = not any(pads) and {*strides, *weights.shape[2:]} == {1}
    return is_pointwise and weights.size >= tuning.MIN_WEIGHTS_FOR_PER_PIXEL_SCALE


def _range_of(x: Term, kept: int) -> tuple[Term, Term]:
    ends, shape = x.op("MinMax", kept=kept), (*x.shape[:kept], *[1] * (x.value.rank - kept))
    return ends.select(0, -1).reshape(*shape), ends.select(1, -1).reshape(*shape)


def _by_row(x: Term) -> tuple[Term, Term, Term]:
    """Levels, scales and zero points. No row's result depends on another row."""
    low, high = _range_of(x, x.value.rank - 1)
    scale = (high - low).op("Max", _LEAST_SPAN) / 255
    zero = (-low / scale).op("Round")
    return as_levels(x * (1 / scale), zero, U8), scale, zero


def _by_image(x: Term) -> tuple[Term, Term, Term]:
    """The padding holds the zero point, which is therefore the same for all images."""
    (low, high), is_signed = _range_of(x, 1), not _is_never_negative(x.value)
    scale = high.op("Max", -low).op("Max", _LEAST_SPAN) / (127 if is_signed else 255)
    zero = Term(x.build, x.build.constant(128 * is_signed, F32))
    return as_levels(x * (1 / scale), zero, U8), scale, zero


def _is_never_negative(x: Value) -> bool:
    node = producer_skipping(x, lambda node: node.op.name in _KEEPING_SIGNS)
    if node and node.op.name == "Clip" and node.optional_input(1):
        bounds = [bound.scalar for bound in node.operands[1:]]
        return all(bound is not None and bound >= 0 for bound in bounds)
    return node is not None and node.op.name in ("Relu", "Sigmoid")
