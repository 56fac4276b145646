"""The lookup of numbers in a hash table."""

import math
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.hash_table import search
from emery.base.dim import Size
from emery.base.dtypes import F64, I64
from emery.base.target import Target
from emery.codegen.expr import select
from emery.plan.kernel import Kernel


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """The keys for which the kernel searches. Both zeros have one key, and so do all NaNs."""
    if numbers.dtype.kind != "f":
        return numbers.astype(I64)
    return np.where(np.isnan(numbers), math.nan, numbers.astype(F64) + 0.0).view(I64)


@dataclass(frozen=True)
class NumberLookup:
    """Find each number's index, or -1. Operands: the numbers, a table's slots, and the indices.

    With `must_find`, which is for integers, a number that is missing is a fault.
    """

    dtype: np.dtype
    count: Size
    shift: int
    must_find: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64, I64])
        numbers, slots, indices = code.operands
        shift = code.argument(self.shift)
        for position in code.loop(code.end, code.begin):
            number = numbers[position]
            if number.is_float:
                bits = (number.to(F64) + 0.0).bitcast(I64)
                key = select(number.ne(number), int(keys_of(np.array([math.nan]))[0]), bits)
            else:
                key = number.to(I64)
            indices[position] = index = search(slots, shift, key)
            if self.must_find:
                code.fail_if(index < 0, "{} is not one of its categories", key)
        return code.kernel("lookup", self.count, unit_cycles=10)
