"""Share the arena among a segment's temporary buffers, by liveness.

Sizes are symbolic, so buffers get slots, not offsets. When the symbols are bound, each slot is as
large as its largest buffer.
"""

from emery.base import dim
from emery.plan.schedule import Segment
from emery.plan.views import Buffer

# Stands in for every symbol when sizes are compared. It affects only how well slots fit.
_TYPICAL_SIZE = 64


def assign_slots(segment: Segment) -> None:
    last_use = {buffer: step for step in segment.steps for buffer in step.buffers}
    slot_of: dict[Buffer, int] = {}
    capacities: list[int] = []
    free: list[int] = []
    for step in segment.steps:
        temporaries = [b for b in dict.fromkeys(step.buffers) if not (b.exposed or b.is_constant)]
        for buffer in temporaries:
            if buffer in slot_of:
                continue
            needed = _typical_bytes(buffer)
            if not free:
                free.append(len(capacities))
                capacities.append(0)
                segment.slots.append([])
            # The closest fit; among equals the latest freed, which is likeliest to be cached.
            slot = min(reversed(free), key=lambda s: _misfit(capacities[s], needed))
            free.remove(slot)
            slot_of[buffer], capacities[slot] = slot, max(capacities[slot], needed)
            segment.slots[slot].append(buffer)
        free += [slot_of[buffer] for buffer in temporaries if last_use[buffer] is step]


def _misfit(capacity: int, needed: int) -> tuple[bool, int]:
    return capacity < needed, abs(capacity - needed)


def _typical_bytes(buffer: Buffer) -> int:
    typical = dict.fromkeys(dim.symbols_of([buffer.nbytes]), _TYPICAL_SIZE)
    return dim.evaluate(buffer.nbytes, typical)
