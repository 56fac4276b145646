"""The capacity of a KV cache, as part of a binder."""

from emery.base import tuning
from emery.base.dim import Size
from emery.native.size_programs import Scope, Value

_MAX_CAPACITY = 2**48


def kv_cache_capacity(sizes: Scope, length: Size) -> Value:
    """The capacity for a KV cache of this length: the least doubling of the minimum above it."""
    capacity, filled = sizes(tuning.MIN_KV_CACHE_CAPACITY), sizes(length)
    for _ in range((_MAX_CAPACITY // tuning.MIN_KV_CACHE_CAPACITY).bit_length()):
        capacity *= 2 - (filled < capacity)
    return capacity.max(filled)
