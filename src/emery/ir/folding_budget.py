"""How much a load may spend on constants. What it cannot afford is left to run time.

Costs are in bytes read and written, and other work counts as the bytes that take as long. A load
has a fixed sum, and more for each weight that the model stores, so the time and memory that
folding takes are bounded by the size of the file.
"""

from __future__ import annotations

import math
from weakref import WeakSet

import numpy as np

BASE_BYTES = 2**28
# Enough to unpack, widen, scale and transpose it.
BYTES_FOR_A_STORED_ELEMENT = 256
# This costs about as much as the node itself, so that sizes and axes are always worked out.
FREE_BYTES = 2**13


class FoldingBudget:
    """A graph shares one with its bodies."""

    def __init__(self) -> None:
        self._left: float = BASE_BYTES
        self._stored: WeakSet[object] = WeakSet()

    def add_for(self, constant: object, elements: np.ndarray) -> None:
        """Raise the budget for the `elements` of a stored constant, once for each."""
        if constant not in self._stored:
            self._stored.add(constant)
            # A file may state one element to be repeated.
            lengths = zip(elements.shape, elements.strides, strict=True)
            self._left += BYTES_FOR_A_STORED_ELEMENT * math.prod(n for n, step in lengths if step)

    def try_spend(self, cost: float) -> bool:
        """Whether there was that much left. If not, nothing is spent."""
        if cost > max(self._left, FREE_BYTES):
            return False
        self.charge(cost)
        return True

    def charge(self, cost: float) -> None:
        """For what could not be foreseen."""
        self._left -= cost if cost > FREE_BYTES else 0
