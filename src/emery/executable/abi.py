"""The layouts that generated code shares with the runtime that calls it."""

from enum import IntEnum
from typing import Any

from emery.base import errors

ALIGNMENT = 64  # Of constants and of the arena's slots, in bytes.

# The indices of the buffers that every segment has. The arena starts with each thread's scratch.
FAULT_BUFFER, ARENA_BUFFER, FIRST_EXTERNAL_BUFFER = 0, 1, 2

# A thread pool has a header, a line for each thread, and a record for each call that it can serve
# at once. A record has a line for its step, and one for each thread. A line is what different
# threads' words are kept apart by, against false sharing. Words have 64 bits.
POOL_HEADER_WORDS, POOL_LINE_WORDS, POOL_CALLS = 48, 16, 64

VALUE_WORDS = 2  # The values of a size program have 128 bits.


class FaultWord(IntEnum):
    """The i64 words of the fault record, through which a kernel reports an error or a jump."""

    KIND = 0  # A `Fault`, `JUMP`, or 0 for neither.
    MESSAGE = 1  # The address of a format for `printf`, with only `NUMBER_FORMAT` and "%%".
    FIRST = 2  # The message's first number, or the distance of a jump in steps.
    SECOND = 3


FAULT_WORDS = len(FaultWord)
NUMBER_FORMAT = "%lld"


class Fault(IntEnum):
    """An error that a kernel reports through the fault record."""

    BAD_VALUE = 1  # Such as an index out of range.
    LIMIT = 2  # The values ask for more work or memory than Emery allows.
    BAD_SIZES = 3
    BAD_MODEL = 4
    # The rest have no message.
    BROKEN_REQUIREMENT = 5  # A body's requirement is broken. The step's check finds out which.
    FAILED_PHASE = 6  # The instruction FIRST of the segment's size program failed.
    NEEDS_MEMORY = 7  # The growable slot FIRST must hold SECOND bytes. The call can then resume.


FAULT_ERRORS: dict[Fault, type[errors.Error]] = {
    Fault.BAD_VALUE: errors.ExecutionError,
    Fault.LIMIT: errors.LimitError,
    Fault.BAD_SIZES: errors.DimensionMismatchError,
    Fault.BAD_MODEL: errors.ModelError,
}


class SlotWord(IntEnum):
    """The words that describe a growable slot, whose memory the executor's caller provides."""

    ADDRESS = 0
    CAPACITY = 1
    PEAK = 2  # The most bytes that were needed since the caller cleared this word.
    WORDS = 3


# The kind that is recorded for a jump. Its distance counts from the next step, and may be negative.
JUMP = max(Fault) + 1

# The message of a size program that fails at an instruction with no message of its own.
OVERFLOW_MESSAGE = "these sizes are too large for any machine's memory"

# What a stream's call does with a history buffer first: nothing, or move the frames that are still
# needed to the start of its memory, or to the start of new memory.
HISTORY_STAYS, HISTORY_MOVES, HISTORY_REALLOCATES = 0, 1, 2


def pool_words(threads: Any) -> Any:
    """The size in words of a pool, for a thread count that is an int or an `Expr`."""
    return (threads + (threads + 1) * POOL_CALLS) * POOL_LINE_WORDS + POOL_HEADER_WORDS
