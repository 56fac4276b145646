"""The calling convention of all kernels.

    kernel(arguments, buffers, begin, end, scratch)

A kernel's work is a number of independent units, and one call does those from `begin` up to `end`.
`arguments` holds an index into `buffers` and a byte offset for each operand, and then the symbolic
sizes. Constant sizes are embedded in the code, unless `Target.embeds_sizes` is false.
"""

from dataclasses import dataclass
from enum import IntEnum

from emery.base.dim import Size
from emery.codegen.routine import Routine


class FaultWord(IntEnum):
    """The i64 words of the fault record, through which a kernel reports an error or a jump."""

    KIND = 0  # A `Fault`, `JUMP`, or 0 for neither.
    VALUE = 1  # The offending value, or the distance of a jump in steps.
    LIMIT = 2  # The bound that the offending value broke.


FAULT_BUFFER = 0  # The index of the fault record among the buffers.
FAULT_WORDS = len(FaultWord)


class Fault(IntEnum):
    """An error that a kernel reports through the fault record."""

    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    SEQUENCE_LENGTH = 3
    BROKEN_REQUIREMENT = 4  # A body's requirement is broken. The runtime finds out which.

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


@dataclass(frozen=True)
class Kernel:
    """A generated routine, with what the executor needs to call it and to split its work."""

    routine: Routine
    operand_count: int
    sizes: tuple[Size, ...]  # Passed as arguments, after the operands.
    units: Size
    unit_cycles: Size  # A rough cost, from which the executor decides how far to split the work.
    scratch_bytes: Size  # For each thread.
