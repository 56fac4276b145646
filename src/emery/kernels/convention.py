"""The one way in which every kernel is called.

    kernel(arguments, buffers, begin, end, scratch)

A kernel's work is a count of independent units; a call does those from `begin` up to `end`.
`arguments` holds, for each operand, an index into `buffers` and a byte offset, and then the
sizes that are symbolic. Constant sizes are written into the code, if the target `embeds_sizes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.jit.code import Code, Routine
from emery.jit.expr import Expr, Index
from emery.jit.memory import Pointer
from emery.jit.target import Target

# buffers[0] points to three words: a `Fault`, the offending value and the limit it broke.
FAULT_BUFFER = 0
FAULT_WORDS = 3


class Fault(IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    LENGTH = 3
    UNSUITABLE_SIZES = 4  # The runtime knows which.
    JUMP = 5  # No fault: the value is how many steps the executor skips, or goes back.

    @property
    def template(self) -> str:
        """What went wrong, for a fault in the data."""
        if self is Fault.INDEX_OUT_OF_RANGE:
            return "index {value} is outside an axis of size {limit}"
        if self is Fault.LENGTH:
            return "a sequence's length is outside 0 to {limit}: it is {value}"
        return "integer division by zero"


class Access(NamedTuple):
    """How a kernel walks an operand: its stride, in elements, along each axis of the work."""

    dtype: np.dtype
    strides: Shape


@dataclass(frozen=True)
class Kernel:
    routine: Routine
    sizes: tuple[Size, ...]
    units: Size
    unit_cycles: Size  # A rough cost, from which the executor decides how far to split the work.
    scratch_bytes: Size  # For each thread.


class Spec(Protocol):
    def generate(self, target: Target) -> Kernel: ...


class KernelCode(Code):
    def __init__(self, target: Target, dtypes: Sequence[np.dtype]) -> None:
        super().__init__(target)
        self._arguments = self.pointer_parameter(I64)
        self._buffers = self.pointer_parameter(I64)
        self.begin, self.end = self.integer_parameter(), self.integer_parameter()
        self.scratch = self.pointer_parameter(F32)
        self._sizes: dict[Size, Expr] = {}
        self.operands = [
            self.pointer(self._buffers[self._arguments[2 * i]] + self._arguments[2 * i + 1], dtype)
            for i, dtype in enumerate(dtypes)
        ]

    def size(self, size: Size) -> Index:
        if isinstance(size, int) and (self.target.embeds_sizes or size in (0, 1)):
            return size
        if size not in self._sizes:
            with self.at_entry():
                self._sizes[size] = self._arguments[2 * len(self.operands) + len(self._sizes)]
        return self._sizes[size]

    @property
    def fault_record(self) -> Pointer:
        return self.pointer(self._buffers[FAULT_BUFFER], I64)

    def fail_if(self, condition: Expr, fault: Fault, value: Index = 0, limit: Index = 0) -> None:
        """Report to Python and leave the kernel, since a native fault would end the process."""
        with self.when(condition):
            record = self.fault_record
            record[0], record[1], record[2] = int(fault), value, limit
            self.leave()

    def kernel(self, name: str, units: Size, unit_cycles: Size, scratch_bytes: Size = 0) -> Kernel:
        return Kernel(self.finish(name), tuple(self._sizes), units, unit_cycles, scratch_bytes)
