"""Share equal constants among the programs of a model."""

import weakref
from collections.abc import Hashable, Iterable

import numpy as np

from emery.base import host, tuning
from emery.base.dtypes import U8, U64

_SAMPLED_BYTES = 251  # About how many of an array's bytes go into its fingerprint.
_COMPARED_BYTES = 2**22  # At a time, which bounds the temporary memory.


class ConstantPool:
    """Deduplicates large arrays of bytes by their contents. Its references are weak."""

    def __init__(self) -> None:
        self._arrays = weakref.WeakValueDictionary[Hashable, np.ndarray]()
        # A fingerprint reads pages from all over an array. It is taken only once there is another
        # array to compare, which for most models is never.
        self._unread: list[weakref.ref[np.ndarray]] = []

    def find(self, array: np.ndarray) -> np.ndarray | None:
        """Return a pooled array with the same bytes, if there is one."""
        if array.nbytes < tuning.MIN_POOLED_BYTES or not (self._arrays or self._unread):
            return None
        unread, self._unread = self._unread, []
        for pooled in (reference() for reference in unread):
            if pooled is not None:
                self._arrays.setdefault(_fingerprint(pooled), pooled)
        found = self._arrays.get(_fingerprint(array))
        return found if found is not None and _are_equal(found, array) else None

    def add(self, arrays: Iterable[np.ndarray]) -> None:
        self._unread += (weakref.ref(a) for a in arrays if a.nbytes >= tuning.MIN_POOLED_BYTES)

    def share(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Replace each array by an equal one of the pool's, and add those that have none."""
        found = list(map(self.find, arrays))
        self.add(array for array, pooled in zip(arrays, found, strict=True) if pooled is None)
        return [a if pooled is None else pooled for a, pooled in zip(arrays, found, strict=True)]


def _are_equal(pooled: np.ndarray, array: np.ndarray) -> bool:
    if pooled.ctypes.data == array.ctypes.data:
        return True
    dtype = U8 if array.nbytes % U64.itemsize else U64
    chunks = (slice(n, n + _COMPARED_BYTES) for n in range(0, array.nbytes, _COMPARED_BYTES))
    if not all(np.array_equal(pooled[c].view(dtype), array[c].view(dtype)) for c in chunks):
        return False
    host.release_pages(array)  # If it is mapped from a file, it is not read again.
    return True


def _fingerprint(array: np.ndarray) -> Hashable:
    """A cheap lookup key: the size, and a strided sample of the bytes."""
    return array.nbytes, array[:: array.nbytes // _SAMPLED_BYTES | 1].tobytes()
