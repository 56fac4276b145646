"""The frames that a stream keeps between calls, on tapes that it moves along."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from emery.base import dim
from emery.runtime.memory import zeros
from emery.runtime.program import Program
from emery.streaming.flows import Tape

# A tape's memory, and where in it the frames that are held begin.
Place = tuple[np.ndarray, int]

ROOM = 4  # Times what one call needs, so the history is moved to the front only now and then.
MOST_ROOM, ALWAYS_KEPT_FRAMES = 16, 4096


def blank_places(program: Program, tapes: Iterable[Tape], sizes: Mapping[str, int]) -> list[Place]:
    buffers = (program.plan.inputs[tape.name] for tape in tapes)
    return [
        (zeros((0, *(dim.evaluate(n, sizes) for n in b.shape[1:])), b.dtype), 0) for b in buffers
    ]


def feed_tapes(
    tapes: Sequence[Tape], places: Sequence[Place], arrays: dict[str, Any], sizes: Mapping[str, int]
) -> list[Place]:
    """Add each tape to `arrays`, and return the places for the next call.

    The frames at the old places stay as they are, in case this call fails.
    """
    following = []
    for (name, held, needed, dropped), (memory, start) in zip(tapes, places, strict=True):
        length = sizes[needed]
        if not start + length <= len(memory) <= MOST_ROOM * length + ALWAYS_KEPT_FRAMES:
            history = memory[start : start + sizes[held]]
            if not length <= start <= len(memory) <= MOST_ROOM * length + ALWAYS_KEPT_FRAMES:
                memory = zeros((ROOM * length, *memory.shape[1:]), memory.dtype)
            memory[: len(history)], start = history, 0
        arrays[name] = memory[start : start + length]
        following.append((memory, start + sizes[dropped]))
    return following
