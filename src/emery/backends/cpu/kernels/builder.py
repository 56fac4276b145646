"""The builder in which kernel generators emit code, by the convention of `emery.plan.kernel`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer
from emery.codegen.routine import RoutineBuilder
from emery.plan.kernel import FAULT_BUFFER, JUMP, Fault, FaultWord, Kernel


class KernelSpec(Protocol):
    """A hashable description of a kernel, from which its code is generated."""

    def generate(self, target: Target) -> Kernel: ...


class KernelBuilder(RoutineBuilder):
    """Emits a kernel that has one operand for each of `dtypes`.

    `operands` are pointers to them. A call does the units from `begin` to `end`, and `scratch` is
    the calling thread's scratch memory.
    """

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
        """The value of a size in generated code: a constant, or a load from the arguments."""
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
        """Record a fault and return if a condition holds, since a trap would end the process."""
        self._report_if(condition, int(fault), value, limit)

    def jump_if(self, condition: Expr, distance: Index) -> None:
        """Return if a condition holds, and have the executor skip `distance` steps."""
        self._report_if(condition, JUMP, distance, 0)

    def _report_if(self, condition: Expr, kind: int, value: Index, limit: Index) -> None:
        with self.if_(condition):
            record = self.fault_record
            record[FaultWord.KIND] = kind
            record[FaultWord.VALUE], record[FaultWord.LIMIT] = value, limit
            self.ret()

    def kernel(self, name: str, units: Size, unit_cycles: Size, scratch_bytes: Size = 0) -> Kernel:
        """Finish the routine, and describe its work to the executor.

        `name` labels the routine's symbol. `unit_cycles` only decides how the work is split among
        threads, so generators estimate it with rough constants.
        """
        routine, sizes = self.finish(name), tuple(self._sizes)
        return Kernel(routine, len(self.operands), sizes, units, unit_cycles, scratch_bytes)
