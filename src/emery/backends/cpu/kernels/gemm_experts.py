"""The kernels of GroupedMatMul, in which each row of A is multiplied by the matrices it selects.

As in a mixture of experts, a matrix is called an expert here, and one selection a route. A counting
sort lists each expert's routes, and cuts the lists into blocks. A GEMM then reads A's rows through
its indirection buffer and scatters the results, so nothing is copied:

    for block:                                      # of one expert's routes
        for group of that expert's panels:          # one unit
            for register tile in block:
                output[its routes] = epilogue(A[its routes' rows] times the group)
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.gemm import Gemm, GemmGenerator
from emery.backends.cpu.kernels.gemm_blocking import Blocking, choose_blocking
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_ROUTE_WORDS = 2  # A route is its row and its column among the indices.
_BLOCK_WORDS = 3  # A block is its expert, its first route, and its count of routes.


@dataclass(frozen=True)
class SortRoutes:
    """Sort the routes by expert. Operands: contiguous indices, the routes, and the blocks.

    The list of blocks starts with their count. An expert's routes are shared evenly among the
    fewest blocks of at most `block_rows`.
    """

    dtype: np.dtype
    rows: Size
    columns: Size
    experts: Size
    block_rows: Size

    @property
    def max_blocks(self) -> Size:
        routes = self.rows * self.columns
        return dim.minimum(routes, self.experts + routes // dim.maximum(self.block_rows, 1))

    @property
    def result_lengths(self) -> tuple[Size, Size]:
        return _ROUTE_WORDS * self.rows * self.columns, 1 + _BLOCK_WORDS * self.max_blocks

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64, I64])
        indices, routes, blocks = code.operands
        rows, columns, experts = map(code.argument, (self.rows, self.columns, self.experts))
        # Each expert's count of routes, and later the place for its next one.
        cursors = code.scratch.to(I64)
        for expert in code.loop(experts):
            cursors[expert] = 0
        for position in code.loop(rows * columns):
            index = indices[position].to(I64)
            message = "index {} is outside an axis of size {}"
            code.fail_if(~index.in_range(experts), message, index, experts)
            cursors[index] += 1
        listed, count = code.variable(0), code.variable(0)
        for expert in code.loop(experts):
            stop = listed.value + cursors[expert]
            cursors[expert] = listed.value
            with code.if_(stop > listed.value):
                parts = _ceil_divide(stop - listed.value, code.argument(self.block_rows))
                for part in code.loop(parts):
                    length = (stop - listed.value) // (parts - part)
                    block = blocks + (1 + _BLOCK_WORDS * count.value)
                    block[0], block[1], block[2] = expert, listed.value, length
                    listed.value += length
                    count.value += 1
        blocks[0] = count.value
        for row in code.loop(rows):
            for column in code.loop(columns):
                cursor = cursors + indices[row * columns + column].to(I64)
                route = routes + _ROUTE_WORDS * cursor[0]
                route[0], route[1] = row, column
                cursor[0] += 1
        cycles = 8 * (self.rows * self.columns + self.experts)
        return code.kernel("sort_routes", 1, cycles, self.experts * I64.itemsize)


@dataclass(frozen=True)
class ExpertsGemm:
    """A GEMM for each block of `SortRoutes`. Operands: A, B, routes, blocks, and the epilogue's.

    The `batch` of `gemm` is the experts, and its `m` the shape of the indices.
    """

    gemm: Gemm

    def sorting(self, dtype: np.dtype, target: Target) -> SortRoutes:
        """The kernel that must run first, for indices of this dtype."""
        gemm = self.gemm
        (experts,), (rows, columns) = gemm.batch, gemm.m
        blocking = choose_blocking(gemm.shape, target.l2_bytes)
        return SortRoutes(dtype, rows, columns, experts, blocking.max_block_tiles * gemm.tile.mr)

    def generate(self, target: Target) -> Kernel:
        return _ExpertsGemmGenerator(self, target).generate()


def _ceil_divide(count: Index, divisor: Index) -> Index:
    return (count + (divisor - 1)) // divisor


class _ExpertsGemmGenerator(GemmGenerator):
    def __init__(self, spec: ExpertsGemm, target: Target) -> None:
        self.max_blocks = spec.sorting(I64, target).max_blocks
        super().__init__(spec.gemm, target, tables=2)
        self.routes, self.blocks = self.code.operands[2:4]
        self.indirection.tile_stride = 0  # The next tile's rows may be anywhere.

    def _choose_blocking(self) -> Blocking:
        """Plan the prefetches and the split among threads for a block of average size."""
        blocking = super()._choose_blocking()
        rows = dim.ceil_divide(blocking.rows, dim.maximum(self.max_blocks, 1))
        tiles = dim.maximum(dim.ceil_divide(rows, self.tile.mr), 1)
        return blocking._replace(tiles=tiles, block_tiles=tiles)

    def generate(self) -> Kernel:
        spec, code, size, blocking = self.spec, self.code, self.code.argument, self.blocking
        groups, group_panels = size(blocking.groups), size(blocking.group_panels)
        # The units are declared for the most blocks there can be, and scaled to those there are.
        most = maximum(size(self.max_blocks), 1)
        begin, end = (bound * self.blocks[0] // most for bound in (code.begin, code.end))
        for unit in code.loop(end, begin):
            index = unit // groups
            first_panel = (unit - index * groups) * group_panels
            panels = minimum(size(blocking.panels) - first_panel, group_panels)
            block = self.blocks + (1 + _BLOCK_WORDS * index)
            expert, count = block[0], block[2]
            routes = self.routes + _ROUTE_WORDS * block[1]
            b = self.b + expert * size(spec.b_strides[0])
            b_group = self._locate_group(b, first_panel, panels)
            upcoming = (b_group.start + panels * b_group.panel_stride).address
            tiles = _ceil_divide(count, self.tile.mr)
            tile_rows = partial(_even_part, count // tiles, count % tiles)
            fill = partial(self._fill_indirection, routes)
            if self.slabs:
                self.slabs.multiply(b_group.start, 0, tiles, tile_rows, fill)
            for tile in code.loop(tiles):
                first_row, rows = tile_rows(tile)
                if self.slabs:
                    b_group = b_group._replace(start=self.slabs.sums(tile))
                else:
                    fill(first_row, rows)
                self._locate_outputs(expert, routes, first_row, rows)
                prefetch = upcoming + tile * size(blocking.group_panels * blocking.prefetch_bytes)
                self._compute(rows, b_group, first_panel, first_panel + panels, prefetch)
        return self._kernel("experts_gemm", self.max_blocks * blocking.groups, blocking.block_tiles)

    def _fill_indirection(self, routes: Pointer, first: Index, rows: Index) -> None:
        code = self.code
        for row in code.loop(rows):
            start = routes[_ROUTE_WORDS * (first + row)] * code.argument(self.spec.a_strides[1])
            code.scratch.to(I64)[row] = (self.a + start).address

    def _locate_outputs(self, expert: Expr, routes: Pointer, first: Index, rows: Index) -> None:
        for row in self.code.loop(rows):
            route = routes + _ROUTE_WORDS * (first + row)
            place = expert, route[0], route[1]
            for operand, strides in enumerate(self.spec.epilogue.row_strides):
                pairs = zip(place, strides, strict=True)
                offset = sum(at * self.code.argument(stride) for at, stride in pairs if stride != 0)
                self.output_rows.offsets[operand * self.tile.mr + row] = offset


def _even_part(length: Expr, longer: Expr, index: Index) -> tuple[Index, Index]:
    """The start and the length of a part, where the first `longer` have one more than `length`."""
    return index * length + minimum(index, longer), (longer > index).to(I64) + length
