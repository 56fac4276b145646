"""The one way in which every kernel is called.

    kernel(arguments, buffers, begin, end, scratch)

A kernel's work is a count of independent units; a call does those from `begin` up to `end`.
`arguments` holds, for each operand, an index into `buffers` and a byte offset, and then the
sizes that are symbolic. Constant sizes are written into the code, if the target `embeds_sizes`.
"""

from dataclasses import dataclass
from enum import IntEnum

from emery.base.dim import Size
from emery.codegen.routine import Routine

# buffers[0] points to three words: a `Fault`, the offending value and the limit it broke.
FAULT_BUFFER = 0
FAULT_WORDS = 3
# In the place of a `Fault`, a jump: the value is how many steps the executor skips, or goes back.
JUMP = 5


class Fault(IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    LENGTH = 3
    UNSUITABLE_SIZES = 4  # The runtime knows which.

    @property
    def template(self) -> str:
        """What went wrong, for a fault in the data."""
        if self is Fault.INDEX_OUT_OF_RANGE:
            return "index {value} is outside an axis of size {limit}"
        if self is Fault.LENGTH:
            return "a sequence's length is outside 0 to {limit}: it is {value}"
        return "integer division by zero"


@dataclass(frozen=True)
class Kernel:
    routine: Routine
    sizes: tuple[Size, ...]
    units: Size
    unit_cycles: Size  # A rough cost, from which the executor decides how far to split the work.
    scratch_bytes: Size  # For each thread.
