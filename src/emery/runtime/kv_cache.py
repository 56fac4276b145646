"""The memory of key-value caches, which grows geometrically."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim, tuning
from emery.passes.attention.kv_cache import KVCache
from emery.runtime.memory import zeros
from emery.runtime.program import Program


class KVCacheBuffers(NamedTuple):
    """What a tape holds is never written again, so others may keep views of it.

    The tape of a cache is None if the past lies on one that belongs to another state.
    """

    buffers: Mapping[str, np.ndarray | None] = {}

    def shared(self) -> "KVCacheBuffers":
        return KVCacheBuffers(dict.fromkeys(self.buffers))

    def reserve(
        self,
        program: Program,
        caches: Mapping[str, KVCache],
        arrays: dict[str, Any],
        sizes: dict[str, int],
    ) -> tuple["KVCacheBuffers", dict[str, Any]]:
        """Put a tape in the place of each past in `arrays`, and its capacity in `sizes`.

        Returns those tapes, and the part of each that will be filled once the program has run.
        """
        for name in self.buffers.keys() - caches.keys() if self.buffers else ():
            arrays[name] = np.array(arrays[name], program.plan.inputs[name].dtype, order="C")
        tapes, filled, lengths = {}, {}, {}
        for name, (axis, length, capacity) in caches.items():
            if capacity not in lengths:
                lengths[capacity] = count = dim.evaluate(length, sizes)
                sizes[capacity] = max(1 << count.bit_length(), tuning.MIN_KV_CACHE_CAPACITY)
            tape, outer = self.buffers.get(name), (slice(None),) * axis
            if tape is None or tape.shape[axis] != sizes[capacity]:
                past = arrays[name]
                shape = (*past.shape[:axis], sizes[capacity], *past.shape[axis + 1 :])
                tape = zeros(shape, program.plan.inputs[name].dtype)
                tape[(*outer, slice(past.shape[axis]))] = past
            tapes[name] = arrays[name] = tape
            filled[name] = tape[(*outer, slice(lengths[capacity]))]
        return KVCacheBuffers(tapes), filled
