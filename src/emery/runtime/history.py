"""History buffers, which keep a stream's past frames between calls.

Each call sees a window that slides along the buffer. When the window reaches the end, the frames
that are still needed are moved to the start.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from emery.base import dim, tuning
from emery.passes.streaming.builder import HistoryBuffer
from emery.runtime.memory import zeros
from emery.runtime.program import Program

# A history buffer's memory, and the index in it of the first frame that is still needed.
HistoryPosition = tuple[np.ndarray, int]


def empty_histories(
    program: Program, histories: Iterable[HistoryBuffer], sizes: Mapping[str, int]
) -> list[HistoryPosition]:
    """Make the history buffers of a new stream, which hold no frames."""
    buffers = (program.plan.inputs[history.name] for history in histories)
    return [
        (zeros((0, *(dim.evaluate(n, sizes) for n in b.shape[1:])), b.dtype), 0) for b in buffers
    ]


def feed_histories(
    histories: Sequence[HistoryBuffer],
    positions: Sequence[HistoryPosition],
    arrays: dict[str, Any],
    sizes: Mapping[str, int],
) -> list[HistoryPosition]:
    """Add each history buffer's window to `arrays`, and return the positions for the next call.

    The frames at the old positions are left intact, in case this call fails.
    """
    next_positions = []
    for (name, held, needed, dropped), (memory, start) in zip(histories, positions, strict=True):
        length = sizes[needed]
        max_capacity = tuning.MAX_HISTORY_CAPACITY_FACTOR * length + tuning.ALWAYS_KEPT_FRAMES
        is_too_large = len(memory) > max_capacity
        if is_too_large or start + length > len(memory):
            past_frames = memory[start : start + sizes[held]]
            # The memory is reused only if the new window does not overlap the old frames.
            if is_too_large or not length <= start <= len(memory):
                capacity = tuning.HISTORY_CAPACITY_FACTOR * length
                memory = zeros((capacity, *memory.shape[1:]), memory.dtype)
            memory[: len(past_frames)] = past_frames
            start = 0
        arrays[name] = memory[start : start + length]
        next_positions.append((memory, start + sizes[dropped]))
    return next_positions
