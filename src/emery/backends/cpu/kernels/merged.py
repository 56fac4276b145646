"""The merged kernel, which runs several kernels as one step, so that threads share all their work.

for inner kernel:
    call it for those of this call's units that are its own
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import dim
from emery.base.dtypes import U8
from emery.base.target import Target
from emery.codegen.expr import maximum, minimum
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Merged:
    """Run kernels whose operands, in turn, are this one's. Their units follow each other.

    With `is_chained`, they have the same units instead, and each of those is run by every kernel in
    turn. So a unit may read what the same unit of an earlier kernel wrote.
    """

    inner: tuple[Kernel, ...]
    is_chained: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U8] * sum(kernel.operand_count for kernel in self.inner))
        first_operand, first_unit = 0, code.index(0)
        for kernel in self.inner:
            units = code.argument(kernel.units)
            begin, end = maximum(code.begin - first_unit, 0), minimum(code.end - first_unit, units)
            with code.if_(begin < end):
                code.call_kernel(kernel, first_operand, begin, end)
            first_operand += kernel.operand_count
            first_unit += 0 if self.is_chained else units
        counts = [kernel.units for kernel in self.inner]
        cycles = [kernel.unit_cycles for kernel in self.inner]
        return code.kernel(
            "merged",
            counts[0] if self.is_chained else dim.total(counts),
            dim.total(cycles) if self.is_chained else dim.maximum(*cycles),
            dim.maximum(*(kernel.scratch_bytes for kernel in self.inner)),
        )
