"""The budget that limits constant folding. What does not fit in it is computed at run time.

Costs are in bytes read and written, and other work counts as the bytes that take as long. A load
has a fixed budget plus an amount for each weight in the model, so the time and memory that folding
takes are bounded by the size of the file.
"""

from __future__ import annotations

import math
from weakref import WeakSet

import numpy as np

BASE_BYTES = 2**28
# Enough to unpack, dequantize and transpose a weight.
BYTES_PER_WEIGHT = 256
# Work this cheap costs about as much as building its node. It is free, so shapes always fold.
FREE_BYTES = 2**13


class FoldingBudget:
    """The bytes that constant folding may still spend. A graph shares them with its bodies."""

    def __init__(self) -> None:
        self._remaining: float = BASE_BYTES
        self._counted: WeakSet[object] = WeakSet()

    def add_for(self, constant: object, elements: np.ndarray) -> None:
        """Raise the budget for a constant's elements, unless it was already counted."""
        if constant not in self._counted:
            self._counted.add(constant)
            # Broadcast axes do not count: a file may store one element to be repeated.
            axes = zip(elements.shape, elements.strides, strict=True)
            self._remaining += BYTES_PER_WEIGHT * math.prod(n for n, stride in axes if stride)

    def try_spend(self, cost: float) -> bool:
        """Spend `cost` if that much remains, and return whether it was spent."""
        if cost > max(self._remaining, FREE_BYTES):
            return False
        self.charge(cost)
        return True

    def charge(self, cost: float) -> None:
        """Spend `cost` even if that overdraws the budget, as for work that is already done."""
        self._remaining -= cost if cost > FREE_BYTES else 0
