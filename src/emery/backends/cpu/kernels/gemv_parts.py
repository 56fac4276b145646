"""A GEMV that is split along K, for when it has too few panels to give every thread work.

    for panel, part of K:                       # one unit
        sums[part, panel] = microkernel
    for vector of columns:                      # a second step
        output = epilogue(sums[0] + sums[1] + ...)

The microkernel of an unsplit GEMV adds the same parts in the same order, so the result is equal.
"""

from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import StridedLoop, vector_loop
from emery.backends.cpu.microkernels.gemm import gemm_microkernel
from emery.backends.cpu.microkernels.protocols import KPart, RegisterTile
from emery.base import dim, tuning
from emery.base.dtypes import F32, I64
from emery.base.target import Target
from emery.codegen.expr import minimum
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class GemvParts:
    """Multiply one row by each part of each panel. Operands: A, packed B, and the sums."""

    k: int
    n: int
    tile: RegisterTile
    part: KPart

    @property
    def sums_shape(self) -> tuple[int, int]:
        return dim.ceil_divide(self.k, self.part.depth), dim.round_up(self.n, self.tile.nr)

    def generate(self, target: Target) -> Kernel:
        weights, nr, depth = self.tile.format, self.tile.nr, self.part.depth
        a_dtype = weights.multiplier.a_dtype
        code = KernelBuilder(target, [a_dtype, weights.panel_dtype, weights.result_dtype])
        (a, b, sums), (parts, width), size = code.operands, self.sums_shape, code.argument
        indirection = code.stack_array(I64, 1)
        indirection[0] = a.address
        part_size, iterations = weights.panel_rows(depth) * nr, weights.k_iterations(depth)
        strides = [(nr, 0), (0, 1), (weights.panel_rows(self.k) * nr, part_size)]
        units = StridedLoop(code, (width // nr, parts), strides, is_general=True)
        for column, part, b_offset in units.iterate(code.begin, code.end):
            remaining = size(weights.k_iterations(self.k)) - part * size(iterations)
            code.call_void(
                gemm_microkernel(target, self.tile, True, a_dtype == F32),
                *(1, indirection, part * size(self.part.a_stride)),
                *(1, minimum(remaining, size(iterations)), b + b_offset, nr),
                sums + (part * size(width) + column),
                *((b + b_offset + size(part_size)).address, tuning.B_PREFETCH_SPACING, 0, 0, 0),
            )
        part_bytes = part_size * weights.panel_dtype.itemsize
        return code.kernel("gemv_parts", units.count, part_bytes // tuning.GEMV_BYTES_PER_CYCLE)


@dataclass(frozen=True)
class SumParts:
    """Add the parts' sums in order. Operands: the sums, and the epilogue's. It is one unit."""

    dtype: np.dtype
    n: int
    sums_shape: tuple[int, int]
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, *self.epilogue.dtypes])
        (sums, *operands), (parts, width) = code.operands, map(code.argument, self.sums_shape)
        epilogue = self.epilogue.bind(operands)
        for _ in code.loop(code.end, code.begin):
            for lanes in vector_loop(code, code.argument(self.n), multiple=self.n):
                total = code.variable(code.constant(0, self.dtype, lanes.width))
                for part in code.loop(parts):
                    total.value += lanes.load(sums + part * width)
                epilogue.store(lanes, [0] * len(operands), total.value)
        cycles = (self.sums_shape[0] + self.epilogue.cycles) * self.n // target.lanes
        return code.kernel("sum_parts", 1, cycles)
