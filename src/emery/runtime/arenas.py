"""The temporary memory of calls in flight, which later calls reuse."""

import contextlib
from typing import Any

import numpy as np

from emery.base import tuning
from emery.runtime.memory import allocate


class Arena:
    """The temporary memory of one call, with each segment's binding to it."""

    __slots__ = ("_memory", "address", "bindings", "size")

    def __init__(self) -> None:
        self._memory: np.ndarray | None = None
        self.address = self.size = 0
        self.bindings: dict[object, Any] = {}

    @property
    def total_bytes(self) -> int:
        """Its own bytes, and those of its segments' growable slots."""
        return self.size + sum(b.growable.total_bytes for b in list(self.bindings.values()))

    def reserve(self, size: int) -> None:
        """Provide at least `size` bytes, with arbitrary contents. The address may change."""
        if size > self.size:
            self.release()
            self._memory = allocate(size)
            self.address, self.size = self._memory.ctypes.data, size

    def release(self) -> None:
        for binding in self.bindings.values():
            binding.forget()
        self.address, self.size, self._memory = 0, 0, None


class ArenaPool:
    """A program's arenas. A call takes one from `idle`, or else a new one, and gives it back."""

    def __init__(self) -> None:
        self.idle: list[Arena] = []
        self._arenas: set[int] = set()  # The ids of the idle ones and of those in use.

    def new(self) -> Arena:
        self._arenas.add(id(arena := Arena()))
        return arena

    def give_back(self, arena: Arena) -> None:
        """Keep an arena for a later call, but no memory that is far beyond what calls now need."""
        if arena.size > tuning.ALWAYS_KEPT_BYTES:
            needed = max(binding.arena_bytes for binding in arena.bindings.values())
            if arena.size > tuning.MAX_SPARE_FACTOR * needed:
                arena.release()
        self.idle.append(arena)
        if len(self._arenas) > 1:
            self._drop_surplus()

    def _drop_surplus(self) -> None:
        """After a burst of concurrent calls, keep one idle arena more than there are in use.

        Small ones all stay, since a steady load of short calls would make them again and again.
        """
        with contextlib.suppress(IndexError):  # Other threads may take them meanwhile.
            while (
                2 * len(self.idle) > len(self._arenas) + 1
                and sum(arena.total_bytes for arena in self.idle[:]) > tuning.ALWAYS_KEPT_BYTES
            ):
                self._arenas.discard(id(self.idle.pop(0)))
