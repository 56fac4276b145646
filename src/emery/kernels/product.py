"""Matrix products and direct convolutions: register tiles, blocked for the caches.

The right matrix is read in panels, one tile wide. A few panels make a group, which stays cached
while a block of left rows passes over it. The left matrix is never packed: a convolution is a
product whose rows are found, tap by tap, through a table of addresses.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.base.window import Window
from emery.jit.expr import Expr, Index, at_most, select
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.kernels.convention import Kernel, KernelCode
from emery.kernels.formula import Formula
from emery.kernels.loops import Lanes, Walk, along, vector_blocks
from emery.kernels.panels import pack_panel
from emery.kernels.tile import PART_DEPTH, PREFETCH_SPACING, Tile, tile_routine

# A block, a group and the next group fit the smallest common L2 cache, 512 KiB.
_BLOCK_BYTES = 256 * 1024
_GROUP_BYTES = 32 * 1024
_CACHE_LINE = 64


@dataclass(frozen=True)
class Product:
    """For each of `batch`: `rows` (flattened) by `depth`, times `depth` by `columns`.

    Operands: left, right, a row of zeros if the window is padded, and the epilogue's.

    `left` holds the strides of the batch and row axes; its depth is contiguous. With a window,
    the row axes are (image, *window.result), the strides are those of the source, and each tap
    adds another `depth`. `right` holds the strides of the batch axes, and then those of depth and
    columns, unless it is `packed` already.
    """

    batch: Shape
    rows: Shape
    depth: Size
    columns: Size
    left: Shape
    right: Shape
    packed: bool
    tile: Tile
    epilogue: Formula
    window: Window | None = None

    def generate(self, target: Target) -> Kernel:
        return _ProductCode(self, target).generate()


class _Group(NamedTuple):
    start: Pointer
    panel_stride: Index
    depth_stride: Index


def _even_split(count: Size, most: Size) -> tuple[Size, Size]:
    """Cut `count` into parts of nearly one size, at most `most`: their number, and that size."""
    parts = dim.ceil_divide(count, dim.maximum(most, 1))
    return parts, dim.ceil_divide(count, dim.maximum(parts, 1))


def _numbered(
    code: KernelCode, walk: Walk, first: Index, count: Index
) -> Iterator[tuple[Index, list[Index]]]:
    number = code.variable(0)
    for offsets in walk.each(first, first + count):
        yield number.value, offsets
        number.value += 1


class _ProductCode:
    def __init__(self, spec: Product, target: Target) -> None:
        self.spec, self.tile = spec, spec.tile
        self.is_padded = bool(spec.window and spec.window.is_padded)
        self.code = KernelCode(target, [F32] * (2 + self.is_padded) + spec.epilogue.dtypes)
        self.taps = spec.window.tap_count if spec.window else 1
        self.panel_size = self.taps * spec.depth * self.tile.columns
        self.panels = dim.ceil_divide(spec.columns, self.tile.columns)
        self.groups, self.group_panels = _even_split(
            self.panels, _GROUP_BYTES // dim.maximum(self.panel_size * F32.itemsize, 1)
        )
        self.row_count = dim.product(spec.rows)
        self.tiles = dim.ceil_divide(self.row_count, self.tile.rows)
        tile_bytes = self.tile.rows * dim.maximum(spec.depth, 16) * F32.itemsize
        self.blocks, self.block_tiles = _even_split(self.tiles, _BLOCK_BYTES // tile_bytes)
        self.sums = self.code.stack_array(F32, self.tile.rows * self.tile.columns)
        # Scratch memory holds the table of row addresses, then any panels packed here.
        self.row_table = self.code.scratch.to(I64)
        table_bytes = self.taps * self.tile.rows * I64.itemsize
        self.table_bytes = -(-table_bytes // _CACHE_LINE) * _CACHE_LINE
        self.batch_rank = len(spec.batch)
        row_strides = [strides[self.batch_rank :] for strides in spec.epilogue.row_strides]
        self.output_rows = Walk(self.code, spec.rows, row_strides)
        self.output_tables = [self.code.stack_array(I64, self.tile.rows) for _ in row_strides]

    def generate(self) -> Kernel:
        spec, code, size = self.spec, self.code, self.code.size
        # Packing is repeated in each unit, so then a unit is a whole block instead of one tile.
        unit_tiles, slices = (1, self.block_tiles) if spec.packed else (self.block_tiles, 1)
        space = (*spec.batch, self.blocks, self.groups, slices)
        batched = [spec.left, spec.right, *spec.epilogue.strides]
        strides = [(*strides[: self.batch_rank], 0, 0, 0) for strides in batched]
        counters = [along(axis, len(space)) for axis in range(self.batch_rank, len(space))]
        units = Walk(code, space, [*counters, *strides])
        for block, group, part, left, right, *outputs in units.each(code.begin, code.end):
            first_panel = group * size(self.group_panels)
            panels = at_most(size(self.panels) - first_panel, size(self.group_panels))
            weights = self._locate_group(code.operands[1] + right, first_panel, panels)
            upcoming = self._next_group(weights.start, block, group, panels)
            first_tile = block * size(self.block_tiles) + part
            stop = at_most(first_tile + size(unit_tiles), size(self.tiles))
            for tile in code.loop(code.index(stop), first_tile):
                first_row, rows = self._rows_of(tile)
                self._fill_row_table(code.operands[0] + left, first_row, rows)
                self._fill_output_table(outputs, first_row, rows)
                for index in code.loop(panels):
                    share = (part * size(self.group_panels) + index) * size(self._prefetch_share)
                    self._multiply(rows, weights, index, upcoming + share)
                    self._finish(rows, (first_panel + index) * self.tile.columns)
        vectors = unit_tiles * self.group_panels * self.tile.rows * self.tile.vectors
        cycles = vectors * (self.taps * spec.depth // 2 + spec.epilogue.cycles)
        packing = 0 if spec.packed else self.group_panels * self.panel_size * F32.itemsize
        return code.kernel("product", units.count, cycles, self.table_bytes + packing)

    def _locate_group(self, right: Pointer, first_panel: Index, panels: Index) -> _Group:
        spec, code, width = self.spec, self.code, self.tile.columns
        panel_size = code.size(self.panel_size)
        if spec.packed:
            return _Group(right + first_panel * panel_size, panel_size, width)
        depth_stride, column_stride = map(code.size, spec.right[-2:])
        source = right + first_panel * width * column_stride
        packed = code.scratch + self.table_bytes // F32.itemsize
        # Few rows do not repay packing, so they read whole panels where they lie.
        in_place = code.index(column_stride).eq(1) & (code.index(code.size(self.tiles)) <= 2)
        in_place &= code.index((first_panel + panels) * width) <= code.size(spec.columns)
        with code.when(~in_place):
            for index in code.loop(panels):
                pack_panel(
                    code,
                    source=source + index * width * column_stride,
                    strides=spec.right[-2:],
                    depth=self.taps * spec.depth,
                    columns=self._columns_from((first_panel + index) * width),
                    panel=packed + index * panel_size,
                    width=width,
                )
        start = code.pointer(select(in_place, source.address, packed.address), F32)
        return _Group(
            start, select(in_place, width, panel_size), select(in_place, depth_stride, width)
        )

    def _next_group(self, group_start: Pointer, block: Index, group: Index, panels: Index) -> Expr:
        """The address of the weights needed next. Past the last lie those of the next step."""
        code, size = self.code, self.code.size
        if not self.spec.packed:
            return group_start.address
        starts_over = code.index(group).eq(size(self.groups - 1)) & (
            block < code.index(size(self.blocks - 1))
        )
        ahead = panels - select(starts_over, size(self.panels), 0)
        return (group_start + ahead * size(self.panel_size)).address

    @property
    def _prefetch_share(self) -> Size:
        """The tiles of a block share the prefetching of a panel: these are each one's bytes."""
        return dim.ceil_divide(self.panel_size * F32.itemsize, self.block_tiles)

    def _rows_of(self, tile: Index) -> tuple[Index, Index]:
        """Rows are dealt out evenly, since a last tile with very few would run slowly."""
        least = self.row_count // dim.maximum(self.tiles, 1)
        fuller_tiles = self.code.size(self.row_count - least * self.tiles)
        first = tile * self.code.size(least) + at_most(tile, fuller_tiles)
        return first, (self.code.index(tile) < fuller_tiles).to(I64) + self.code.size(least)

    def _columns_from(self, column: Index) -> Index:
        columns = self.spec.columns
        if isinstance(columns, int) and columns % self.tile.columns == 0:
            return self.tile.columns
        return at_most(self.code.size(columns) - column, self.tile.columns)

    def _fill_row_table(self, left: Pointer, first_row: Index, rows: Index) -> None:
        spec, code, window = self.spec, self.code, self.spec.window
        strides, corners = spec.left[self.batch_rank :], []
        if window:
            strides = (strides[0], *map(operator.mul, strides[1:], window.strides))
        if window and self.is_padded:
            corners = [along(axis, len(strides), s) for axis, s in enumerate(window.strides, 1)]
        walk = Walk(code, spec.rows, [strides, *corners])
        for row, (start, *corner) in _numbered(code, walk, first_row, rows):
            for tap, step, inside in self._taps(corner, window.rank if window else 0):
                address = (left + (start + step)).address
                if inside is not None:
                    address = select(inside, address, code.operands[2].address)
                self.row_table[tap * self.tile.rows + row] = address

    def _taps(self, corner: list[Index], axes: int) -> Iterator[tuple[Index, Index, Expr | None]]:
        """Loop over taps: each one's number, its offset, and whether it misses the padding."""
        code, window, axis = self.code, self.spec.window, axes - 1
        if not window or not axes:
            yield 0, 0, None
            return
        stride = code.size(self.spec.left[self.batch_rank + axes])
        for number, offset, inside in self._taps(corner, axis):
            for tap in code.loop(window.taps[axis]):
                shift = tap * window.dilations[axis] - code.size(window.pads_before[axis])
                if corner:
                    fits = code.index(corner[axis] + shift).is_index_below(
                        code.size(window.source[axis])
                    )
                    inside = fits if inside is None else inside & fits
                yield number * window.taps[axis] + tap, offset + shift * stride, inside

    def _multiply(self, rows: Index, group: _Group, panel: Index, prefetch: Expr) -> None:
        code = self.code
        is_long = not dim.always_at_most(self.taps * self.spec.depth, PART_DEPTH)
        step = dim.ceil_divide(PREFETCH_SPACING, self.block_tiles) if self.spec.packed else 0
        code.call_void(
            tile_routine(code.target, self.tile, self.spec.packed, is_long),
            rows,
            self.row_table,
            self.taps,
            code.size(self.spec.depth),
            group.start + panel * group.panel_stride,
            group.depth_stride,
            self.sums,
            prefetch,
            code.size(step),
        )

    def _fill_output_table(self, batch: list[Index], first_row: Index, rows: Index) -> None:
        for row, within in _numbered(self.code, self.output_rows, first_row, rows):
            for table, outer, inner in zip(self.output_tables, batch, within, strict=True):
                table[row] = outer + inner

    def _finish(self, rows: Index, column: Index) -> None:
        code, columns = self.code, self._columns_from(column)
        unroll = self.tile.vectors if isinstance(columns, int) else 1
        for row in code.loop(rows):
            pairs = zip(self.output_tables, self.spec.epilogue.row_strides, strict=True)
            offsets = [table[row] if any(strides) else 0 for table, strides in pairs]
            sums = self.sums + (row * self.tile.columns - column)
            for block in vector_blocks(code, columns, column, unroll):
                for lanes in block:
                    result = Lanes(code, lanes.start, lanes.width).load(sums)
                    self.spec.epilogue.store(lanes, offsets, result)
