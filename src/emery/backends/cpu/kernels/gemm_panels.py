"""The inside of the GEMM kernel: one register tile's rows of A times some of B's panels.

    for panel:
        microkernel                         # inlined, if K is short and the tile is full
        output[MR x NR] = epilogue(its results)

It is most of a GEMM's code, but little of it depends on the sizes. So it is a subroutine that takes
them as arguments, and all the layers with the same register tile and epilogue share it.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import Subroutine, SubroutineBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, vector_block_loop
from emery.backends.cpu.microkernels.gemm import gemm_microkernel
from emery.backends.cpu.microkernels.protocols import (
    APrefetch,
    InlinedLoop,
    RegisterTile,
    TileProduct,
)
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.base.target import CACHE_LINE, Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.codegen.pointer import Pointer


class PanelSizes(NamedTuple):
    """The sizes of one GEMM. In a `GemmPanels`, a symbol stands for each that is an argument."""

    taps: Size
    k_iterations: Size
    a_stride: Size  # The elements by which each panel's K starts further along A's rows.
    min_rows: Size  # That the microkernel computes.
    columns: Size  # Of each panel: NR, or fewer for a partial one.
    b_prefetch_bytes: Size  # The share of the next group that is prefetched during each panel,
    b_prefetch_stride: Size  # and the bytes between the microkernel's prefetches of it.
    a_prefetch_stride: Size


@dataclass(frozen=True)
class GemmPanels:
    """Compute the panels from `begin` to `end`. The operands are the epilogue's.

    The scratch memory starts with the indirection buffer. The further parameters are:

        rows                        the rows to compute, from 1 to MR
        offsets                     where each row starts in each operand, as [operand][MR]
        panel, panel and K strides  the first panel, and B's strides in elements
        prefetch                    the address of the first panel's share of the next group
        distance                    that of an `APrefetch`

    Full tiles use any `inlined` loop instead of the microkernel. It comes with a number that
    divides the K iterations. The epilogue's strides are along the rows and the columns. With
    `is_summed`, the address of the one panel is instead that of its MR x NR results, and only the
    epilogue remains.
    """

    tile: RegisterTile
    sizes: PanelSizes
    epilogue: Formula
    is_b_packed: bool
    is_chunked: bool
    inlined: tuple[InlinedLoop, int] | None
    is_summed: bool


@functools.lru_cache(tuning.MAX_CACHED_SUBROUTINES)
def gemm_panels(target: Target, spec: GemmPanels) -> Subroutine:
    return _PanelsGenerator(spec, target).generate()


class _Panel(NamedTuple):
    """One panel of B, its first output column, where in A's rows its K starts, and its prefetch."""

    column: Index
    a_offset: Index
    start: Pointer
    prefetch: Expr


class _PanelsGenerator:
    def __init__(self, spec: GemmPanels, target: Target) -> None:
        self.spec, self.tile, self.sizes = spec, spec.tile, spec.sizes
        self.code = code = SubroutineBuilder(target, spec.epilogue.dtypes)
        self.epilogue = spec.epilogue.bind(code.operands)
        self.indirection = code.scratch.to(I64)
        self.rows, self.offsets = code.integer_parameter(), code.pointer_parameter(I64)
        self.first_panel = code.pointer_parameter(self.tile.format.panel_dtype)
        self.panel_stride, k_stride = code.integer_parameter(), code.integer_parameter()
        self.k_stride = self.tile.nr if spec.is_b_packed else k_stride
        self.first_prefetch = code.integer_parameter()
        self.a_prefetch = APrefetch(
            code.integer_parameter(), code.size(self.sizes.a_prefetch_stride)
        )
        self.results = code.stack_array(self.tile.format.result_dtype, self.tile.mr * self.tile.nr)

    def generate(self) -> Subroutine:
        code, tile = self.code, self.tile
        if self.spec.is_summed:
            sums, columns = self.first_panel.to(F32), code.size(self.sizes.columns)
            with code.if_(code.begin < code.end):
                self._apply_epilogue(tile, sums, code.begin * tile.nr, columns)
            return code.subroutine("gemm_epilogue")
        if self.sizes.columns != tile.nr:
            self._compute_partial(self._panel(0))
            return code.subroutine("gemm_partial_panel")
        if self.spec.inlined:
            if code.target.cpu in tuning.INLINE_GEMM_TUNING:
                code.tune_for(tuning.INLINE_GEMM_TUNING[code.target.cpu])
            with code.if_(self.rows.eq(tile.mr)):
                for index in code.loop(code.end - code.begin):
                    self._compute_inline(self._panel(index), *self.spec.inlined)
                code.ret()
        for index in code.loop(code.end - code.begin):
            self._compute(tile, self._panel(index), tile.nr)
        return code.subroutine("gemm_panels")

    def _panel(self, index: Index) -> _Panel:
        """The panel that is `index` after the first."""
        size, position = self.code.size, self.code.begin + index
        return _Panel(
            position * self.tile.nr,
            position * size(self.sizes.a_stride) if self.sizes.a_stride != 0 else 0,
            self.first_panel + index * self.panel_stride,
            self.first_prefetch + index * size(self.sizes.b_prefetch_bytes),
        )

    def _compute_partial(self, panel: _Panel) -> None:
        """Compute a partial panel, with as many vectors as it needs.

        If their count is symbolic, that is all of them at once or else one at a time.
        """
        code, tile, columns = self.code, self.tile, self.code.size(self.sizes.columns)
        if isinstance(columns, int):
            self._compute(
                replace(tile, vectors=dim.ceil_divide(columns, tile.lanes)), panel, columns
            )
            return
        for _ in code.folded_if(columns > tile.nr - tile.lanes):
            self._compute(tile, panel, columns)
        for _ in code.folded_if(tile.vectors > 1 and columns <= tile.nr - tile.lanes):
            for first in code.loop(columns, step=tile.lanes):
                part = panel._replace(column=panel.column + first, start=panel.start + first)
                self._compute(replace(tile, vectors=1), part, minimum(columns - first, tile.lanes))

    def _compute_inline(self, panel: _Panel, loop: InlinedLoop, k_multiple: int) -> None:
        """Compute a full tile with an inlined microkernel, and store it from registers."""
        code, tile, size = self.code, self.tile, self.code.size
        for line in code.loop(size(self.sizes.b_prefetch_bytes), step=CACHE_LINE):
            code.pointer(panel.prefetch + line, F32).prefetch()
        a = self.indirection, panel.a_offset, size(self.sizes.taps), size(self.sizes.k_iterations)
        product = TileProduct(code, tile, tile.mr, *a, panel.start, self.k_stride, self.a_prefetch)
        for row, first, total in loop(product, k_multiple):
            if first == 0:
                offsets = self._row_offsets(row)
            self._store(offsets, Lanes(code, panel.column + first, tile.lanes), total)

    def _compute(self, tile: RegisterTile, panel: _Panel, columns: Index) -> None:
        """Call the microkernel, and apply the epilogue to the results that it leaves."""
        code, spec, size = self.code, self.spec, self.code.size
        is_contiguous = spec.is_b_packed and tile == self.tile
        code.call_void(
            gemm_microkernel(code.target, tile, is_contiguous, spec.is_chunked),
            maximum(self.rows, size(self.sizes.min_rows)),
            self.indirection,
            panel.a_offset,
            size(self.sizes.taps),
            size(self.sizes.k_iterations),
            panel.start,
            self.k_stride,
            self.results,
            panel.prefetch,
            size(self.sizes.b_prefetch_stride),
            *self.a_prefetch,
            0,
        )
        self._apply_epilogue(tile, self.results, panel.column, columns)

    def _apply_epilogue(
        self, tile: RegisterTile, sums: Pointer, first: Index, columns: Index
    ) -> None:
        code = self.code
        unroll = tile.vectors if isinstance(columns, int) else 1
        for row in code.loop(self.rows):
            offsets = self._row_offsets(row)
            # Lanes count from column 0, so the pointer is moved back by this panel's first column.
            results = sums + (row * tile.nr - first)
            for block in vector_block_loop(code, columns, first, unroll, tile.lanes):
                for lanes in block:
                    self._store(offsets, lanes, Lanes(code, lanes.start, lanes.width).load(results))

    def _row_offsets(self, row: Index) -> list[Index]:
        return [
            self.offsets[operand * self.tile.mr + row] if any(strides) else 0
            for operand, strides in enumerate(self.spec.epilogue.row_strides)
        ]

    def _store(self, offsets: list[Index], lanes: Lanes, results: Expr) -> None:
        """Apply the epilogue and store, and prefetch the same lanes for the next tile."""
        self.epilogue.store(lanes, offsets, results)
        self.epilogue.prefetch(lanes, offsets, self.tile.mr)
