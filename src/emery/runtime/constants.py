"""Store a plan's constants, once for all the programs of a model."""

import weakref
from collections.abc import Hashable

import numpy as np

from emery.base import dim
from emery.plan.views import Buffer
from emery.runtime.memory import aligned, allocate

_LEAST_SHARED_BYTES = 4096
_SAMPLED_BYTES = 251


class ConstantPool:
    """The large constants of a model's programs, found by their contents."""

    def __init__(self) -> None:
        self._arrays = weakref.WeakValueDictionary[Hashable, np.ndarray]()

    def equal_to(self, array: np.ndarray) -> np.ndarray | None:
        if array.nbytes < _LEAST_SHARED_BYTES:
            return None
        found = self._arrays.get(_fingerprint(array))
        return found if found is not None and np.array_equal(_bits(found), _bits(array)) else None

    def add(self, array: np.ndarray) -> None:
        if array.nbytes >= _LEAST_SHARED_BYTES:
            self._arrays.setdefault(_fingerprint(array), array)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8 if array.nbytes % 8 else np.uint64)


def _fingerprint(array: np.ndarray) -> Hashable:
    sample = array.reshape(-1).view(np.uint8)[:: array.nbytes // _SAMPLED_BYTES | 1]
    return array.dtype, array.shape, sample.tobytes()


def store_constants(buffers: list[Buffer], pool: ConstantPool) -> dict[Buffer, np.ndarray]:
    """Write constants into one block, in order, so that a step can prefetch the next one's.

    One that `pool` has is overwritten by the next, and the block's unused end is never mapped.
    """
    sizes = [dim.evaluate(buffer.nbytes, {}) if buffer.fill else 0 for buffer in buffers]
    block, start = allocate(sum(map(aligned, sizes))), 0
    stored, new = {}, []
    for buffer, size in zip(buffers, sizes, strict=True):
        array = buffer.array
        if array is None:
            assert buffer.fill
            shape = dim.static_shape(buffer.shape)
            buffer.fill(written := block[start : start + size].view(buffer.dtype).reshape(shape))
            written.flags.writeable = False
            if (array := pool.equal_to(written)) is None:
                new.append(array := written)
                start += aligned(size)
        stored[buffer], buffer.fill = array, None  # This frees what it was made from.
    for array in new:
        pool.add(array)
    return stored
