"""Run f32 GEMMs and convolutions in bf16 or int8, as the `precision` option asks.

These passes run after the others, so convolutions are already NHWC.
"""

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
from emery.passes.quantization.integer_ops import OutputChannels, subtract_zero_point
from emery.passes.quantization.requantization import round_and_saturate

_MAX_INT8_K = 2**31 // (255 * 127)  # A larger K could overflow the i32 accumulators.
_MIN_RANGE = 1e-30  # Keeps the scale of an all-zero tensor positive.

_CONV, _LOW_PRECISION_CONV = "ConvNHWC", "LowPrecisionConvNHWC"
_SIGN_PRESERVING = ("MaxPoolNHWC", "Transpose", "Reshape")


def _eligible_weights(node: Node) -> np.ndarray | None:
    """The constant weights of an f32 GEMM or convolution that is large enough to benefit."""
    if node.op.name not in (_CONV, "MatMul", "LowPrecisionMatMul") or node.operands[0].dtype != F32:
        return None
    weights = node.operands[1].array
    if weights is None or weights.ndim < 2 or not weights.size:
        return None
    k, n = weights.shape[-2:]
    if node.op.name == _CONV:
        k, n = math.prod(weights.shape[1:]), len(weights) // node.attributes["group"]
    return weights if k >= tuning.MIN_LOW_PRECISION_K and n >= tuning.MIN_LOW_PRECISION_N else None


def _multiply(node: Node, x: Term, weights: np.ndarray, fill: Value | None = None) -> Term:
    """Build the node's low-precision counterpart, without bias. `fill` pads a convolution."""
    if node.op.name == _CONV:
        return x.op(_LOW_PRECISION_CONV, x.build.constant(weights), fill, **node.attributes)
    return x.op("LowPrecisionMatMul", x.build.constant(weights))


def _supports_bf16(node: Node, weights: np.ndarray) -> bool:
    """Whether the bf16 kernels, which take pairs along K, can run the node.

    An ungrouped convolution's odd channel count is padded with a channel of zeros.
    """
    if node.op.name != _CONV:
        return weights.shape[-2] % 2 == 0
    return weights.shape[1] % 2 == 0 or (node.attributes["group"] == 1 and weights.shape[1] > 1)


def convert_to_bf16(graph: Graph, kept_in_f32: Container[Node]) -> None:
    """Round the operands of large GEMMs and convolutions to bf16. They accumulate in f32."""
    users, outputs = graph.users(), set(graph.outputs.values())
    chosen = {
        node: weights
        for node in graph.nodes
        if (weights := _eligible_weights(node)) is not None
        and _supports_bf16(node, weights)
        and node not in kept_in_f32
    }

    @functools.cache
    def needs_only_bf16(x: Value) -> bool:
        """Whether only bf16 convolutions and residual Adds use `x`, so it needs no f32 copy."""
        consumers = [user for user in users[x] if user.op.name != "Add"]
        return x not in outputs and all(c in chosen and c.op.name == _CONV for c in consumers)

    # The rewrite replaces values as it goes, so these are identified by their consumers.
    bf16_only_consumers = {node for node in chosen if needs_only_bf16(node.operands[0])}
    rounded: dict[Value, Value] = {}  # Each f32 operand's bf16 form.
    residuals: dict[Value, Value] = {}  # Those of `rounded` that later Adds read in bf16 too.

    def convert(rewriter: Rewriter, node: Node) -> Value | None:
        x = node.operands[0]
        if node.op.name == "Add" and not residuals.keys().isdisjoint(node.operands):
            return rewriter.op(
                "Add", *(rewriter.cast(residuals.get(v, v), F32) for v in node.operands)
            )
        if (weights := chosen.get(node)) is None:
            return None
        if x not in rounded:
            rounded[x] = rewriter.op("ToBf16", x)
        if node in bf16_only_consumers:
            residuals[x] = rounded[x]
        a = Term(rewriter, rounded[x])
        if node.op.name == _CONV and weights.shape[1] % 2:
            a = a.op("Pad", [0, 1], None, [-1])
            weights = np.concatenate([weights, np.zeros_like(weights[:, :1])], 1)
        accumulators = _multiply(node, a, weights.astype(dtype_named("bf16")))
        return accumulators.add_optional(node.optional_input(2)).value

    rewrite(graph, [convert])


def convert_to_int8(graph: Graph) -> None:
    """Quantize large GEMMs and convolutions dynamically.

    Weights become symmetric i8 with a scale for each output channel. Activations become u8, with
    scales that are computed at run time.
    """
    # The u8 values, scale and zero point of each activation, by whether they are per image.
    quantized: dict[tuple[Value, bool], tuple[Term, Term, Term]] = {}

    def convert(rewriter: Rewriter, node: Node) -> Value | None:
        weights, is_conv = _eligible_weights(node), node.op.name == _CONV
        if weights is None or not np.isfinite(weights := weights.astype(F32, copy=False)).all():
            return None
        x = node.operands[0]
        channels = (
            OutputChannels.of_conv(weights, is_nhwc=True)
            if is_conv
            else OutputChannels.of_matmul(x, weights)
        )
        absmax = np.abs(weights).max(channels.k_axes, keepdims=True)
        if weights.size // absmax.size > _MAX_INT8_K:
            return None
        weight_scales = np.maximum(absmax, _MIN_RANGE) / 127
        quantized_weights = np.rint(weights / weight_scales).astype(I8)
        per_image = is_conv and not _is_wide_and_pointwise(node, weights)
        if (x, per_image) not in quantized:
            quantize = _quantize_per_image if per_image else _quantize_per_row
            quantized[x, per_image] = quantize(Term(rewriter, x))
        a, scale, zero_point = quantized[x, per_image]
        fill = zero_point.cast(U8).value if per_image else None
        accumulators = _multiply(node, a, quantized_weights, fill)
        accumulators = subtract_zero_point(accumulators, zero_point, quantized_weights, channels)
        result = accumulators.cast(F32) * channels.constant(rewriter, weight_scales) * scale
        return result.add_optional(node.optional_input(2)).value

    rewrite(graph, [convert])


def _is_wide_and_pointwise(conv: Node, weights: np.ndarray) -> bool:
    """Whether the convolution is 1x1, which allows a scale per pixel, and wide enough to gain."""
    pads, strides = (conv.attributes[name] or () for name in ("pads", "strides"))
    is_pointwise = not any(pads) and {*strides, *weights.shape[2:]} == {1}
    return is_pointwise and weights.size >= tuning.MIN_WEIGHTS_FOR_PER_PIXEL_SCALE


def _min_max(x: Term, batch_dims: int) -> tuple[Term, Term]:
    """The minimum and maximum, extended to include zero, over the axes after `batch_dims`."""
    min_max = x.op("MinMax", batch_dims=batch_dims)
    shape = (*x.shape[:batch_dims], *[1] * (x.value.rank - batch_dims))
    return min_max.select(0, -1).reshape(*shape), min_max.select(1, -1).reshape(*shape)


def _quantize_per_row(x: Term) -> tuple[Term, Term, Term]:
    """Quantize each row on its own, and return the u8 values, scales and zero points."""
    low, high = _min_max(x, x.value.rank - 1)
    scale = (high - low).op("Max", _MIN_RANGE) / 255
    zero_point = (-low / scale).op("Round")
    return round_and_saturate(x * (1 / scale), zero_point, U8), scale, zero_point


def _quantize_per_image(x: Term) -> tuple[Term, Term, Term]:
    """Quantize each image with its own scale, and return the u8 values, scales and zero point.

    A convolution's padding holds the zero point, which is therefore the same for all images.
    """
    low, high = _min_max(x, 1)
    is_signed = not _is_never_negative(x.value)
    scale = high.op("Max", -low).op("Max", _MIN_RANGE) / (127 if is_signed else 255)
    zero_point = Term(x.build, x.build.constant(128 * is_signed, F32))
    return round_and_saturate(x * (1 / scale), zero_point, U8), scale, zero_point


def _is_never_negative(x: Value) -> bool:
    node = producer_skipping(x, lambda node: node.op.name in _SIGN_PRESERVING)
    if node and node.op.name == "Clip" and node.optional_input(1):
        bounds = [bound.scalar for bound in node.operands[1:]]
        return all(bound is not None and bound >= 0 for bound in bounds)
    return node is not None and node.op.name in ("Relu", "Sigmoid")
