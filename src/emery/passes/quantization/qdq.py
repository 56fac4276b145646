"""Run QDQ graphs in integers: lower float operators between DequantizeLinear and QuantizeLinear.

In the formulas, DQ and Q stand for those two operators.
"""

import numpy as np

from emery.base.dtypes import F32, F64, I8, I32, INT8_TYPES, U8
from emery.ir.graph import Node, Value
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.low_precision import flip_sign_bit
from emery.ops.terms import Term
from emery.passes.quantization.qparams import find_quantized, find_quantized_weights, qparams_of

RULES = Rules()

# The bias and the sum of K products may each take half of an i32 accumulator's range.
_MAX_BIAS = 2**30
_MAX_K = 2**30 // 255**2


@RULES.on("Conv", "MatMul")
def dequantized_to_integer_op(rewriter: Rewriter, node: Node) -> Value | None:
    """Run a MatMul or Conv of dequantized operands on the int8 values.

    MatMul(DQ(a), DQ(b)) -> Cast(MatMulInteger(a, b)) * (a_scale * b_scale)
    """
    if node.operands[1].rank < 2:
        return None
    is_conv = node.op.name == "Conv"
    weights = find_quantized_weights(node.operands[1])
    per_channel = (
        weights
        and weights.quantized.dtype in INT8_TYPES
        and weights.qparams_along(0 if is_conv else -1)
    )
    if not weights or not per_channel or not (x := find_quantized(rewriter, node.operands[0])):
        return None
    scales, zero_points = per_channel
    if weights.quantized.size // len(scales) > _MAX_K:
        return None
    inputs = [x.value, *map(rewriter.constant, (weights.quantized, x.zero_point, zero_points))]
    accumulators = Term(rewriter, rewriter.op(f"{node.op.name}Integer", *inputs, **node.attributes))
    shape = (-1, *[1] * (node.output.rank - 2 if is_conv else 0))
    floats = accumulators.cast(F32) * rewriter.constant((scales * x.scale).reshape(shape))
    bias = node.optional_input(2)
    return floats.add_optional(bias and rewriter.reshape(bias, shape)).value


@RULES.on("Add")
def quantize_bias(rewriter: Rewriter, node: Node) -> Value | None:
    """Move a bias into the i32 accumulators, if it is a whole multiple of their scale.

    Cast(accumulators) * scale + bias -> Cast(accumulators + bias / scale) * scale
    """
    if node.output.dtype != F32:
        return None
    for scaled, bias in (node.operands, node.operands[::-1]):
        mul = scaled.producer
        if bias.array is None or not mul or mul.op.name != "Mul":
            continue
        floats, scale = mul.operands
        cast = floats.producer
        if (
            scale.array is None
            or not cast
            or cast.op.name != "Cast"
            or floats.shape != node.output.shape
        ):
            continue
        accumulators = cast.operands[0]
        if (
            accumulators.dtype != I32
            or not _is_accumulator(accumulators)
            or not rewriter.has_one_use(scaled)
        ):
            continue
        with np.errstate(all="ignore"):
            quantized_bias = bias.array.astype(F64) / scale.array
        rounded = np.rint(quantized_bias)
        is_in_range = (np.abs(quantized_bias) < _MAX_BIAS).all()
        if is_in_range and np.allclose(quantized_bias, rounded, rtol=1e-6, atol=1e-6):
            biased = Term(rewriter, accumulators) + rewriter.constant(rounded, I32)
            return (biased.cast(F32) * scale).value
    return None


def _is_accumulator(accumulators: Value) -> bool:
    """Whether the value is the result of a low-precision GEMM or convolution, plus any addends."""
    node = producer_skipping(accumulators, lambda node: node.op.name == "Add")
    return node is not None and node.op.name in ("LowPrecisionConv", "LowPrecisionMatMul")


@RULES.on("QuantizeLinear", "DequantizeLinear")
def i8_activations_to_u8(rewriter: Rewriter, node: Node) -> Value | None:
    """Convert i8 activations to u8, which the kernels take. Most of the sign flips then cancel.

    Q(x) -> FlipSignBit(Q'(x))
    DQ(x) -> DQ'(FlipSignBit(x))
    """
    quantizes = node.op.name == "QuantizeLinear"
    x, scale = node.operands[:2]
    found = qparams_of(node, node.output if quantizes else x)
    if not found or found.value.dtype != I8 or x.array is not None:
        return None
    zero_point = rewriter.constant(flip_sign_bit(found.zero_point))
    if quantizes:
        attributes = node.attributes | {"output_dtype": U8}
        unsigned = rewriter.op(node.op.name, x, scale, zero_point, **attributes)
        return rewriter.op("FlipSignBit", unsigned)
    unsigned = rewriter.op("FlipSignBit", x)
    return rewriter.op(node.op.name, unsigned, scale, zero_point, **node.attributes)


@RULES.on("QuantizeLinear")
def cancel_dequantize_quantize(rewriter: Rewriter, node: Node) -> Value | None:
    """Q(f(DQ(x))) -> f(x), if f only moves data and both have the same scale and zero point."""
    target = qparams_of(node, node.output)
    found = target and find_quantized(rewriter, node.operands[0])
    return found.value if target and found and found.has_same_qparams(target) else None
