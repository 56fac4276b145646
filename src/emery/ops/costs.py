"""Estimates of what it costs to constant-fold a node, in the units of `FoldingBudget` (bytes).

These are for operators that do more, or less, than read their inputs once.
"""

import math

from emery.base.dim import static_shape
from emery.ir.graph import Node, Value, bytes_of
from emery.ir.operator import input_bytes

# Rough conversions of other work to the bytes that the budget counts.
_MULTIPLICATIONS_PER_BYTE = 4
_BYTES_PER_PYTHON_ITERATION = 2**12


def free(_: Node) -> float:
    """The cost of an operator that reads no more than it writes."""
    return 0


def unbounded(_: Node) -> float:
    """The cost of an operator whose work depends on its data or attributes. It is never folded."""
    return math.inf


def matmul(node: Node) -> float:
    a_matrix = static_shape(node.operands[0].shape[-2:])
    k = a_matrix[0 if node.attributes.get("transA") else -1]
    return input_bytes(node) + _element_count(node.output) * k / _MULTIPLICATIONS_PER_BYTE


def convolution(node: Node) -> float:
    _, in_channels, *kernel = static_shape(node.operands[1].shape)
    multiplications = _element_count(node.output) * in_channels
    per_tap = multiplications / _MULTIPLICATIONS_PER_BYTE + bytes_of(node.outputs)
    return input_bytes(node) + math.prod(kernel) * (per_tap + _BYTES_PER_PYTHON_ITERATION)


def pooling(node: Node) -> float:
    larger = max(input_bytes(node), bytes_of(node.outputs))
    return sum(node.attributes["kernel_shape"]) * (larger + _BYTES_PER_PYTHON_ITERATION)


def strings(node: Node) -> float:
    """The cost of a string operator, as if every input and output string were the longest."""
    arrays = (value.array for value in node.operands if value.array is not None)
    longest = sum(max(map(len, array.flat), default=0) for array in arrays)
    return input_bytes(node) + longest * max(map(_element_count, (*node.operands, *node.outputs)))


def _element_count(value: Value) -> int:
    return bytes_of([value]) // value.dtype.itemsize
