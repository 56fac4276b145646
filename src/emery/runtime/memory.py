"""Memory for weights, arenas and tapes."""

import ctypes
import math
from typing import Any

import numpy as np

from emery.base import tuning
from emery.base.host import PAGE_BYTES, advise_huge_pages, map_anonymous, protect_page
from emery.base.memory import check_memory_fits, reporting_out_of_memory

ALIGNMENT = 64
HUGE_PAGE = 2**21

_word_at = ctypes.c_ssize_t.from_address


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def address_of(array: np.ndarray) -> int:
    """Eight times as fast as `ctypes.data`. NumPy's C ABI puts it right after the object header."""
    if type(array) is not np.ndarray:
        return array.ctypes.data
    return _word_at(id(array) + object.__basicsize__).value


def allocate(size: int) -> np.ndarray:
    """Zeroed, page-aligned bytes that go back to the system when dropped."""
    check_memory_fits(size)
    slack = 2 * HUGE_PAGE if size >= HUGE_PAGE // 2 else 1
    mapping = map_anonymous(size + slack)
    memory = np.frombuffer(mapping, np.uint8)
    if slack == 1:
        return memory[:size]
    # Huge pages spare the TLB, and are mapped with far fewer faults.
    advise_huge_pages(mapping)
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + size]


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned to a cache line. Strings start empty."""
    size = math.prod(shape) * dtype.itemsize
    check_memory_fits(size)
    if dtype.hasobject:
        return np.full(shape, "", dtype)
    with reporting_out_of_memory("for these sizes"):
        memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class Arena:
    """The temporary memory of one call in flight, kept for the next."""

    def __init__(self) -> None:
        self._memory: np.ndarray | None = None
        self._address = self._size = self._needed = 0
        self.placements: dict[object, Any] = {}  # What its users worked out from its address.

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes. Their contents are arbitrary."""
        if size > self._needed:
            self._needed = size
        if size > self._size:
            self._release()
            self._memory = allocate(size)
            self._address, self._size = self._memory.ctypes.data, size
        return self._address

    def end_call(self) -> None:
        """Do not let one large call hold memory for ever."""
        if (
            self._size > tuning.ALWAYS_KEPT_BYTES
            and self._size > tuning.MAX_SPARE_FACTOR * self._needed
        ):
            self._release()
        self._needed = 0

    def _release(self) -> None:
        self._size, self._memory = 0, None
        self.placements.clear()


def guarded(size: int) -> np.ndarray:
    """For the debug arena: bytes that read as NaN, and end at a page that may not be touched."""
    check_memory_fits(size)
    page, usable = PAGE_BYTES, aligned(size, PAGE_BYTES)
    memory = np.frombuffer(map_anonymous(usable + 2 * page), np.uint8)
    memory[page : page + usable] = 0xFF
    for guard in (0, page + usable):
        protect_page(memory.ctypes.data + guard)
    return memory[page + usable - size : page + usable]
