"""Softmax, layer normalization and RMS normalization, along contiguous rows."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import BoundFormula, Formula
from emery.backends.cpu.kernels.int16_rows import quantizing_loop, row_cycles
from emery.backends.cpu.kernels.loops import (
    MAX_F32_SUM_TERMS,
    Lanes,
    RowReducer,
    StridedLoop,
    vector_loop,
)
from emery.base.dim import Shape, Size
from emery.base.dtypes import F64, I16
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.vector_math import exp_of_nonpositive, log1p, softmax_exp
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Softmax:
    """Softmax or LogSoftmax along the last axis. Operands: the source and the output.

    Their strides are along all axes but the last.
    """

    dtype: np.dtype
    shape: Shape
    source_strides: Shape
    output_strides: Shape
    is_log: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype] * 2)
        source, output = code.operands
        rows = StridedLoop(code, self.shape[:-1], [self.source_strides, self.output_strides])
        for source_offset, output_offset in rows.iterate(code.begin, code.end):
            self._emit_row(code, source + source_offset, output + output_offset)
        return code.kernel("softmax", rows.count, self.shape[-1] * 16 // target.lanes + 50)

    def _emit_row(self, code: KernelBuilder, source: Pointer, output: Pointer) -> None:
        length = code.size(self.shape[-1])
        # This maximum may miss a NaN, but the sums below cannot.
        maxima = RowReducer(code.constant(-math.inf, self.dtype), maximum)
        row_max = maxima.add_row(code, length, lambda lanes: lanes.load(source)).result()

        def shifted(lanes: Lanes) -> Expr:
            return lanes.load(source) - row_max

        def store_exp(lanes: Lanes) -> Expr:
            exponential = softmax_exp(shifted(lanes))
            lanes.store(output, exponential)
            return exponential

        def exp_below_max(lanes: Lanes) -> Expr:
            x = shifted(lanes)
            return select(x.eq(0), 0, exp_of_nonpositive(x))

        if self.is_log:
            # The maximum's own 1 is kept out of the sum, where it would swamp small terms.
            ties = _sum(code, self.dtype, self.shape[-1], lambda lanes: shifted(lanes).eq(0)) - 1
            shift = log1p(
                (_sum(code, self.dtype, self.shape[-1], exp_below_max) + ties).to(self.dtype)
            )
            for lanes in vector_loop(code, length):
                lanes.store(output, shifted(lanes) - shift)
        else:
            scale = (1.0 / _sum(code, self.dtype, self.shape[-1], store_exp)).to(self.dtype)
            for lanes in vector_loop(code, length):
                lanes.store(output, lanes.load(output) * scale)


@dataclass(frozen=True)
class LayerNorm:
    """Normalize the last axis to zero mean and unit variance.

    Operands: the source, and the epilogue's, which applies any scale and bias. Without
    `is_centered`, the mean is taken to be zero, which is RMS normalization. With `quantizes`, the
    output is contiguous, and a last operand gets its rows in block-scaled int16 too.
    """

    dtype: np.dtype
    shape: Shape
    source_strides: Shape
    epsilon: float
    epilogue: Formula
    is_centered: bool = True
    quantizes: bool = False

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, *self.epilogue.dtypes, *[I16] * self.quantizes])
        source, *epilogue_operands = code.operands[: 1 + len(self.epilogue.dtypes)]
        epilogue = self.epilogue.bind(epilogue_operands)
        rows = StridedLoop(code, self.shape[:-1], [self.source_strides, *self.epilogue.row_strides])
        spans: Iterable[tuple[Index, Index]] = [(code.begin, code.end)]
        cycles = self.shape[-1] * (self.epilogue.cycles + 2) // target.lanes + 80
        if self.quantizes:
            spans = quantizing_loop(code, epilogue_operands[-1], self.shape[-1], code.operands[-1])
            cycles += row_cycles(target, self.shape[-1])
        for span in spans:
            for source_offset, *offsets in rows.iterate(*span):
                self._emit_row(code, source + source_offset, epilogue, offsets)
        return code.kernel("layer_norm", rows.count, cycles)

    def _emit_row(
        self, code: KernelBuilder, source: Pointer, epilogue: BoundFormula, offsets: list[Index]
    ) -> None:
        length = code.size(self.shape[-1])

        def average(term: Callable[[Lanes], Expr]) -> Expr:
            total = _sum(code, self.dtype, self.shape[-1], term)
            return total / code.index(length).to(total.dtype)

        def centered(lanes: Lanes) -> Expr:
            return lanes.load(source) if mean is None else lanes.load(source) - mean

        def squared_deviation(lanes: Lanes) -> Expr:
            deviation = centered(lanes)
            return deviation * deviation

        mean = (
            average(lambda lanes: lanes.load(source)).to(self.dtype) if self.is_centered else None
        )
        scale = (1.0 / intrinsic("sqrt", average(squared_deviation) + self.epsilon)).to(self.dtype)
        for lanes in vector_loop(code, length):
            epilogue.store(lanes, offsets, centered(lanes) * scale)


def _sum(code: KernelBuilder, dtype: np.dtype, length: Size, term: Callable[[Lanes], Expr]) -> Expr:
    """Sum `term` over a row: in `dtype` within chunks too short to drift, and those in f64."""
    total = code.variable(code.constant(0, F64))
    count = code.size(length)
    for start in code.loop(count, step=MAX_F32_SUM_TERMS):
        chunk = RowReducer(code.constant(0, dtype), operator.add)
        chunk.add_row(code, minimum(count - start, MAX_F32_SUM_TERMS), term, start)
        total.value += chunk.result().to(F64)
    return total.value
