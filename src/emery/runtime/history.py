"""The memory of a stream's history buffers. The stream's size program decides when they move."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emery.executable.abi import HISTORY_REALLOCATES
from emery.executable.model import HistoryBuffer
from emery.runtime.memory import zeros

# A history buffer's memory, and the index in it of the first frame that is still needed.
HistoryPosition = tuple[np.ndarray, int]


def feed_histories(
    histories: Sequence[HistoryBuffer],
    positions: Sequence[HistoryPosition],
    decisions: Sequence[int],
    arrays: dict[str, Any],
    sizes: Mapping[str, int],
) -> list[HistoryPosition]:
    """Add each history buffer's window to `arrays`, and return the positions for the next call.

    `decisions` are the size program's results for the histories.
    """
    next_positions = []
    for index, (name, _, needed, dropped) in enumerate(histories):
        memory, start = positions[index]
        if action := decisions[3 * index]:
            capacity, kept = decisions[3 * index + 1 : 3 * index + 3]
            past_frames = memory[start : start + kept]
            if action == HISTORY_REALLOCATES:
                memory = zeros((capacity, *memory.shape[1:]), memory.dtype)
            memory[:kept], start = past_frames, 0
        arrays[name] = memory[start : start + sizes[needed]]
        next_positions.append((memory, start + sizes[dropped]))
    return next_positions
