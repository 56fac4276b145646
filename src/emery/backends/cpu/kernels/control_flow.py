"""The kernels of control flow. They leave a jump in the fault record, which the executor takes."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import vector_loop
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64, U8
from emery.codegen.target import Target
from emery.plan.kernel import Fault, Kernel


@dataclass(frozen=True)
class JumpUnless:
    """Go on `distance` steps after the next, unless the one operand is true."""

    distance: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [BOOL])
        code.jump_if(~code.operands[0][0], code.size(self.distance))
        return code.kernel("jump", 1, 1)


@dataclass(frozen=True)
class Iterate:
    """Before a loop, jump over it if it does not run. After it, count, and jump back if it does.

    Operands: the iteration's number, the most iterations, the condition; others are not read.
    """

    distance: int

    def generate(self, target: Target) -> Kernel:
        code, is_entry = KernelBuilder(target, [I64, I64, BOOL]), self.distance > 0
        iteration, most, condition = code.operands
        iteration[0] = 0 if is_entry else iteration[0] + 1
        runs = (iteration[0] < most[0]) & condition[0]
        code.jump_if(~runs if is_entry else runs, code.size(self.distance))
        return code.kernel("iterate", 1, 1)


@dataclass(frozen=True)
class StoreScanOutput:
    """Operands: the iteration's number, a dense row, and the stack of them."""

    row_bytes: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, U8, U8])
        (iteration, row, stack), length = code.operands, code.size(self.row_bytes)
        place = stack + iteration[0] * length
        for lanes in vector_loop(code, length):
            lanes.store(place, lanes.load(row))
        return code.kernel("row", 1, 1)


@dataclass(frozen=True)
class FailRequirements:
    """Stands before a body. The runtime gives it work only if the sizes do not suit that body."""

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [])
        code.fault_record[0] = int(Fault.UNSUITABLE_SIZES)
        return code.kernel("refuse", 0, 1)
