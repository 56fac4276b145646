"""The state of one call, as it passes through a program's stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.base import dim
from emery.plan.steps import Port, SizeTensor
from emery.plan.views import Buffer
from emery.runtime.memory import Arena


@dataclass(slots=True)
class CallState:
    """The symbols' values, the arrays and the arena of one call in flight."""

    sizes: dict[str, int]
    arrays: dict[Buffer, Any]  # A boxed buffer maps to any Python object.
    constants: Mapping[Buffer, np.ndarray]
    arena: Arena
    step_seconds: list[float] | None = None  # Filled if the caller wants each step timed.

    def read(self, port: Port) -> np.ndarray:
        """Return the array at a port. A tensor of sizes is evaluated now."""
        if isinstance(port, SizeTensor):
            sizes = [dim.evaluate(size, self.sizes) for size in port.sizes.flat]
            return np.array(sizes).astype(port.dtype).reshape(port.sizes.shape)
        return self.constants[port] if port.is_constant else self.arrays[port]
