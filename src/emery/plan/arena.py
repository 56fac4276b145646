"""Share the arena among a segment's temporary buffers, by liveness.

Sizes are symbolic, so buffers get slots, not offsets. When the symbols are bound, each slot is as
large as its largest buffer. Those whose sizes the segment itself finds get growable slots, outside
the arena.
"""

import bisect
import functools
import math
import operator

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.plan.steps import NativeStep, Segment
from emery.plan.views import Buffer

_CAPACITY = operator.itemgetter(0)


class _FreeSlots:
    """The free slots, ordered by capacity and then by the time when they were freed."""

    def __init__(self) -> None:
        self._slots: list[tuple[int, int]] = []

    def add(self, capacity: int, slot: int) -> None:
        bisect.insort(self._slots, (capacity, slot), key=_CAPACITY)

    def take(self, needed: int) -> int | None:
        """Remove and return the smallest slot that fits, or else the largest, which must grow.

        Among equals it is the one freed last, whose memory may still be in the CPU's cache.
        """
        if not self._slots:
            return None
        fitting = bisect.bisect_left(self._slots, needed, key=_CAPACITY)
        capacity, _ = self._slots[min(fitting, len(self._slots) - 1)]
        return self._slots.pop(bisect.bisect(self._slots, capacity, key=_CAPACITY) - 1)[1]


def assign_slots(segment: Segment) -> None:
    """Fill the segment's slots, so that buffers that share one are never live together."""
    bound, buffers = set(segment.new_symbols), segment.buffers
    growable = {b for b in buffers if bound and not bound.isdisjoint(dim.symbols_of(b.shape))}
    temporary = {b for b in buffers if not (b.is_external or b.is_constant or b in growable)}
    segment.slots = _share_slots(segment.steps, temporary)
    # A result has a slot to itself, so that its memory can be handed to the caller.
    results = [buffer for buffer in buffers if buffer.is_external and buffer in growable]
    shared = _share_slots(segment.steps, growable.difference(results))
    segment.growable_slots = [*([buffer] for buffer in results), *shared]


def _share_slots(steps: list[NativeStep], buffers: set[Buffer]) -> list[list[Buffer]]:
    last_use = {buffer: step for step in steps if buffers for buffer in step.buffers}
    slots: list[list[Buffer]] = []
    slot_of: dict[Buffer, int] = {}
    capacities: list[int] = []
    free = _FreeSlots()
    typical = functools.cache(_typical_size)
    for step in steps if buffers else ():
        used = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in buffers]
        for buffer in used:
            if buffer in slot_of:
                continue
            needed = math.prod(map(typical, buffer.shape)) * buffer.dtype.itemsize
            if (slot := free.take(needed)) is None:
                slot = len(capacities)
                capacities.append(0)
                slots.append([])
            slot_of[buffer] = slot
            capacities[slot] = max(capacities[slot], needed)
            slots[slot].append(buffer)
        for slot in (slot_of[buffer] for buffer in used if last_use[buffer] is step):
            free.add(capacities[slot], slot)
    return slots


def _typical_size(size: Size) -> int:
    return dim.evaluate(size, dict.fromkeys(dim.symbols_of([size]), tuning.ARENA_TYPICAL_SIZE))
