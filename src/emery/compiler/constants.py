"""Pack a plan's constants into their final memory."""

import numpy as np

from emery.base import dim
from emery.base.dtypes import U8
from emery.plan.views import Buffer
from emery.runtime.constants import ConstantPool
from emery.runtime.memory import align_up, allocate


class ConstantPacker:
    """Collects the constants of a plan and of its bodies, to store them all at the end."""

    def __init__(self) -> None:
        self._pending: list[tuple[list[Buffer], list[np.ndarray]]] = []

    def add(self, buffers: list[Buffer]) -> list[np.ndarray]:
        """Return an empty list, in which `pack` will put the bytes of each of these constants."""
        self._pending.append((buffers, arrays := list[np.ndarray]()))
        return arrays

    def pack(self, pool: ConstantPool) -> None:
        for buffers, arrays in self._pending:
            arrays += _store_constants(buffers, pool)


def _store_constants(buffers: list[Buffer], pool: ConstantPool) -> list[np.ndarray]:
    """Write numeric constants back to back into one allocation, and return each one's bytes.

    `buffers` must be in order of first use, and that order is kept in memory and in files. The GEMM
    kernel relies on it: after its last panel it prefetches past the end of its own weights,
    expecting the next step's there. Any other layout gives the same results, since a prefetch never
    faults, but loses that overlap.

    If `pool` already has a constant, that array is used and the next constant overwrites the new
    copy. The end of the allocation then stays untouched, and takes no physical memory. A buffer
    that already has an `array` is not copied.
    """
    sizes = [dim.evaluate(buffer.nbytes, {}) if buffer.fill else 0 for buffer in buffers]
    memory, start = allocate(sum(map(align_up, sizes))), 0
    stored, new = [], []
    for buffer, size in zip(buffers, sizes, strict=True):
        if buffer.array is not None:
            stored.append(buffer.array.reshape(-1).view(U8))
            continue
        assert buffer.fill
        written = memory[start : start + size]
        buffer.fill(written.view(buffer.dtype).reshape(dim.static_shape(buffer.shape)))
        buffer.fill = None  # This frees the source data.
        written.flags.writeable = False
        if (array := pool.find(written)) is None:
            new.append(array := written)
            start += align_up(size)
        stored.append(array)
    pool.add(new)
    return stored
