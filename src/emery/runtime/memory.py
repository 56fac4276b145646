"""Allocate aligned memory for weights, arenas and state buffers."""

import ctypes
import math
from collections.abc import Iterable

import numpy as np

from emery.base import dim, tuning
from emery.base.dtypes import U8
from emery.base.host import (
    HUGE_PAGE_BYTES,
    PAGE_BYTES,
    advise_huge_pages,
    map_anonymous,
    protect_page,
)
from emery.base.memory import check_memory_fits, reporting_out_of_memory
from emery.executable.abi import ALIGNMENT

# At index `id(x) // 8`, the word after the header of the object `x`. Indexing makes no new object.
_words_after_headers = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))


def align_up(size: int) -> int:
    """Round `size` up to the alignment of buffers."""
    return dim.round_up(size, ALIGNMENT)


def _address_from_ctypes(array: np.ndarray) -> int:
    return array.ctypes.data


def _address_from_struct(array: np.ndarray) -> int:
    """Read the data pointer, which NumPy's C ABI puts right after the object header."""
    return _words_after_headers[id(array) >> 3]


def _struct_layout_is_known() -> bool:
    # An offset view, so that a pointer to its base's data would not pass.
    probe = np.zeros(2, U8)[1:]
    return _address_from_struct(probe) == _address_from_ctypes(probe)


# The address of an array's data. Reading the struct is over ten times as fast as `ctypes.data`.
address_of = _address_from_struct if _struct_layout_is_known() else _address_from_ctypes


def any_overlap(written: Iterable[np.ndarray], read: Iterable[np.ndarray]) -> bool:
    """Whether an array that is written shares memory with any other. All must be contiguous."""
    spans = [(address_of(array), array.nbytes, True) for array in written]
    spans += [(address_of(array), array.nbytes, False) for array in read if array.size]
    end = written_end = 0
    for start, size, is_written in sorted(spans):
        if start < (end if is_written else written_end):
            return True
        end = max(end, start + size)
        if is_written:
            written_end = start + size
    return False


def allocate(size: int) -> np.ndarray:
    """Map zeroed, page-aligned bytes, which return to the system when the array is dropped."""
    check_memory_fits(size)
    if size < HUGE_PAGE_BYTES // 2:
        return np.frombuffer(map_anonymous(size + 1), U8)[:size]  # A mapping cannot be empty.
    # Huge pages cause fewer TLB misses, and far fewer page faults. The slack at both ends lets the
    # array start at a huge page, and end inside a whole one.
    mapping = map_anonymous(size + 2 * HUGE_PAGE_BYTES)
    memory = np.frombuffer(mapping, U8)
    advise_huge_pages(mapping)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + size]


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Make an array of zeros that is aligned to a cache line, or an array of empty strings."""
    size = math.prod(shape) * dtype.itemsize
    check_memory_fits(size)
    if dtype.hasobject:
        return np.full(shape, "", dtype)
    with reporting_out_of_memory("for these sizes"):
        memory = np.zeros(size + ALIGNMENT, U8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def expect_arrays(total_bytes: int) -> None:
    """Prepare for calls that each allocate arrays of so many bytes in all, which are soon freed.

    glibc gives freed memory back to the system, to be faulted in again by the next call, once that
    exceeds twice the largest block that it has freed. So one block of the whole size is freed now.
    """
    low, high = tuning.MALLOC_MAPPING_BYTES
    if total_bytes > low:
        np.empty(min(total_bytes, high), U8)


def allocate_guarded(size: int) -> np.ndarray:
    """Allocate for the debug arena: bytes that read as NaN, and end at a guard page."""
    check_memory_fits(size)
    page, usable = PAGE_BYTES, dim.round_up(size, PAGE_BYTES)
    memory = np.frombuffer(map_anonymous(usable + 2 * page), U8)
    memory[page : page + usable] = 0xFF
    for guard in (0, page + usable):
        protect_page(memory.ctypes.data + guard)
    return memory[page + usable - size : page + usable]
