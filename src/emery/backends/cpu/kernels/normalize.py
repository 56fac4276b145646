"""Softmax and layer normalization, along contiguous rows."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import MAX_F32_SUM_TERMS, RowReducer, Lanes, StridedLoop, vector_loop
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.codegen.vector_math import exp_of_nonpositive, log1p
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Softmax:
    """Operands: the source and the output, with these strides over all axes but the last."""

    shape: Shape
    source_strides: Shape
    output_strides: Shape
    is_log: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32])
        rows = StridedLoop(code, self.shape[:-1], [self.source_strides, self.output_strides])
        for offsets in rows.iterate(code.begin, code.end):
            self._row(code, *map(operator.add, code.operands, offsets))
        return code.kernel("softmax", rows.count, self.shape[-1] * 16 // target.lanes + 50)

    def _row(self, code: KernelBuilder, source: Pointer, output: Pointer) -> None:
        length = code.size(self.shape[-1])
        # This maximum may miss a NaN, but the sums below cannot.
        peaks = RowReducer(code.constant(-math.inf, F32), maximum)
        peak = peaks.add_row(code, length, lambda lanes: lanes.load(source)).result()

        def shifted(lanes: Lanes) -> Expr:
            return lanes.load(source) - peak

        def store_power(lanes: Lanes) -> Expr:
            power = exp_of_nonpositive(shifted(lanes))
            lanes.store(output, power)
            return power

        def power_below_peak(lanes: Lanes) -> Expr:
            x = shifted(lanes)
            return select(x.eq(0), 0, exp_of_nonpositive(x))

        if self.is_log:
            # The peak's own 1 is kept out of the sum, where it would swamp small terms.
            ties = _sum(code, self.shape[-1], lambda lanes: shifted(lanes).eq(0)) - 1
            shift = log1p((_sum(code, self.shape[-1], power_below_peak) + ties).to(F32))
            for lanes in vector_loop(code, length):
                lanes.store(output, shifted(lanes) - shift)
        else:
            scale = (1.0 / _sum(code, self.shape[-1], store_power)).to(F32)
            for lanes in vector_loop(code, length):
                lanes.store(output, lanes.load(output) * scale)


@dataclass(frozen=True)
class LayerNorm:
    """Zero mean and unit variance along the last axis. Operands: the source; the epilogue's.

    Unless it `is_centered`, the mean is taken to be zero already, as in RMS normalization.
    """

    shape: Shape
    source_strides: Shape
    epsilon: float
    epilogue: Formula
    is_centered: bool = True

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, *self.epilogue.dtypes])
        rows = StridedLoop(code, self.shape[:-1], [self.source_strides, *self.epilogue.row_strides])
        for first, *offsets in rows.iterate(code.begin, code.end):
            self._row(code, code.operands[0] + first, offsets)
        cycles = self.shape[-1] * (self.epilogue.cycles + 2) // target.lanes + 80
        return code.kernel("standardise", rows.count, cycles)

    def _row(self, code: KernelBuilder, source: Pointer, offsets: list[Index]) -> None:
        length = code.size(self.shape[-1])

        def average(term: Callable[[Lanes], Expr]) -> Expr:
            total = _sum(code, self.shape[-1], term)
            return total / code.index(length).to(total.dtype)

        def centered(lanes: Lanes) -> Expr:
            return lanes.load(source) if mean is None else lanes.load(source) - mean

        def squared_distance(lanes: Lanes) -> Expr:
            distance = centered(lanes)
            return distance * distance

        mean = average(lambda lanes: lanes.load(source)).to(F32) if self.is_centered else None
        scale = (1.0 / intrinsic("sqrt", average(squared_distance) + self.epsilon)).to(F32)
        for lanes in vector_loop(code, length):
            self.epilogue.store(lanes, offsets, centered(lanes) * scale)


def _sum(code: KernelBuilder, length: Size, term: Callable[[Lanes], Expr]) -> Expr:
    """In f64, of runs that are short enough to be summed in f32 without drifting."""
    total, count = code.variable(code.constant(0, F64)), code.size(length)
    for start in code.loop(count, step=MAX_F32_SUM_TERMS):
        run = RowReducer(code.constant(0, F32), operator.add)
        run.add_row(code, minimum(count - start, MAX_F32_SUM_TERMS), term, start)
        total.value += run.result().to(F64)
    return total.value
