"""The memory of a segment's growable slots, which hold the buffers whose sizes depend on data."""

import numpy as np

from emery.base import tuning
from emery.base.dtypes import I64, U8
from emery.base.memory import check_memory_fits
from emery.executable.abi import SlotWord
from emery.runtime.memory import address_of, allocate, allocate_guarded

_EMPTY = np.empty(0, U8)


class GrowableSlots:
    """Each slot's memory, and the words through which the executor finds it.

    With `is_guarded`, a slot grows by no more than is needed, and ends at a guard page.
    """

    def __init__(self, count: int, is_guarded: bool = False) -> None:
        self.words = np.zeros((count, SlotWord.WORDS), I64)
        self.memory, self.total_bytes, self._is_guarded = [_EMPTY] * count, 0, is_guarded

    def grow(self, slot: int, needed: int) -> None:
        """Give a slot at least `needed` bytes, and keep its contents."""
        old = self.memory[slot]
        if self._is_guarded:
            new = allocate_guarded(needed)
        else:
            size = max(needed, tuning.GROWTH_FACTOR * old.size, tuning.MIN_GROWABLE_BYTES)
            check_memory_fits(self.total_bytes + size)
            new = allocate(size)
        new[: old.size] = old
        # In this order, an interrupt leaves no capacity that lacks its memory.
        self.words[slot] = 0
        self.memory[slot] = new
        self.total_bytes = sum(memory.size for memory in self.memory)
        self.words[slot] = address_of(new), new.size, 0

    def trim(self) -> None:
        """After a call, free the memory if it is far beyond what the call needed."""
        if self.total_bytes > tuning.MAX_SPARE_FACTOR * self.words[:, SlotWord.PEAK].sum():
            self.release()
        self.words[:, SlotWord.PEAK] = 0

    def release(self) -> None:
        self.words[:] = 0
        self.memory, self.total_bytes = [_EMPTY] * len(self.memory), 0
