"""Matrix products and direct convolutions: register tiles, blocked for the caches.

The right matrix is read in panels, one tile wide. A few panels make a group, which stays cached
while a block of left rows passes over it. The left matrix is never packed: a convolution is a
product whose rows are found, tap by tap, through a table of addresses.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.indirection import IndirectionBuffer, OutputRows
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_block_loop
from emery.backends.cpu.kernels.packing import panel_columns, pack_panel
from emery.backends.cpu.microkernels.gemm import K_CHUNK, PREFETCH_SPACING, Accumulators, APrefetch, RegisterTile, gemm_microkernel, a_row_pointers
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, F32, I64
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import CACHE_LINE, Target
from emery.plan.kernel import Kernel

# A block, a group and the next group fit the smallest common L2 cache, 512 KiB.
_BLOCK_BYTES = 256 * 1024
_GROUP_BYTES = 32 * 1024
# Each block reads all the weights again. Where rows are so long that few fit, that costs more than
# a block that outgrows the cache, so it has at least this many rows for each column of a panel.
_LEAST_BLOCK_ASPECT = 2
# Sums of one part, with an epilogue this cheap, go straight from registers to the output.
_MOST_INLINE_CYCLES = 30
_INLINE_UNROLL = 2


@dataclass(frozen=True)
class Gemm:
    """For each of `batch`: `rows` (flattened) by `depth`, times `depth` by `columns`.

    Operands: left, right, a row of padding if the window is padded, and the epilogue's.

    `left` holds the strides of the batch and row axes; its depth is contiguous. With a window,
    the rows are (image, *window.output_shape), the strides are those of the source, and each tap
    adds another `depth`. `right` holds the strides of the batch axes, and then those of depth and
    columns, unless it is `packed` already. If `is_grouped`, each panel multiplies its own `depth`
    of the left rows, one after another. Only f32 can be unpacked. Rows of bytes are read in whole
    words, so up to three bytes past each must be readable.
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
    start: Pointer
    panel_stride: Index
    k_stride: Index


class _Panel(NamedTuple):
    column: Index
    a_offset: Index
    start: Pointer
    k_stride: Index


def _even_split(count: Size, most: Size) -> tuple[Size, Size]:
    """Cut `count` into parts of nearly one size, at most `most`: their number, and that size."""
    parts = dim.ceil_divide(count, dim.maximum(most, 1))
    return parts, dim.ceil_divide(count, dim.maximum(parts, 1))


class _GemmGenerator:
    def __init__(self, spec: Gemm, target: Target) -> None:
        self.spec, self.tile = spec, spec.tile
        is_padded = bool(spec.window and spec.window.is_padded)
        factors = spec.tile.types
        dtypes = [factors.a, factors.panel_dtype, *[factors.a] * is_padded]
        self.code = code = KernelBuilder(target, dtypes + spec.epilogue.dtypes)
        self.taps = spec.window.tap_count if spec.window else 1
        self.steps = factors.k_iterations(spec.k)
        is_short = dim.always_at_most(self.taps * self.steps, K_CHUNK)
        self.may_inline = is_short and not isinstance(factors, BlockQuantizedTypes)
        self.is_long = not is_short and factors.a == F32
        self.panel_size = self.taps * factors.panel_rows(spec.k) * self.tile.nr
        self.panel_bytes = self.panel_size * factors.panel_dtype.itemsize
        self.panels = dim.ceil_divide(spec.n, self.tile.nr)
        self.groups, self.group_panels = _even_split(
            self.panels, _GROUP_BYTES // dim.maximum(self.panel_bytes, 1)
        )
        self.row_count = dim.product(spec.m)
        self.tiles = dim.ceil_divide(self.row_count, self.tile.mr)
        row_length = self.steps * (self.group_panels if spec.is_grouped else 1)
        tile_bytes = self.tile.mr * dim.maximum(row_length, 16) * WORD_BYTES
        least_tiles = dim.ceil_divide(_LEAST_BLOCK_ASPECT * self.tile.nr, self.tile.mr)
        self.blocks, self.block_tiles = _even_split(
            self.tiles, dim.maximum(_BLOCK_BYTES // tile_bytes, least_tiles)
        )
        self.sums = code.stack_array(factors.accumulator_dtype, self.tile.mr * self.tile.nr)
        self.batch_rank = len(spec.batch)
        # Scratch memory holds their table, then any panels packed here.
        self.left_rows = IndirectionBuffer(
            code, self.tile.mr, spec.m, spec.a_strides[self.batch_rank :], spec.window
        )
        stride = self.left_rows.tile_stride // factors.k_per_word
        pace = dim.minimum(dim.ceil_divide(stride, dim.maximum(self.steps, 1)), 2 * self.tile.mr)
        self.ahead = APrefetch(code.size(stride), code.size(pace))
        self.output_rows = OutputRows(code, self.tile.mr, spec.m, spec.epilogue)

    def generate(self) -> Kernel:
        spec, code, size = self.spec, self.code, self.code.size
        # Packing is repeated in each unit, so then a unit is a whole block instead of one tile.
        unit_tiles, slices = (1, self.block_tiles) if spec.is_b_packed else (self.block_tiles, 1)
        space = (*spec.batch, self.blocks, self.groups, slices)
        batched = [spec.a_strides, spec.b_strides, *spec.epilogue.strides]
        strides = [(*strides[: self.batch_rank], 0, 0, 0) for strides in batched]
        counters = [axis_strides(axis, len(space)) for axis in range(self.batch_rank, len(space))]
        units = StridedLoop(code, space, [*counters, *strides])
        for block, group, part, left, right, *outputs in units.iterate(code.begin, code.end):
            first_panel = group * size(self.group_panels)
            panels = minimum(size(self.panels) - first_panel, size(self.group_panels))
            weights = self._locate_group(code.operands[1] + right, first_panel, panels)
            upcoming = self._next_group(weights.start, block, group, panels)
            first_tile = block * size(self.block_tiles) + part
            stop = minimum(first_tile + size(unit_tiles), size(self.tiles))
            for tile in code.loop(code.index(stop), first_tile):
                first_row, rows = self._rows_of(tile)
                self.left_rows.fill(code.operands[0] + left, first_row, rows)
                self.output_rows.locate(outputs, first_row, rows)
                for index in code.loop(panels):
                    share = (part * size(self.group_panels) + index) * size(self._prefetch_share)
                    start = weights.start + index * weights.panel_stride
                    number = first_panel + index
                    shift = number * size(spec.k) if spec.is_grouped else 0
                    panel = _Panel(number * self.tile.nr, shift, start, weights.k_stride)
                    self._compute(rows, panel, upcoming + share)
        vectors = unit_tiles * self.group_panels * self.tile.mr * self.tile.vectors
        cycles = vectors * (self.taps * self.steps // 2 + spec.epilogue.cycles)
        packing = 0 if spec.is_b_packed else self.group_panels * self.panel_bytes
        return code.kernel("product", units.count, cycles, self.left_rows.nbytes + packing)

    def _locate_group(self, right: Pointer, first_panel: Index, panels: Index) -> _PanelGroup:
        spec, code, width = self.spec, self.code, self.tile.nr
        panel_size = code.size(self.panel_size)
        if spec.is_b_packed:
            return _PanelGroup(right + first_panel * panel_size, panel_size, width)
        depth_stride, column_stride = map(code.size, spec.b_strides[-2:])
        source = right + first_panel * width * column_stride
        packed = code.scratch + self.left_rows.nbytes // F32.itemsize
        # Few rows do not repay packing, so they read whole panels where they lie.
        in_place = code.index(column_stride).eq(1) & (code.index(code.size(self.tiles)) <= 2)
        in_place &= code.index((first_panel + panels) * width) <= code.size(spec.n)
        with code.if_(~in_place):
            for index in code.loop(panels):
                pack_panel(
                    code,
                    source=source + index * width * column_stride,
                    strides=spec.b_strides[-2:],
                    depth=self.taps * spec.k,
                    columns=panel_columns(code, spec.n, (first_panel + index) * width, width),
                    panel=packed + index * panel_size,
                    width=width,
                )
        start = code.pointer(select(in_place, source.address, packed.address), F32)
        return _PanelGroup(
            start, select(in_place, width, panel_size), select(in_place, depth_stride, width)
        )

    def _next_group(self, group_start: Pointer, block: Index, group: Index, panels: Index) -> Expr:
        """The address of the weights needed next. Past the last lie those of the next step."""
        code, size = self.code, self.code.size
        if not self.spec.is_b_packed:
            return group_start.address
        starts_over = code.index(group).eq(size(self.groups - 1)) & (
            block < code.index(size(self.blocks - 1))
        )
        ahead = panels - select(starts_over, size(self.panels), 0)
        return (group_start + ahead * size(self.panel_size)).address

    @property
    def _prefetch_share(self) -> Size:
        """The tiles of a block share the prefetching of a panel: these are each one's bytes."""
        return dim.ceil_divide(self.panel_bytes, self.block_tiles)

    def _rows_of(self, tile: Index) -> tuple[Index, Index]:
        """Rows are dealt out evenly, since a last tile with very few would run slowly."""
        least = self.row_count // dim.maximum(self.tiles, 1)
        fuller_tiles = self.code.size(self.row_count - least * self.tiles)
        first = tile * self.code.size(least) + minimum(tile, fuller_tiles)
        return first, (self.code.index(tile) < fuller_tiles).to(I64) + self.code.size(least)

    def _compute(self, rows: Index, panel: _Panel, prefetch: Expr) -> None:
        code, width, columns = self.code, self.tile.nr, self.spec.n
        whole = columns // width * width
        for _ in code.if_possible(whole != 0 and panel.column < code.index(code.size(whole))):
            self._compute_whole_panel(rows, panel, prefetch)
        for _ in code.if_possible(
            whole != columns and panel.column >= code.index(code.size(whole))
        ):
            self._compute_last_panel(rows, panel, prefetch, code.size(columns - whole))

    def _compute_last_panel(self, rows: Index, panel: _Panel, prefetch: Expr, rest: Index) -> None:
        """If it lacks whole vectors, it is done a vector at a time."""
        code, tile = self.code, self.tile
        for _ in code.if_possible(rest > tile.nr - tile.lanes):
            self._multiply(tile, rows, panel, prefetch)
            self._finish(tile, rows, panel.column, rest)
        for _ in code.if_possible(tile.vectors > 1 and rest <= tile.nr - tile.lanes):
            narrow = replace(tile, vectors=1)
            for first in code.loop(rest, step=tile.lanes):
                self._multiply(narrow, rows, panel._replace(start=panel.start + first), prefetch)
                self._finish(narrow, rows, panel.column + first, minimum(rest - first, tile.lanes))

    def _compute_whole_panel(self, rows: Index, panel: _Panel, prefetch: Expr) -> None:
        spec, code, tile = self.spec, self.code, self.tile
        is_inline = code.constant(0, BOOL)
        if self.may_inline and spec.epilogue.cycles <= _MOST_INLINE_CYCLES:
            is_inline = code.index(rows).eq(tile.mr)
            with code.if_(is_inline):
                share = code.size(self._prefetch_share) if spec.is_b_packed else 0
                for line in code.loop(share, step=CACHE_LINE):
                    code.pointer(prefetch + line, F32).prefetch()
                self._compute_inline(panel)
        with code.if_(~is_inline):
            self._multiply(tile, rows, panel, prefetch)
            self._finish(tile, rows, panel.column, tile.nr)

    def _compute_inline(self, panel: _Panel) -> None:
        code, tile = self.code, self.tile
        sums = Accumulators(code, tile, tile.mr, panel.start, panel.k_stride, self.ahead)
        for tap in code.loop(self.taps):
            lefts = a_row_pointers(
                tile, tile.mr, self.left_rows.addresses + tap * tile.mr, panel.a_offset
            )
            sums.accumulate(lefts, 0, code.size(self.steps), _INLINE_UNROLL)
        for row, first, total in sums.results():
            if first == 0:
                offsets = self.output_rows.offsets(row)
            self.output_rows.store(offsets, Lanes(code, panel.column + first, tile.lanes), total)

    def _multiply(self, tile: RegisterTile, rows: Index, panel: _Panel, prefetch: Expr) -> None:
        code, packed = self.code, self.spec.is_b_packed
        code.call_void(
            gemm_microkernel(code.target, tile, packed and tile == self.tile, self.is_long),
            rows,
            self.left_rows.addresses,
            panel.a_offset,
            self.taps,
            code.size(self.steps),
            panel.start,
            panel.k_stride,
            self.sums,
            prefetch,
            code.size(dim.ceil_divide(PREFETCH_SPACING, self.block_tiles) if packed else 0),
            *self.ahead,
        )

    def _finish(self, tile: RegisterTile, rows: Index, column: Index, columns: Index) -> None:
        code, unroll = self.code, tile.vectors if isinstance(columns, int) else 1
        for row in code.loop(rows):
            offsets, sums = self.output_rows.offsets(row), self.sums + (row * tile.nr - column)
            for block in vector_block_loop(code, columns, column, unroll, tile.lanes):
                for lanes in block:
                    result = Lanes(code, lanes.start, lanes.width).load(sums)
                    self.output_rows.store(offsets, lanes, result)
