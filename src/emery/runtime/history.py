"""The frames that a stream keeps between calls, on tapes that it moves along."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from emery.base import dim, tuning
from emery.passes.streaming.flows import HistoryBuffer
from emery.runtime.memory import zeros
from emery.runtime.program import Program

# A tape's memory, and where in it the frames that are held begin.
HistoryPosition = tuple[np.ndarray, int]


def empty_histories(
    program: Program, tapes: Iterable[HistoryBuffer], sizes: Mapping[str, int]
) -> list[HistoryPosition]:
    buffers = (program.plan.inputs[tape.name] for tape in tapes)
    return [
        (zeros((0, *(dim.evaluate(n, sizes) for n in b.shape[1:])), b.dtype), 0) for b in buffers
    ]


def feed_histories(
    tapes: Sequence[HistoryBuffer],
    places: Sequence[HistoryPosition],
    arrays: dict[str, Any],
    sizes: Mapping[str, int],
) -> list[HistoryPosition]:
    """Add each tape to `arrays`, and return the places for the next call.

    The frames at the old places stay as they are, in case this call fails.
    """
    following = []
    for (name, held, needed, dropped), (memory, start) in zip(tapes, places, strict=True):
        length = sizes[needed]
        if (
            not start + length
            <= len(memory)
            <= tuning.MAX_HISTORY_CAPACITY_FACTOR * length + tuning.ALWAYS_KEPT_FRAMES
        ):
            history = memory[start : start + sizes[held]]
            if (
                not length
                <= start
                <= len(memory)
                <= tuning.MAX_HISTORY_CAPACITY_FACTOR * length + tuning.ALWAYS_KEPT_FRAMES
            ):
                memory = zeros(
                    (tuning.HISTORY_CAPACITY_FACTOR * length, *memory.shape[1:]), memory.dtype
                )
            memory[: len(history)], start = history, 0
        arrays[name] = memory[start : start + length]
        following.append((memory, start + sizes[dropped]))
    return following
