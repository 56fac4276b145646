"""Look through DequantizeLinear, to the levels that a float tensor stands for."""

from typing import NamedTuple

import numpy as np

from emery.base.dtypes import F32, INT8_TYPES
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter
from emery.ops.movement import permutation

# They only choose among their first input's elements.
_CHOOSING = ("MaxPool", "Gather", "Tile")
_MOST_MOVES = 6


class QuantizedTensor(NamedTuple):
    """Bytes with one scale and one zero point, both stored."""

    value: Value
    scale: np.ndarray
    zero: np.ndarray

    def same_steps(self, other: "QuantizedTensor") -> bool:
        return (self.scale, self.zero, self.zero.dtype) == (
            other.scale,
            other.zero,
            other.zero.dtype,
        )


class QuantizedWeights(NamedTuple):
    """Weights. The scales and zero points have their rank, and may be for blocks of an axis."""

    levels: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    block_size: int

    def along(self, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A scale and a zero point for each position of `axis`, if they vary along no other."""
        if self.block_size or self.scale.size != self.scale.shape[axis]:
            return None
        count = self.levels.shape[axis]
        return np.broadcast_to(self.scale.ravel(), count), np.broadcast_to(self.zero.ravel(), count)


def qparams_of(node: Node, levels: Value) -> QuantizedTensor | None:
    """For a QuantizeLinear or DequantizeLinear."""
    scale, zero = node.operands[1], node.optional_input(2)
    if (
        levels.dtype not in INT8_TYPES
        or scale.dtype != F32
        or scale.array is None
        or scale.size != 1
    ):
        return None
    stored_zero = zero.array if zero else np.zeros((), levels.dtype)
    if stored_zero is None or not 0 < scale.array.item() < np.inf:
        return None
    return QuantizedTensor(levels, scale.array.reshape(()), stored_zero.reshape(()))


def levels_of(build: Rewriter, value: Value, moves: int = _MOST_MOVES) -> QuantizedTensor | None:
    """Any nodes that moved the floats about are added again, for the levels."""
    node = value.producer
    if not node or value.dtype != F32 or len(node.outputs) > 1 or node.new_symbols or moves < 0:
        return None
    name = node.op.name
    if name == "DequantizeLinear":
        return qparams_of(node, node.operands[0])
    if name == "Concat":
        parts = [levels_of(build, part, min(moves, 1) - 1) for part in node.operands]
        if not parts[0] or not all(part and part.same_steps(parts[0]) for part in parts):
            return None
        joined = build.op(name, *(part and part.value for part in parts), **node.attributes)
        return parts[0]._replace(value=joined)
    fill = node.optional_input(2) if name == "Pad" else None
    is_move = (
        Trait.VIEW in node.op.traits
        or name in _CHOOSING
        or (name == "Pad" and (not fill or fill.scalar == 0))
    )
    if not is_move or not (found := levels_of(build, node.operands[0], moves - 1)):
        return None
    inputs = [found.value, *node.inputs[1:]]
    if name == "Pad":
        inputs[2:3] = [build.constant(found.zero)]
    return found._replace(value=build.op(name, *inputs, **node.attributes))


def stored_levels(value: Value, moves: int = _MOST_MOVES) -> QuantizedWeights | None:
    node = value.producer
    if not node or not moves:
        return None
    if node.op.name == "Transpose" and (found := stored_levels(node.operands[0], moves - 1)):
        order = permutation(node.attributes["perm"], value.rank)
        levels, scale, zero = (array.transpose(order) for array in found[:3])
        return QuantizedWeights(levels, scale, zero, found.block_size)
    if node.op.name != "DequantizeLinear" or value.dtype != F32 or not value.size:
        return None
    arrays = [operand.array for operand in node.operands if operand.array is not None]
    if len(arrays) < len(node.operands):
        return None
    levels, scale, *zeros = arrays
    size, shape = node.attributes["block_size"], [1] * value.rank
    if scale.size > 1:
        shape[node.attributes["axis"]] = scale.size
    scale = scale.astype(F32) if size else scale.astype(F32).reshape(shape)
    zero = zeros[0].reshape(scale.shape) if zeros else np.zeros(scale.shape, levels.dtype)
    return QuantizedWeights(levels, scale, zero, size)
