"""Store a plan's constants, once for all the programs of a model."""

import weakref
from collections.abc import Hashable

import numpy as np

from emery.base import dim, tuning
from emery.base.dtypes import U8, U64
from emery.plan.views import Buffer
from emery.runtime.memory import align_up, allocate

_SAMPLED_BYTES = 251  # About how many of an array's bytes go into its fingerprint.


class ConstantPool:
    """Deduplicates the large constants of a model's programs by content. References are weak."""

    def __init__(self) -> None:
        self._arrays = weakref.WeakValueDictionary[Hashable, np.ndarray]()

    def find(self, array: np.ndarray) -> np.ndarray | None:
        """Return a pooled array with the same dtype, shape and bits, if there is one."""
        if array.nbytes < tuning.MIN_POOLED_BYTES:
            return None
        found = self._arrays.get(_fingerprint(array))
        return found if found is not None and np.array_equal(_bits(found), _bits(array)) else None

    def add(self, array: np.ndarray) -> None:
        if array.nbytes >= tuning.MIN_POOLED_BYTES:
            self._arrays.setdefault(_fingerprint(array), array)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(U8 if array.nbytes % 8 else U64)


def _fingerprint(array: np.ndarray) -> Hashable:
    """A cheap lookup key: the dtype, the shape and a strided sample of the bytes."""
    sample = array.reshape(-1).view(U8)[:: array.nbytes // _SAMPLED_BYTES | 1]
    return array.dtype, array.shape, sample.tobytes()


def store_constants(buffers: list[Buffer], pool: ConstantPool) -> dict[Buffer, np.ndarray]:
    """Write constants back to back into one allocation, and return each buffer's array.

    `buffers` must be in order of first use, and that order is kept in memory. The GEMM kernel
    relies on it: after its last panel it prefetches past the end of its own weights, expecting the
    next step's there. Any other layout gives the same results, since a prefetch never faults, but
    loses that overlap.

    If `pool` already has a constant, that array is used and the next constant overwrites the new
    copy. The end of the allocation then stays untouched, and takes no physical memory. A buffer
    that already has an `array` is not copied.
    """
    sizes = [dim.evaluate(buffer.nbytes, {}) if buffer.fill else 0 for buffer in buffers]
    memory, start = allocate(sum(map(align_up, sizes))), 0
    stored, new = {}, []
    for buffer, size in zip(buffers, sizes, strict=True):
        array = buffer.array
        if array is None:
            assert buffer.fill
            shape = dim.static_shape(buffer.shape)
            buffer.fill(written := memory[start : start + size].view(buffer.dtype).reshape(shape))
            written.flags.writeable = False
            if (array := pool.find(written)) is None:
                new.append(array := written)
                start += align_up(size)
        stored[buffer] = array
        buffer.fill = None  # This frees the source data.
    for array in new:
        pool.add(array)
    return stored
