"""How much a load may spend on constants. What it cannot afford is left to run time.

Costs are in bytes read and written, and other work counts as the bytes that take as long. A load
has a fixed sum, and more for each weight that the model stores, so the time and memory that
folding takes are bounded by the size of the file.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from emery.ir.graph import Node, Value

BASE_BYTES = 2**28
# Enough to unpack, widen, scale and transpose it.
BYTES_FOR_A_STORED_ELEMENT = 256
# This costs about as much as the node itself, so that sizes and axes are always worked out.
FREE_BYTES = 2**13


class Allowance:
    """A graph shares one with its bodies."""

    def __init__(self) -> None:
        self._left: float = BASE_BYTES
        self._stored: WeakSet[Value] = WeakSet()

    def earn(self, stored: Value) -> None:
        if stored.known is not None and stored not in self._stored:
            self._stored.add(stored)
            # A file may state one element to be repeated.
            lengths = zip(stored.known.shape, stored.known.strides, strict=True)
            self._left += BYTES_FOR_A_STORED_ELEMENT * math.prod(n for n, step in lengths if step)

    def spend(self, cost: float) -> bool:
        """Whether there was that much left. If not, nothing is spent."""
        if cost > max(self._left, FREE_BYTES):
            return False
        self.owe(cost)
        return True

    def owe(self, cost: float) -> None:
        """For what could not be foreseen."""
        self._left -= cost if cost > FREE_BYTES else 0

    def spend_on(self, node: Node) -> bool:
        """For evaluating a node whose inputs are known."""
        return self.spend(node.op.cost(node) + bytes_of(node.outputs))


def bytes_of(values: Iterable[Value]) -> int:
    """An empty axis counts as one position, since NumPy may still walk along the others."""
    return sum(
        value.dtype.itemsize * math.prod(n for n in value.shape if isinstance(n, int) and n)
        for value in values
    )


def reading(node: Node) -> float:
    """The cost of most operators, beside that of writing their results."""
    return bytes_of(node.operands)
