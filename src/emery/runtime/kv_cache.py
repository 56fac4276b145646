"""The memory of a state's KV caches, whose capacity doubles as they fill."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim, tuning
from emery.passes.attention.kv_cache import KVCache
from emery.runtime.memory import zeros
from emery.runtime.program import Program


class KVCacheBuffers(NamedTuple):
    """The buffer of each KV cache, by input name.

    Filled positions are never overwritten, so other states may keep views of them. A buffer is None
    if the cache's past is such a view of another state's buffer.
    """

    buffers: Mapping[str, np.ndarray | None] = {}

    def for_fork(self) -> "KVCacheBuffers":
        """The buffers for a forked state, which copies each past before it first appends."""
        return KVCacheBuffers(dict.fromkeys(self.buffers))

    def reserve(
        self,
        program: Program,
        caches: Mapping[str, KVCache],
        arrays: dict[str, Any],
        sizes: dict[str, int],
    ) -> tuple["KVCacheBuffers", dict[str, Any]]:
        """Replace each past in `arrays` by a large enough buffer, whose capacity goes in `sizes`.

        Returns the buffers, and a view of the part of each that is filled once the program has run.
        """
        # A past that this program takes as an ordinary input must be made contiguous.
        for name in self.buffers.keys() - caches.keys() if self.buffers else ():
            arrays[name] = np.array(arrays[name], program.plan.inputs[name].dtype, order="C")
        buffers, filled, lengths = {}, {}, {}
        for name, (axis, length, capacity_symbol) in caches.items():
            if capacity_symbol not in lengths:  # Caches of the same length share this symbol.
                lengths[capacity_symbol] = count = dim.evaluate(length, sizes)
                sizes[capacity_symbol] = max(1 << count.bit_length(), tuning.MIN_KV_CACHE_CAPACITY)
            buffer, outer = self.buffers.get(name), (slice(None),) * axis
            if buffer is None or buffer.shape[axis] != sizes[capacity_symbol]:
                past = arrays[name]
                shape = (*past.shape[:axis], sizes[capacity_symbol], *past.shape[axis + 1 :])
                buffer = zeros(shape, program.plan.inputs[name].dtype)
                buffer[(*outer, slice(past.shape[axis]))] = past
            buffers[name] = arrays[name] = buffer
            filled[name] = buffer[(*outer, slice(lengths[capacity_symbol]))]
        return KVCacheBuffers(buffers), filled
