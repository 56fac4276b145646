"""The calling convention of all kernels.

    kernel(arguments, buffers, begin, end, scratch)

A kernel's work is a number of independent units, and one call does those from `begin` up to `end`.
`arguments` holds an index into `buffers` and a byte offset for each operand, and then the sizes
that are not embedded in the code: the symbolic ones, and constants where layers share a routine.
"""

from dataclasses import dataclass

from emery.base import dim
from emery.base.dim import Size
from emery.codegen.routine import Routine

# The thread count. A kernel may cut its work finer by it, but its results must stay the same.
THREADS_SYMBOL = "_threads"
THREADS = dim.symbol(THREADS_SYMBOL)


@dataclass(frozen=True)
class Kernel:
    """A generated routine, with what the executor needs to call it and to split its work."""

    routine: Routine
    operand_count: int
    sizes: tuple[Size, ...]  # Passed as arguments, after the operands.
    units: Size
    unit_cycles: Size  # A rough cost, from which the executor decides how far to split the work.
    scratch_bytes: Size  # For each thread.
