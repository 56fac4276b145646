"""Softmax and layer normalisation, along contiguous rows."""

import math
import operator
from dataclasses import dataclass

from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F32, F64
from emery.jit.expr import Expr, Index, at_least, intrinsic
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.jit.vector_math import exp_of_nonpositive
from emery.kernels.convention import Kernel, KernelCode
from emery.kernels.formula import Formula
from emery.kernels.loops import Fold, Lanes, Walk, vectors

# Rows that may be longer than this are summed in f64.
_LONGEST_F32_SUM = 8192


@dataclass(frozen=True)
class Softmax:
    """Operands: the source and the output, with these strides over all axes but the last."""

    shape: Shape
    source: Shape
    output: Shape
    logarithmic: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelCode(target, [F32, F32])
        rows = Walk(code, self.shape[:-1], [self.source, self.output])
        for offsets in rows.each(code.begin, code.end):
            self._row(code, *map(operator.add, code.operands, offsets))
        return code.kernel("softmax", rows.count, self.shape[-1] * 16 // target.lanes + 50)

    def _row(self, code: KernelCode, source: Pointer, output: Pointer) -> None:
        length = code.size(self.shape[-1])
        # This maximum may miss a NaN, but the sum below cannot.
        peaks = Fold(code.constant(-math.inf, F32), at_least)
        peak = peaks.add_row(code, length, lambda lanes: lanes.load(source)).result()

        def store_power(lanes: Lanes) -> Expr:
            power = exp_of_nonpositive(lanes.load(source) - peak)
            lanes.store(output, power)
            return power

        total = (
            Fold(code.constant(0, F32), operator.add).add_row(code, length, store_power).result()
        )
        if self.logarithmic:
            shift = intrinsic("log", total)
            for lanes in vectors(code, length):
                lanes.store(output, lanes.load(source) - peak - shift)
        else:
            scale = 1.0 / total
            for lanes in vectors(code, length):
                lanes.store(output, lanes.load(output) * scale)


@dataclass(frozen=True)
class Standardise:
    """Zero mean and unit variance along the last axis. Operands: the source; the epilogue's."""

    shape: Shape
    source: Shape
    epsilon: float
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelCode(target, [F32, *self.epilogue.dtypes])
        rows = Walk(code, self.shape[:-1], [self.source, *self.epilogue.row_strides])
        for first, *offsets in rows.each(code.begin, code.end):
            self._row(code, code.operands[0] + first, offsets)
        cycles = self.shape[-1] * (self.epilogue.cycles + 2) // target.lanes + 80
        return code.kernel("standardise", rows.count, cycles)

    def _row(self, code: KernelCode, source: Pointer, offsets: list[Index]) -> None:
        length = code.size(self.shape[-1])
        dtype = F32 if dim.always_at_most(self.shape[-1], _LONGEST_F32_SUM) else F64
        zero, count = code.constant(0, dtype), code.index(length).to(dtype)
        total = Fold(zero, operator.add).add_row(code, length, lambda lanes: lanes.load(source))
        mean = (total.result() / count).to(F32)

        def squared_distance(lanes: Lanes) -> Expr:
            centred = lanes.load(source) - mean
            return centred * centred

        variance = Fold(zero, operator.add).add_row(code, length, squared_distance).result() / count
        scale = (1.0 / intrinsic("sqrt", variance + self.epsilon)).to(F32)
        for lanes in vectors(code, length):
            self.epilogue.store(lanes, offsets, (lanes.load(source) - mean) * scale)
