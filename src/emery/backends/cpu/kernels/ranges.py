"""The elements of a Range of floats, each computed in f64 and rounded once."""

from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import RowLoop
from emery.base.dim import Size
from emery.base.dtypes import F64, I32
from emery.base.target import Target
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class FloatRange:
    """Operands: the start, the step, and the result."""

    dtype: np.dtype
    count: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype] * 3)
        start, step, result = code.operands
        first, delta, rows = start[0].to(F64), step[0].to(F64), RowLoop(code, (self.count,), [(1,)])
        for _, (lanes,) in rows.iterate():
            positions = code.iota(lanes.width, I32).to(F64) + code.index(lanes.start).to(F64)
            lanes.store(result, (positions * delta + first).to(self.dtype))
        return code.kernel("float_range", rows.units, rows.unit_length // 4 + 4)
