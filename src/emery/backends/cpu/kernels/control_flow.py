"""The kernels of control flow. They leave a jump in the fault record, which the executor takes."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import vector_loop
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64, U8
from emery.base.target import Target
from emery.executable.abi import Fault, FaultWord
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class JumpUnless:
    """Skip `distance` steps unless the condition, the only operand, is true."""

    distance: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [BOOL])
        (condition,) = code.operands
        code.jump_if(~condition[0], code.size(self.distance))
        return code.kernel("jump_unless", 1, 1)


@dataclass(frozen=True)
class Iterate:
    """The test at either end of a loop. Operands: the counter, the trip count, the condition.

    With a positive `distance` it comes before the body: it resets the counter, and skips a loop
    that does not run. With a negative one it comes after: it counts, and jumps back if the loop
    goes on.
    """

    distance: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, I64, BOOL])
        is_entry = self.distance > 0
        iteration, trip_count, condition = code.operands
        iteration[0] = 0 if is_entry else iteration[0] + 1
        runs = (iteration[0] < trip_count[0]) & condition[0]
        code.jump_if(~runs if is_entry else runs, code.size(self.distance))
        return code.kernel("iterate", 1, 1)


@dataclass(frozen=True)
class StoreScanOutput:
    """Store one iteration's row of a scan output.

    Operands: the loop's counter, the contiguous row, and the stack of all rows.
    """

    row_bytes: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, U8, U8])
        iteration, row, stack = code.operands
        length = code.size(self.row_bytes)
        destination = stack + iteration[0] * length
        for lanes in vector_loop(code, length):
            lanes.store(destination, lanes.load(row))
        return code.kernel("store_scan_output", 1, 1)


@dataclass(frozen=True)
class FailRequirements:
    """Report a body's broken requirement. It has no units unless the runtime finds one broken."""

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [])
        code.fault_record[FaultWord.KIND] = int(Fault.BROKEN_REQUIREMENT)
        return code.kernel("fail_requirements", 0, 1)
