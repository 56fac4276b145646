"""Run what a graph spells in floats between DequantizeLinear and QuantizeLinear on the levels."""

import numpy as np

from emery.base.dtypes import F32, F64, I8, I32, INT8_TYPES, U8
from emery.ir.graph import Node, Value
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.low_precision import flip_sign_bit
from emery.ops.terms import Term
from emery.passes.quantization.qparams import levels_of, qparams_of, stored_levels

RULES = Rules()

_LARGEST_BIAS = 2**30
_LONGEST_SUM = 2**30 // 255**2  # With a bias, a longer one could overflow.


@RULES.on("Conv", "MatMul")
def quantized_product(build: Rewriter, node: Node) -> Value | None:
    if node.operands[1].rank < 2:
        return None
    is_conv, stored = node.op.name == "Conv", stored_levels(node.operands[1])
    each = stored and stored.levels.dtype in INT8_TYPES and stored.along(0 if is_conv else -1)
    if not stored or not each or not (given := levels_of(build, node.operands[0])):
        return None
    scales, zeros = each
    if stored.levels.size // len(scales) > _LONGEST_SUM:
        return None
    inputs = [given.value, *map(build.constant, (stored.levels, given.zero, zeros))]
    sums = Term(build, build.op(f"{node.op.name}Integer", *inputs, **node.attributes))
    shape = (-1, *[1] * (node.output.rank - 2 if is_conv else 0))
    real = sums.cast(F32) * build.constant((scales * given.scale).reshape(shape))
    bias = node.optional_input(2)
    return real.add_optional(bias and build.reshape(bias, shape)).value


@RULES.on("Add")
def bias_as_integers(build: Rewriter, node: Node) -> Value | None:
    """One that was quantized with the products' own scale is added to their exact sum."""
    if node.output.dtype != F32:
        return None
    for scaled, bias in (node.operands, node.operands[::-1]):
        product = scaled.producer
        if bias.array is None or not product or product.op.name != "Mul":
            continue
        (real, scale), cast = product.operands, product.operands[0].producer
        if (
            scale.array is None
            or not cast
            or cast.op.name != "Cast"
            or real.shape != node.output.shape
        ):
            continue
        sums = cast.operands[0]
        if sums.dtype != I32 or not _is_product(sums) or not build.has_one_use(scaled):
            continue
        with np.errstate(all="ignore"):
            steps = bias.array.astype(F64) / scale.array
        if (np.abs(steps) < _LARGEST_BIAS).all() and np.allclose(steps, np.rint(steps), 1e-6, 1e-6):
            return (
                (Term(build, sums) + build.constant(np.rint(steps), I32)).cast(F32) * scale
            ).value
    return None


def _is_product(sums: Value) -> bool:
    node = producer_skipping(sums, lambda node: node.op.name == "Add")
    return node is not None and node.op.name in ("LowPrecisionConv", "LowPrecisionMatMul")


@RULES.on("QuantizeLinear", "DequantizeLinear")
def unsigned_levels(build: Rewriter, node: Node) -> Value | None:
    """Products take unsigned levels. The changes of sign that this leaves mostly cancel."""
    quantizes = node.op.name == "QuantizeLinear"
    x, scale = node.operands[:2]
    found = qparams_of(node, node.output if quantizes else x)
    if not found or found.value.dtype != I8 or x.array is not None:
        return None
    zero = build.constant(flip_sign_bit(found.zero))
    if quantizes:
        attributes = node.attributes | {"output_dtype": U8}
        return build.op("FlipSignBit", build.op(node.op.name, x, scale, zero, **attributes))
    return build.op(node.op.name, build.op("FlipSignBit", x), scale, zero, **node.attributes)


@RULES.on("QuantizeLinear")
def keep_levels(build: Rewriter, node: Node) -> Value | None:
    """Levels that were only moved, and are quantized as they were, need no floats."""
    wanted = qparams_of(node, node.output)
    found = wanted and levels_of(build, node.operands[0])
    return found.value if wanted and found and found.same_steps(wanted) else None
