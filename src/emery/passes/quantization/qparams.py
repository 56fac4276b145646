"""Find the quantized tensor and the qparams (scale and zero point) behind a float tensor."""

from typing import NamedTuple

import numpy as np

from emery.base.dtypes import F32, INT8_TYPES
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter
from emery.ops.movement import permutation

# These only select among their first input's elements, so they commute with dequantization.
_SELECTING_OPERATORS = ("MaxPool", "Gather", "Tile")
_MAX_DEPTH = 6  # The nodes that a search looks back through.


class QuantizedTensor(NamedTuple):
    """An i8 or u8 tensor with a constant per-tensor scale and zero point."""

    value: Value
    scale: np.ndarray
    zero_point: np.ndarray

    def has_same_qparams(self, other: "QuantizedTensor") -> bool:
        return (self.scale, self.zero_point, self.zero_point.dtype) == (
            other.scale,
            other.zero_point,
            other.zero_point.dtype,
        )


class QuantizedWeights(NamedTuple):
    """Constant quantized weights. The scales and zero points have the rank of the weights."""

    quantized: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    block_size: int  # The weights along an axis that share a scale, or 0 if not blocked.

    def qparams_along(self, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The scale and zero point at each position of `axis`, if they vary along no other."""
        if self.block_size or self.scale.size != self.scale.shape[axis]:
            return None
        count = self.quantized.shape[axis]
        scales = np.broadcast_to(self.scale.ravel(), count)
        return scales, np.broadcast_to(self.zero_point.ravel(), count)


def qparams_of(node: Node, quantized: Value) -> QuantizedTensor | None:
    """Pair the quantized tensor of a QuantizeLinear or DequantizeLinear with its qparams.

    Returns None unless it is int8, with a constant positive f32 scale for the whole tensor.
    """
    scale, zero_point = node.operands[1], node.optional_input(2)
    if (
        quantized.dtype not in INT8_TYPES
        or scale.dtype != F32
        or scale.array is None
        or scale.size != 1
    ):
        return None
    zero_array = zero_point.array if zero_point else np.zeros((), quantized.dtype)
    if zero_array is None or not 0 < scale.array.item() < np.inf:
        return None
    return QuantizedTensor(quantized, scale.array.reshape(()), zero_array.reshape(()))


def find_quantized(
    rewriter: Rewriter, value: Value, depth: int = _MAX_DEPTH
) -> QuantizedTensor | None:
    """Find the quantized tensor that `value` is dequantized from.

    Data movement between the DequantizeLinear and `value` is rebuilt on the quantized tensor.
    """
    node = value.producer
    if not node or value.dtype != F32 or len(node.outputs) > 1 or node.new_symbols or depth < 0:
        return None
    name = node.op.name
    if name == "DequantizeLinear":
        return qparams_of(node, node.operands[0])
    if name == "Concat":
        # Each part must be dequantized directly, so that the search does not fan out.
        parts = [find_quantized(rewriter, part, min(depth, 1) - 1) for part in node.operands]
        if not parts[0] or not all(part and part.has_same_qparams(parts[0]) for part in parts):
            return None
        concatenated = rewriter.op(
            name, *(part and part.value for part in parts), **node.attributes
        )
        return parts[0]._replace(value=concatenated)
    fill = node.optional_input(2) if name == "Pad" else None
    only_moves_data = (
        Trait.VIEW in node.op.traits
        or name in _SELECTING_OPERATORS
        or (name == "Pad" and (not fill or fill.scalar == 0))
    )
    if not only_moves_data or not (found := find_quantized(rewriter, node.operands[0], depth - 1)):
        return None
    inputs = [found.value, *node.inputs[1:]]
    if name == "Pad":
        inputs[2:3] = [rewriter.constant(found.zero_point)]
    return found._replace(value=rewriter.op(name, *inputs, **node.attributes))


def find_quantized_weights(value: Value, depth: int = _MAX_DEPTH) -> QuantizedWeights | None:
    """Find the constant weights that `value` is dequantized from, through any Transposes."""
    node = value.producer
    if not node or not depth:
        return None
    if node.op.name == "Transpose" and (
        found := find_quantized_weights(node.operands[0], depth - 1)
    ):
        order = permutation(node.attributes["perm"], value.rank)
        quantized, scale, zero_point = (array.transpose(order) for array in found[:3])
        return QuantizedWeights(quantized, scale, zero_point, found.block_size)
    if node.op.name != "DequantizeLinear" or value.dtype != F32 or not value.size:
        return None
    arrays = [operand.array for operand in node.operands if operand.array is not None]
    if len(arrays) < len(node.operands):
        return None
    quantized, scale, *optional_zero_point = arrays
    block_size, shape = node.attributes["block_size"], [1] * value.rank
    if scale.size > 1:
        shape[node.attributes["axis"]] = scale.size
    scale = scale.astype(F32) if block_size else scale.astype(F32).reshape(shape)
    zero_point = (
        optional_zero_point[0].reshape(scale.shape)
        if optional_zero_point
        else np.zeros(scale.shape, quantized.dtype)
    )
    return QuantizedWeights(quantized, scale, zero_point, block_size)
