"""The kernel that checks the range of integers."""

import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import reduce_lanes, vector_loop
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64
from emery.base.target import Target
from emery.codegen.expr import Expr
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class CheckRange:
    """Report the first of `count` contiguous integers that is below `low` or above `high`."""

    dtype: np.dtype
    count: Size
    low: Size
    high: Size
    shown: Size
    message: str

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype])
        (source,) = code.operands
        low, high, shown = map(code.argument, (self.low, self.high, self.shown))

        def is_outside(x: Expr) -> Expr:
            return (x.to(I64) < low) | (x.to(I64) > high)

        def report_first(count: Expr | int) -> None:
            for position in code.loop(count):
                numbers = [source[position].to(I64), shown][: self.message.count("{}")]
                code.fail_if(is_outside(source[position]), self.message, *numbers)

        if self.count == 1:
            report_first(1)
        else:
            count = code.argument(self.count)
            found = code.variable(code.constant(0, BOOL, target.lanes))
            for lanes in vector_loop(code, count):
                found.value |= lanes.fill_masked(is_outside(lanes.load(source)), 0)
            with code.if_(reduce_lanes(found.value, operator.or_)):
                report_first(count)
        return code.kernel("check_range", 1, 1)
