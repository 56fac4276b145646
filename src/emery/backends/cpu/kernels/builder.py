"""The builder in which kernel generators emit code, by the convention of `emery.plan.kernel`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.display import printable
from emery.base.dtypes import F32, I64
from emery.base.target import Target
from emery.codegen.constants import constant_string
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Argument, Routine, RoutineBuilder
from emery.executable.abi import FAULT_BUFFER, FAULT_WORDS, JUMP, NUMBER_FORMAT, Fault, FaultWord
from emery.plan.kernel import Kernel


class KernelSpec(Protocol):
    """A hashable description of a kernel, from which its code is generated."""

    def generate(self, target: Target) -> Kernel: ...


class Subroutine(NamedTuple):
    """A part of a kernel that several kernels can share, and the sizes that it is passed."""

    routine: Routine
    operand_count: int
    sizes: tuple[Size, ...]


class SymbolTable:
    """Replaces a kernel's sizes with symbols, for the spec of a subroutine that serves any size."""

    def __init__(self) -> None:
        self.values: dict[str, Size] = {}

    def add(self, size: Size) -> Size:
        self.values[name := f"_argument{len(self.values)}"] = size
        return dim.symbol(name)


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
        self._sizes: list[Size] = []
        self._size_values: dict[Size, Expr] = {}
        with self.at_entry():
            self._first_size = self._arguments + 2 * len(dtypes)
        self.operands = [
            self.pointer(self._buffers[self._arguments[2 * i]] + self._arguments[2 * i + 1], dtype)
            for i, dtype in enumerate(dtypes)
        ]

    def size(self, size: Size) -> Index:
        """The value of a size in generated code: a constant, or a load from the arguments."""
        if isinstance(size, int):
            return size if self.target.embeds_sizes or size in (0, 1) else self.argument(size)
        if size not in self._size_values:
            self._size_values[size] = self.argument(size)
        return self._size_values[size]

    def argument(self, size: Size) -> Expr:
        """Load a size from the arguments even if it is constant, so the code serves any other."""
        self._sizes.append(size)
        with self.at_entry():
            return self._first_size[len(self._sizes) - 1]

    def call_subroutine(
        self,
        subroutine: Subroutine,
        symbols: Mapping[str, Size],
        begin: Index,
        end: Index,
        *further: Argument,
    ) -> None:
        """Call a subroutine on the last operands. `symbols` gives values to those in its sizes."""
        sizes = self._first_size + len(self._sizes)
        self._sizes += (dim.substitute(size, symbols) for size in subroutine.sizes)
        arguments = self._arguments + 2 * (len(self.operands) - subroutine.operand_count)
        self.call_void(
            subroutine.routine, arguments, self._buffers, begin, end, self.scratch, sizes, *further
        )

    def call_kernel(self, kernel: Kernel, first_operand: int, begin: Index, end: Index) -> None:
        """Call another kernel, whose operands are this one's from `first_operand` on."""
        count, sizes = 2 * kernel.operand_count, self._first_size + len(self._sizes)
        self._sizes += kernel.sizes
        arguments = self.stack_array(I64, count + len(kernel.sizes))
        for word in self.loop(count):
            arguments[word] = self._arguments[2 * first_operand + word]
        for word in self.loop(len(kernel.sizes)):
            arguments[count + word] = sizes[word]
        self.call_void(kernel.routine, arguments, self._buffers, begin, end, self.scratch)

    @property
    def fault_record(self) -> Pointer:
        return self.pointer(self._buffers[FAULT_BUFFER], I64)

    def fail_if(
        self, condition: Expr, message: str, *numbers: Index, fault: Fault = Fault.BAD_VALUE
    ) -> None:
        """Record a fault and return if a condition holds, since a trap would end the process.

        There may be two `numbers`, for which the message has a `{}` each.
        """
        assert len(numbers) <= min(message.count("{}"), FAULT_WORDS - FaultWord.FIRST)
        escaped = printable(message).replace("%", "%%")
        text = constant_string(escaped.replace("{}", NUMBER_FORMAT, len(numbers)))
        with self.if_(condition):
            self.fault_record[FaultWord.MESSAGE] = self.address_of(text).address
            self._report(int(fault), numbers)

    def checked_index(self, index: Expr, size: Index) -> Expr:
        """Resolve a scalar index, which counts from the end if negative. Fail if it is outside."""
        given = index.to(I64)
        resolved = select(given < 0, given + size, given)
        message = "index {} is outside an axis of size {}"
        self.fail_if(~resolved.in_range(size), message, given, size)
        return resolved

    def jump_if(self, condition: Expr, distance: Index) -> None:
        """Return if a condition holds, and have the executor skip `distance` steps."""
        with self.if_(condition):
            self._report(JUMP, [distance])

    def _report(self, kind: int, numbers: Sequence[Index]) -> None:
        record = self.fault_record
        record[FaultWord.KIND] = kind
        for word, number in enumerate(numbers, FaultWord.FIRST):
            record[word] = number
        self.ret()

    def kernel(self, name: str, units: Size, unit_cycles: Size, scratch_bytes: Size = 0) -> Kernel:
        """Finish the routine, and describe its work to the executor.

        `name` labels the routine's symbol. `unit_cycles` only decides how the work is split among
        threads, so generators estimate it with rough constants.
        """
        routine, sizes = self.finish(name), tuple(self._sizes)
        return Kernel(routine, len(self.operands), sizes, units, unit_cycles, scratch_bytes)


class SubroutineBuilder(KernelBuilder):
    """Emits a subroutine. It has a kernel's parameters, then its sizes' address, then any others.

    After a fault it returns to its caller, which may go on but cannot clear the fault.
    """

    def __init__(self, target: Target, dtypes: Sequence[np.dtype]) -> None:
        super().__init__(target._replace(embeds_sizes=True), dtypes)
        self._first_size = self.pointer_parameter(I64)

    def subroutine(self, name: str) -> Subroutine:
        return Subroutine(self.finish(name), len(self.operands), tuple(self._sizes))
