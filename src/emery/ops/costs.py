"""The work of operators that do not just read their inputs once, in the units of `Allowance`."""

import math

from emery.base.dim import static_shape
from emery.ir.graph import Node, Value, bytes_of
from emery.ir.operator import input_bytes

_MULTIPLICATIONS_FOR_A_BYTE = 4
_BYTES_FOR_A_PYTHON_STEP = 2**12


def nothing(_: Node) -> float:
    """For one that reads no more than it writes."""
    return 0


def unforeseeable(_: Node) -> float:
    """For one whose work follows from its data or its attributes. It is never folded."""
    return math.inf


def product(node: Node) -> float:
    depth = static_shape(node.operands[0].shape[-2:])[0 if node.attributes.get("transA") else -1]
    return input_bytes(node) + _count(node.output) * depth / _MULTIPLICATIONS_FOR_A_BYTE


def convolution(node: Node) -> float:
    _, depth, *taps = static_shape(node.operands[1].shape)
    for_a_tap = _count(node.output) * depth / _MULTIPLICATIONS_FOR_A_BYTE + bytes_of(node.outputs)
    return input_bytes(node) + math.prod(taps) * (for_a_tap + _BYTES_FOR_A_PYTHON_STEP)


def pooling(node: Node) -> float:
    larger = max(input_bytes(node), bytes_of(node.outputs))
    return sum(node.attributes["kernel_shape"]) * (larger + _BYTES_FOR_A_PYTHON_STEP)


def on_text(node: Node) -> float:
    """As if every string, of the inputs and of the results, were the longest."""
    arrays = (value.array for value in node.operands if value.array is not None)
    longest = sum(max(map(len, array.flat), default=0) for array in arrays)
    return input_bytes(node) + longest * max(map(_count, (*node.operands, *node.outputs)))


def _count(value: Value) -> int:
    return bytes_of([value]) // value.dtype.itemsize
