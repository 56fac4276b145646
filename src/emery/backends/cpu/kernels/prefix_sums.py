"""Turn the number of results that each unit found into the position of its first one."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.target import Target
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class PrefixSums:
    """Operands: `length` counts, the sum of those before each one, and the sum of them all."""

    length: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, I64, I64])
        counts, starts, total = code.operands
        before = code.variable(0)
        for position in code.loop(code.argument(self.length)):
            starts[position] = before.value
            before.value += counts[position]
        total[0] = before.value
        return code.kernel("prefix_sums", 1, self.length)
