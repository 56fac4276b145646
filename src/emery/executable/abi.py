"""The layouts that generated code shares with the runtime that calls it."""

from enum import IntEnum
from typing import Any

ALIGNMENT = 64  # Of constants and of the arena's slots, in bytes.

# The indices of the buffers that every segment has. The arena starts with each thread's scratch.
FAULT_BUFFER, ARENA_BUFFER, FIRST_EXTERNAL_BUFFER = 0, 1, 2

# A thread pool is a header and then a part for each thread, in 64-bit words.
POOL_HEADER_WORDS, POOL_THREAD_WORDS = 80, 16

VALUE_WORDS = 2  # The values of a size program have 128 bits.


class FaultWord(IntEnum):
    """The i64 words of the fault record, through which a kernel reports an error or a jump."""

    KIND = 0  # A `Fault`, `JUMP`, or 0 for neither.
    VALUE = 1  # The offending value, or the distance of a jump in steps.
    LIMIT = 2  # The bound that the offending value broke.


FAULT_WORDS = len(FaultWord)


class Fault(IntEnum):
    """An error that a kernel reports through the fault record."""

    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    SEQUENCE_LENGTH = 3
    BROKEN_REQUIREMENT = 4  # A body's requirement is broken. The step's check finds out which.

    @property
    def message_format(self) -> str:
        """The format string of the message, for a fault that the data caused."""
        if self is Fault.INDEX_OUT_OF_RANGE:
            return "index {value} is outside an axis of size {limit}"
        if self is Fault.SEQUENCE_LENGTH:
            return "a sequence's length is outside 0 to {limit}: it is {value}"
        return "integer division by zero"


# The kind that is recorded for a jump. Its distance counts from the next step, and may be negative.
JUMP = max(Fault) + 1

# The message of a size program that fails at an instruction with no message of its own.
OVERFLOW_MESSAGE = "these sizes are too large for any machine's memory"

# What a stream's call does with a history buffer first: nothing, or move the frames that are still
# needed to the start of its memory, or to the start of new memory.
HISTORY_STAYS, HISTORY_MOVES, HISTORY_REALLOCATES = 0, 1, 2


def pool_words(threads: Any) -> Any:
    """The size in words of a pool, for a thread count that is an int or an `Expr`."""
    return threads * POOL_THREAD_WORDS + POOL_HEADER_WORDS
