"""The memory of key-value caches, which grows geometrically."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.passes.caches import Cache
from emery.runtime.memory import zeros
from emery.runtime.program import Program

LEAST_CAPACITY = 64


class Caches(NamedTuple):
    """What a tape holds is never written again, so others may keep views of it.

    The tape of a cache is None if the past lies on one that belongs to another state.
    """

    tapes: Mapping[str, np.ndarray | None] = {}

    def shared(self) -> "Caches":
        return Caches(dict.fromkeys(self.tapes))

    def with_room(
        self,
        program: Program,
        caches: Mapping[str, Cache],
        arrays: dict[str, Any],
        sizes: dict[str, int],
    ) -> tuple["Caches", dict[str, Any]]:
        """Put a tape in the place of each past in `arrays`, and its capacity in `sizes`.

        Returns those tapes, and the part of each that will be filled once the program has run.
        """
        for name in self.tapes.keys() - caches.keys() if self.tapes else ():
            arrays[name] = np.array(arrays[name], program.plan.inputs[name].dtype, order="C")
        tapes, filled, lengths = {}, {}, {}
        for name, (axis, length, capacity) in caches.items():
            if capacity not in lengths:
                lengths[capacity] = count = dim.evaluate(length, sizes)
                sizes[capacity] = max(1 << count.bit_length(), LEAST_CAPACITY)
            tape, outer = self.tapes.get(name), (slice(None),) * axis
            if tape is None or tape.shape[axis] != sizes[capacity]:
                past = arrays[name]
                shape = (*past.shape[:axis], sizes[capacity], *past.shape[axis + 1 :])
                tape = zeros(shape, program.plan.inputs[name].dtype)
                tape[(*outer, slice(past.shape[axis]))] = past
            tapes[name] = arrays[name] = tape
            filled[name] = tape[(*outer, slice(lengths[capacity]))]
        return Caches(tapes), filled
