"""A kernel of independent multiply-adds, which measures a core's peak FLOP rate."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base.dtypes import F32
from emery.base.target import Target
from emery.codegen.expr import fma
from emery.plan.kernel import Kernel

_ACCUMULATORS = 12  # Enough to hide an FMA's latency, and few enough for 16 registers.
_ITERATIONS = 4096


@dataclass(frozen=True)
class PeakFma:
    """Units of multiply-adds in registers. It has no operands."""

    units: int

    def flops(self, target: Target) -> int:
        return 2 * self.units * _ITERATIONS * _ACCUMULATORS * target.lanes

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [])
        lanes = target.lanes
        # The values are loaded from scratch memory and stored there, so LLVM cannot drop the loop.
        vectors = [code.scratch + index * lanes for index in range(_ACCUMULATORS + 1)]
        factor, *starts = (vector.load(lanes) for vector in vectors)
        accumulators = list(map(code.variable, starts))
        for _ in code.loop((code.end - code.begin) * _ITERATIONS):
            for accumulator in accumulators:
                accumulator.value = fma(factor, factor, accumulator.value)
        for vector, accumulator in zip(vectors[1:], accumulators, strict=True):
            vector.store(accumulator.value)
        scratch = len(vectors) * lanes * F32.itemsize
        return code.kernel("peak", self.units, _ITERATIONS * _ACCUMULATORS // 2, scratch)
