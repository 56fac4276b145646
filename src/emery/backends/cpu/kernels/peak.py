"""Multiplications and additions with nothing to wait for: as fast as a core can go."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base.dtypes import F32
from emery.codegen.expr import fma
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

_ACCUMULATORS = 12
_ITERATIONS = 4096


@dataclass(frozen=True)
class Multiplying:
    units: int

    def flops(self, target: Target) -> int:
        return 2 * self.units * _ITERATIONS * _ACCUMULATORS * target.lanes

    def generate(self, target: Target) -> Kernel:
        code, lanes = KernelBuilder(target, []), target.lanes
        # What is loaded and stored cannot be optimized away.
        places = [code.scratch + number * lanes for number in range(_ACCUMULATORS + 1)]
        factor, *starts = (place.load(lanes) for place in places)
        sums = list(map(code.variable, starts))
        for _ in code.loop((code.end - code.begin) * _ITERATIONS):
            for total in sums:
                total.value = fma(factor, factor, total.value)
        for place, total in zip(places[1:], sums, strict=True):
            place.store(total.value)
        scratch = len(places) * lanes * F32.itemsize
        return code.kernel("peak", self.units, _ITERATIONS * _ACCUMULATORS // 2, scratch)
