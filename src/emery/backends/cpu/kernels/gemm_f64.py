"""Matrix products in f64, which SVMs and distances need.

    for batch, for block of rows, for panel of columns:     # one unit
        pack the panel of B, unless that was done at load
        for tile of rows:
            for k: accumulators += A[rows, k] * panel[k]
        output[block, panel] = epilogue(the sums)

If B is not constant, consecutive units share a panel instead of a block, and pack it once.
A product with one column is a dot product for each row instead.
"""

import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    RowReducer,
    StridedLoop,
    strided_offset,
    vector_block_loop,
)
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F64
from emery.base.target import CACHE_LINE, Target
from emery.codegen.expr import Expr, Index, fma, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


def _lanes(target: Target) -> int:
    return target.lanes // 2


def panel_width(target: Target, n: Size) -> int:
    """The columns in a panel of B, which are no more vectors than a narrow B needs."""
    widest = target.registers // 8 * _lanes(target)
    return min(widest, dim.round_up(n, _lanes(target))) if isinstance(n, int) else widest


def pack_panels(b: np.ndarray, width: int, panels: np.ndarray) -> None:
    """Write B, of [...][K][N], into `panels`, of [...][panel][K][width], with zeros after it."""
    for panel, start in enumerate(range(0, b.shape[-1], width)):
        columns = b[..., start : start + width]
        panels[..., panel, :, : columns.shape[-1]] = columns
        panels[..., panel, :, columns.shape[-1] :] = 0


@dataclass(frozen=True)
class GemmF64:
    """A batched product. Operands: A, B, and the epilogue's.

    A's strides are along the batch, M and K, and its rows are contiguous. B's are along the batch,
    K and N; or, if it is packed, along the batch, K and the panels.
    """

    batch: Shape
    m: Size
    k: Size
    n: Size
    a_strides: Shape
    b_strides: Shape
    is_b_packed: bool
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F64, F64, *self.epilogue.dtypes])
        a, b, *epilogue_operands = code.operands
        epilogue, output = self.epilogue.bind(epilogue_operands), epilogue_operands[-1]
        width, lanes = panel_width(target, self.n), _lanes(target)
        blocks, panels = (
            dim.ceil_divide(self.m, tuning.F64_BLOCK_ROWS),
            dim.ceil_divide(self.n, width),
        )
        units = self._units(code, blocks, panels, width)
        # The matrix of B, and its column, from which the panel in scratch memory was packed.
        packed_start, packed_left = code.variable(0), code.variable(-1)
        sums = code.stack_array(F64, tuning.F64_BLOCK_ROWS * width)
        for top, left, a_start, b_start, *starts in units.iterate(code.begin, code.end):
            rows = minimum(code.argument(self.m) - top, tuning.F64_BLOCK_ROWS)
            columns = minimum(code.argument(self.n) - left, width)
            if self.is_b_packed:
                panel = b + (b_start + left // width * code.argument(self.b_strides[-1]))
            else:
                panel = code.scratch.to(F64)
                with code.if_(packed_start.value.ne(b_start) | packed_left.value.ne(left)):
                    self._pack_panel(code, b + b_start, panel, left, columns, width)
                packed_start.value, packed_left.value = code.index(b_start), code.index(left)
            whole = rows // tuning.F64_TILE_ROWS * tuning.F64_TILE_ROWS
            for height, start, stop in ((tuning.F64_TILE_ROWS, 0, whole), (1, whole, rows)):
                for row in code.loop(stop, start, height):
                    first = a + (a_start + (row + top) * code.size(self.a_strides[-2]))
                    self._prefetch(code, output + starts[-1], row + top, height, left)
                    self._multiply_tile(code, first, panel, sums + row * width, height, width)
            for row in code.loop(rows):
                offsets = [
                    start + strided_offset(code, [row + top], strides[-2:-1])
                    for start, strides in zip(starts, self.epilogue.strides, strict=True)
                ]
                for (vector,) in vector_block_loop(code, columns, left, width=lanes):
                    result = (sums + (row * width + vector.start - left)).load(vector.width)
                    epilogue.store(vector, offsets, result)
        vectors = dim.minimum(self.m, tuning.F64_BLOCK_ROWS) * (width // lanes)
        scratch_bytes = 0 if self.is_b_packed else self.k * width * F64.itemsize
        cycles = vectors * (self.k // 2 + self.epilogue.cycles)
        return code.kernel("gemm_f64", units.count, cycles, scratch_bytes)

    def _units(self, code: KernelBuilder, blocks: Size, panels: Size, width: int) -> StridedLoop:
        """The loop that gives each unit's top row, its left column, and each operand's matrix."""
        no_batch = (0,) * len(self.batch)
        batched = [self.a_strides, self.b_strides, *self.epilogue.strides]
        order = 1 if self.is_b_packed else -1
        return StridedLoop(
            code,
            (*self.batch, *(blocks, panels)[::order]),
            [
                (*no_batch, *(tuning.F64_BLOCK_ROWS, 0)[::order]),
                (*no_batch, *(0, width)[::order]),
                *((*strides[:-2], 0, 0) for strides in batched),
            ],
        )

    def _pack_panel(
        self,
        code: KernelBuilder,
        b: Pointer,
        panel: Pointer,
        left: Index,
        columns: Expr,
        width: int,
    ) -> None:
        lanes = _lanes(code.target)
        for k in code.loop(code.argument(self.k)):
            row = b + k * code.size(self.b_strides[-2])
            for column in code.loop(width, step=lanes):
                source = Lanes(code, left + column, lanes, code.iota(lanes) < columns - column)
                (panel + (k * width + column)).store(source.load(row, self.b_strides[-1]))

    def _prefetch(
        self, code: KernelBuilder, output: Pointer, top: Index, height: int, left: Index
    ) -> None:
        """Fetch a tile of the output while its sums are computed."""
        strides, width = self.epilogue.strides[-1][-2:], panel_width(code.target, self.n)
        for row in range(height):
            first = output + strided_offset(code, [top + row, left], strides)
            for column in range(0, width, CACHE_LINE // output.dtype.itemsize):
                (first + column).prefetch()

    def _multiply_tile(
        self,
        code: KernelBuilder,
        a: Pointer,
        panel: Pointer,
        sums: Pointer,
        height: int,
        width: int,
    ) -> None:
        lanes = _lanes(code.target)
        columns = range(0, width, lanes)
        rows = [a + row * code.size(self.a_strides[-2]) for row in range(height)]
        totals = [[code.variable(code.constant(0, F64, lanes)) for _ in columns] for _ in rows]
        for k in code.loop(code.argument(self.k)):
            vectors = [(panel + (k * width + column)).load(lanes) for column in columns]
            for row, row_totals in zip(rows, totals, strict=True):
                factor = row[k].splat(lanes)
                for total, vector in zip(row_totals, vectors, strict=True):
                    total.value = fma(factor, vector, total.value)
        for index, row_totals in enumerate(totals):
            for total, column in zip(row_totals, columns, strict=True):
                (sums + (index * width + column)).store(total.value)


@dataclass(frozen=True)
class DotProductsF64:
    """The dot products of contiguous rows of A and B. Operands: A, B, and the epilogue's.

    All strides are along `shape`.
    """

    shape: Shape
    k: Size
    a_strides: Shape
    b_strides: Shape
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F64, F64, *self.epilogue.dtypes])
        a, b, *epilogue_operands = code.operands
        epilogue = self.epilogue.bind(epilogue_operands)
        rows = StridedLoop(
            code, self.shape, [self.a_strides, self.b_strides, *self.epilogue.strides]
        )
        for a_start, b_start, *offsets in rows.iterate(code.begin, code.end):
            total = _dot_product(code, a + a_start, b + b_start, code.size(self.k))
            epilogue.store(Lanes(code, 0, 1), offsets, total, [0] * len(offsets))
        return code.kernel("dot_products_f64", rows.count, self.k // 4 + 20)


def _dot_product(code: KernelBuilder, a: Pointer, b: Pointer, length: Index) -> Expr:
    reducer = RowReducer(code.constant(0, F64), operator.add)
    return reducer.add_row(code, length, lambda lanes: lanes.load(a) * lanes.load(b)).result()
