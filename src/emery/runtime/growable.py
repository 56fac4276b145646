"""The memory of a segment's growable slots, which hold the buffers whose sizes depend on data."""

import numpy as np

from emery.base import tuning
from emery.base.dtypes import I64, U8
from emery.base.memory import check_memory_fits
from emery.executable.abi import ALIGNMENT, SlotWord
from emery.runtime.memory import address_of, allocate, allocate_guarded, expect_arrays

_EMPTY = np.empty(0, U8)


class GrowableSlots:
    """Each slot's memory, and the words through which the executor finds it.

    The first `result_count` slots hold one result each. With `is_guarded`, a slot grows by no more
    than is needed, and ends at a guard page.
    """

    def __init__(self, count: int, result_count: int, is_guarded: bool) -> None:
        self._result_count, self._is_guarded = result_count, is_guarded
        self.words = np.zeros((count, SlotWord.WORDS), I64)
        # A large result's slot is refilled in each call, and these are quicker to index.
        self._addresses = self.words[:, SlotWord.ADDRESS].data
        self._capacities = self.words[:, SlotWord.CAPACITY].data
        self._memory, self.total_bytes, self._largest_result = [_EMPTY] * count, 0, 0

    def grow(self, slot: int, needed: int) -> None:
        """Give a slot at least `needed` bytes, and keep its contents."""
        old = self._memory[slot]
        if self._is_guarded:
            new = allocate_guarded(needed)
        else:
            size = max(needed, tuning.GROWTH_FACTOR * old.size, tuning.MIN_GROWABLE_BYTES)
            check_memory_fits(self.total_bytes + size)
            new = self._allocate_result(size) if slot < self._result_count else allocate(size)
        if old.size:
            new[: old.size] = old
        self._replace(slot, new)

    def take_result(self, slot: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
        """Return a slot's contents: a copy, or if it is large, the slot's own memory."""
        memory = self._memory[slot]
        result = np.ndarray(shape, dtype, memory)
        is_worth_a_copy = result.nbytes < tuning.MAX_COPIED_RESULT_BYTES or self._is_guarded
        if is_worth_a_copy or memory.size > tuning.GROWTH_FACTOR * result.nbytes:
            return result.copy()
        self._replace(slot, _EMPTY)
        return result

    def trim(self) -> None:
        """After a call, free the memory if it is far beyond what the call needed."""
        if self.total_bytes > tuning.MAX_SPARE_FACTOR * self.words[:, SlotWord.PEAK].sum():
            self.release()
        self.words[:, SlotWord.PEAK] = 0

    def release(self) -> None:
        self.words[:] = 0
        self._memory, self.total_bytes = [_EMPTY] * len(self._memory), 0

    def _allocate_result(self, size: int) -> np.ndarray:
        """Allocate on the heap, where the caller's freed results are reused without page faults."""
        if size > self._largest_result:
            self._largest_result = size
            expect_arrays(size)
        memory = np.empty(size + ALIGNMENT, U8)
        start = -address_of(memory) % ALIGNMENT
        return memory[start : start + size]

    def _replace(self, slot: int, new: np.ndarray) -> None:
        # In this order, an interrupt leaves no capacity that lacks its memory.
        self._capacities[slot] = 0
        self.total_bytes += new.size - self._memory[slot].size
        self._memory[slot] = new
        self._addresses[slot] = address_of(new)
        self._capacities[slot] = new.size
