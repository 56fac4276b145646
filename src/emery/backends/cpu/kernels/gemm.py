"""The GEMM kernel, for MatMul and direct convolution: cache blocking around the microkernel.

B is read in panels that are NR wide. A few panels make a group, which stays in cache while a block
of A's rows passes over it. A is never packed: a convolution is an indirect GEMM, whose rows are
found, tap by tap, through an indirection buffer.

    for batch:
        for block of rows:                              # along M
            for group of panels:                        # along N
                pack the group, unless B is packed already
                for register tile in block:             # one unit, or all of them if it packs
                    fill the indirection buffer
                    for panel in group:
                        microkernel                     # all of K; prefetches the next group
                        output[MR x NR] = epilogue(its results)

A GEMV is the same with one block and one row, so threads share its groups.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.indirection import IndirectionBuffer, OutputRows
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_block_loop
from emery.backends.cpu.kernels.packing import pack_panel, panel_columns
from emery.backends.cpu.microkernels.gemm import (
    K_CHUNK,
    Accumulators,
    APrefetch,
    RegisterTile,
    a_row_pointers,
    gemm_microkernel,
)
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.backends.cpu.splitting import even_split
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, F32, I64
from emery.base.target import CACHE_LINE, Target
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Gemm:
    """A batched GEMM of M x K by K x N, where M is the shape `m`, flattened.

    Operands: A, B, a row of padding if the window is padded, and the epilogue's.

    `a_strides` are along `batch` and `m`, and K is contiguous. Rows of A are read in whole words,
    so up to three bytes past each must be readable. With a window, `m` is the image and then the
    output pixels, the strides are the source's, and `k` is that of each tap.

    `b_strides` are along `batch` and then, unless B is packed already, along K and N. The kernel
    can pack only f32. With `is_grouped`, each panel is one group of a convolution, and multiplies
    the next `k` elements of A's rows.
    """

    batch: Shape
    m: Shape
    k: Size
    n: Size
    a_strides: Shape
    b_strides: Shape
    is_b_packed: bool
    tile: RegisterTile
    epilogue: Formula
    window: Window | None = None
    is_grouped: bool = False

    def generate(self, target: Target) -> Kernel:
        return _GemmGenerator(self, target).generate()


class _PanelGroup(NamedTuple):
    """The location of a group of B's panels, with its strides in elements."""

    start: Pointer
    panel_stride: Index
    k_stride: Index


class _Panel(NamedTuple):
    """One panel of B, its first output column, and where in A's rows its K starts."""

    column: Index
    a_offset: Index
    start: Pointer
    k_stride: Index


class _GemmGenerator:
    """Chooses the cache blocking of a `Gemm`, and emits its code."""

    def __init__(self, spec: Gemm, target: Target) -> None:
        self.spec, self.tile = spec, spec.tile
        types, mr, nr = spec.tile.types, spec.tile.mr, spec.tile.nr
        is_padded = bool(spec.window and spec.window.is_padded)
        dtypes = [types.a, types.panel_dtype, *[types.a] * is_padded, *spec.epilogue.dtypes]
        self.code = code = KernelBuilder(target, dtypes)
        self.a, self.b, *rest = code.operands
        padding = rest.pop(0) if is_padded else None
        epilogue = spec.epilogue.bind(rest)

        self.taps = spec.window.tap_count if spec.window else 1
        self.k_iterations = types.k_iterations(spec.k)
        is_short = dim.always_at_most(self.taps * self.k_iterations, K_CHUNK)
        self.may_inline = is_short and not isinstance(types, BlockQuantizedTypes)
        self.is_chunked = not is_short and types.a == F32

        # Along N: groups of panels.
        self.panel_size = self.taps * types.panel_rows(spec.k) * nr
        self.panel_bytes = self.panel_size * types.panel_dtype.itemsize
        self.panels = dim.ceil_divide(spec.n, nr)
        self.groups, self.group_panels = even_split(
            self.panels, tuning.GEMM_GROUP_BYTES // dim.maximum(self.panel_bytes, 1)
        )

        # Along M: blocks of register tiles.
        self.row_count = dim.product(spec.m)
        self.tiles = dim.ceil_divide(self.row_count, mr)
        row_words = self.k_iterations * (self.group_panels if spec.is_grouped else 1)
        tile_bytes = mr * dim.maximum(row_words, tuning.MIN_GEMM_ROW_WORDS) * WORD_BYTES
        min_tiles = dim.ceil_divide(tuning.MIN_GEMM_BLOCK_ASPECT * nr, mr)
        self.blocks, self.block_tiles = even_split(
            self.tiles, dim.maximum(tuning.GEMM_BLOCK_BYTES // tile_bytes, min_tiles)
        )

        self.results = code.stack_array(types.accumulator_dtype, mr * nr)
        self.batch_rank = len(spec.batch)
        # Scratch memory holds the indirection buffer, and then any panels that are packed here.
        self.indirection = IndirectionBuffer(
            code, mr, spec.m, spec.a_strides[self.batch_rank :], spec.window, padding
        )
        distance = self.indirection.tile_stride // types.k_per_word
        stride = dim.ceil_divide(distance, dim.maximum(self.k_iterations, 1))
        stride = dim.minimum(stride, tuning.MAX_A_PREFETCH_RATE * mr)
        self.a_prefetch = APrefetch(code.size(distance), code.size(stride))
        self.output_rows = OutputRows(code, mr, spec.m, epilogue)

    def generate(self) -> Kernel:
        spec, code, size = self.spec, self.code, self.code.size
        # Packing is repeated in each unit, so then a unit is a whole block instead of one tile.
        unit_tiles, units_per_block = (
            (1, self.block_tiles) if spec.is_b_packed else (self.block_tiles, 1)
        )
        space = (*spec.batch, self.blocks, self.groups, units_per_block)
        operands = [spec.a_strides, spec.b_strides, *spec.epilogue.strides]
        strides = [(*operand[: self.batch_rank], 0, 0, 0) for operand in operands]
        counters = [axis_strides(axis, len(space)) for axis in range(self.batch_rank, len(space))]
        units = StridedLoop(code, space, [*counters, *strides])
        for block, group, tile_in_block, a_batch, b_batch, *outputs in units.iterate(
            code.begin, code.end
        ):
            first_panel = group * size(self.group_panels)
            panels = minimum(size(self.panels) - first_panel, size(self.group_panels))
            b_group = self._locate_group(self.b + b_batch, first_panel, panels)
            upcoming = self._next_group(b_group.start, block, group, panels)
            first_tile = block * size(self.block_tiles) + tile_in_block
            stop = minimum(first_tile + size(unit_tiles), size(self.tiles))
            for tile in code.loop(code.index(stop), first_tile):
                first_row, rows = self._tile_rows(tile)
                self.indirection.fill(self.a + a_batch, first_row, rows)
                self.output_rows.locate(outputs, first_row, rows)
                for index in code.loop(panels):
                    # Each tile and panel of the block prefetches a part of the next group.
                    portion = tile_in_block * size(self.group_panels) + index
                    prefetch_offset = portion * size(self._prefetch_bytes)
                    start = b_group.start + index * b_group.panel_stride
                    panel_index = first_panel + index
                    a_offset = panel_index * size(spec.k) if spec.is_grouped else 0
                    panel = _Panel(panel_index * self.tile.nr, a_offset, start, b_group.k_stride)
                    self._compute(rows, panel, upcoming + prefetch_offset)
        vectors = unit_tiles * self.group_panels * self.tile.mr * self.tile.vectors
        cycles = vectors * (self.taps * self.k_iterations // 2 + spec.epilogue.cycles)
        packing = 0 if spec.is_b_packed else self.group_panels * self.panel_bytes
        return code.kernel("product", units.count, cycles, self.indirection.nbytes + packing)

    def _locate_group(self, b: Pointer, first_panel: Index, panels: Index) -> _PanelGroup:
        """Locate a group of B's panels, first packing it into scratch memory if need be."""
        spec, code, nr = self.spec, self.code, self.tile.nr
        panel_size = code.size(self.panel_size)
        if spec.is_b_packed:
            return _PanelGroup(b + first_panel * panel_size, panel_size, nr)
        k_stride, n_stride = map(code.size, spec.b_strides[-2:])
        source = b + first_panel * nr * n_stride
        packed = code.scratch + self.indirection.nbytes // F32.itemsize
        # Few rows do not repay packing, so they read whole panels in place.
        in_place = code.index(n_stride).eq(1) & (
            code.index(code.size(self.tiles)) <= tuning.MAX_TILES_WITHOUT_PACKING
        )
        in_place &= code.index((first_panel + panels) * nr) <= code.size(spec.n)
        with code.if_(~in_place):
            for index in code.loop(panels):
                pack_panel(
                    code,
                    source=source + index * nr * n_stride,
                    strides=spec.b_strides[-2:],
                    k=self.taps * spec.k,
                    columns=panel_columns(code, spec.n, (first_panel + index) * nr, nr),
                    panel=packed + index * panel_size,
                    nr=nr,
                )
        start = code.pointer(select(in_place, source.address, packed.address), F32)
        return _PanelGroup(start, select(in_place, nr, panel_size), select(in_place, k_stride, nr))

    def _next_group(self, group_start: Pointer, block: Index, group: Index, panels: Index) -> Expr:
        """The address of the panels that are needed next, which the microkernel prefetches.

        After the last group it is past the end of B, where the next step's weights are:
        `store_constants` lays constants out in one block, in the order of `Plan.constants`. Only
        speed depends on that, since a prefetch cannot fault.
        """
        code, size = self.code, self.code.size
        if not self.spec.is_b_packed:
            return group_start.address
        wraps_around = code.index(group).eq(size(self.groups - 1)) & (
            block < code.index(size(self.blocks - 1))
        )
        ahead = panels - select(wraps_around, size(self.panels), 0)
        return (group_start + ahead * size(self.panel_size)).address

    @property
    def _prefetch_bytes(self) -> Size:
        """The bytes of a panel that each register tile prefetches, so a block covers it."""
        return dim.ceil_divide(self.panel_bytes, self.block_tiles)

    def _tile_rows(self, tile: Index) -> tuple[Index, Index]:
        """A register tile's first row and its row count.

        Rows are partitioned evenly, since a last tile with very few would run slowly.
        """
        min_rows = self.row_count // dim.maximum(self.tiles, 1)
        taller_tiles = self.code.size(self.row_count - min_rows * self.tiles)
        first = tile * self.code.size(min_rows) + minimum(tile, taller_tiles)
        return first, (self.code.index(tile) < taller_tiles).to(I64) + self.code.size(min_rows)

    def _compute(self, rows: Index, panel: _Panel, prefetch: Expr) -> None:
        """Compute one register tile, of a whole panel or of the partial last one."""
        code, nr, n = self.code, self.tile.nr, self.spec.n
        whole = n // nr * nr
        for _ in code.folded_if(whole != 0 and panel.column < code.index(code.size(whole))):
            self._compute_whole_panel(rows, panel, prefetch)
        for _ in code.folded_if(whole != n and panel.column >= code.index(code.size(whole))):
            self._compute_last_panel(rows, panel, prefetch, code.size(n - whole))

    def _compute_last_panel(
        self, rows: Index, panel: _Panel, prefetch: Expr, columns_left: Index
    ) -> None:
        """Compute a partial panel: at full width if it needs every vector, or else one by one."""
        code, tile = self.code, self.tile
        for _ in code.folded_if(columns_left > tile.nr - tile.lanes):
            self._call_microkernel(tile, rows, panel, prefetch)
            self._apply_epilogue(tile, rows, panel.column, columns_left)
        for _ in code.folded_if(tile.vectors > 1 and columns_left <= tile.nr - tile.lanes):
            narrow = replace(tile, vectors=1)
            for first in code.loop(columns_left, step=tile.lanes):
                self._call_microkernel(
                    narrow, rows, panel._replace(start=panel.start + first), prefetch
                )
                self._apply_epilogue(
                    narrow, rows, panel.column + first, minimum(columns_left - first, tile.lanes)
                )

    def _compute_whole_panel(self, rows: Index, panel: _Panel, prefetch: Expr) -> None:
        spec, code, tile = self.spec, self.code, self.tile
        is_inline = code.constant(0, BOOL)
        if self.may_inline and spec.epilogue.cycles <= tuning.MAX_INLINE_EPILOGUE_CYCLES:
            is_inline = code.index(rows).eq(tile.mr)
            with code.if_(is_inline):
                prefetch_bytes = code.size(self._prefetch_bytes) if spec.is_b_packed else 0
                for line in code.loop(prefetch_bytes, step=CACHE_LINE):
                    code.pointer(prefetch + line, F32).prefetch()
                self._compute_inline(panel)
        with code.if_(~is_inline):
            self._call_microkernel(tile, rows, panel, prefetch)
            self._apply_epilogue(tile, rows, panel.column, tile.nr)

    def _compute_inline(self, panel: _Panel) -> None:
        """Compute a full tile with an inlined microkernel, and store it from registers."""
        code, tile = self.code, self.tile
        accumulators = Accumulators(
            code, tile, tile.mr, panel.start, panel.k_stride, self.a_prefetch
        )
        for tap in code.loop(self.taps):
            a_rows = a_row_pointers(
                tile, tile.mr, self.indirection.addresses + tap * tile.mr, panel.a_offset
            )
            accumulators.accumulate(a_rows, 0, code.size(self.k_iterations), tuning.INLINE_K_UNROLL)
        for row, first, total in accumulators.results():
            if first == 0:
                offsets = self.output_rows.offsets(row)
            self.output_rows.store(offsets, Lanes(code, panel.column + first, tile.lanes), total)

    def _call_microkernel(
        self, tile: RegisterTile, rows: Index, panel: _Panel, prefetch: Expr
    ) -> None:
        code, is_packed = self.code, self.spec.is_b_packed
        code.call_void(
            gemm_microkernel(code.target, tile, is_packed and tile == self.tile, self.is_chunked),
            rows,
            self.indirection.addresses,
            panel.a_offset,
            self.taps,
            code.size(self.k_iterations),
            panel.start,
            panel.k_stride,
            self.results,
            prefetch,
            code.size(
                dim.ceil_divide(tuning.B_PREFETCH_SPACING, self.block_tiles) if is_packed else 0
            ),
            *self.a_prefetch,
        )

    def _apply_epilogue(
        self, tile: RegisterTile, rows: Index, column: Index, columns: Index
    ) -> None:
        """Apply the epilogue to the results that the microkernel left on the stack."""
        code = self.code
        unroll = tile.vectors if isinstance(columns, int) else 1
        for row in code.loop(rows):
            offsets = self.output_rows.offsets(row)
            # Lanes count from column 0, so the pointer is moved back by this panel's first column.
            results = self.results + (row * tile.nr - column)
            for block in vector_block_loop(code, columns, column, unroll, tile.lanes):
                for lanes in block:
                    result = Lanes(code, lanes.start, lanes.width).load(results)
                    self.output_rows.store(offsets, lanes, result)
