"""Cache blocking along K, for a GEMM whose panels are each too large for the L2 cache.

A slab is a part of a panel: some whole taps, or a part of one tap's K. It stays in cache while the
register tiles pass over it, and their sums wait in scratch memory for the epilogue.

    for register tile:
        save its indirection buffer, and clear its sums
    for slab:
        for register tile:
            sums[tile] += microkernel           # prefetches the next slab
"""

from collections.abc import Callable

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.gemm_blocking import Blocking
from emery.backends.cpu.kernels.indirection import IndirectionBuffer
from emery.backends.cpu.microkernels.gemm import gemm_microkernel
from emery.backends.cpu.microkernels.multipliers import F32_FMA
from emery.backends.cpu.microkernels.protocols import RegisterTile, k_per_word
from emery.backends.cpu.splitting import even_split
from emery.base import dim, tuning
from emery.base.dtypes import F32, I64, U8
from emery.base.target import CACHE_LINE
from emery.codegen.expr import Index, minimum
from emery.codegen.pointer import Pointer


class Slabs:
    """Emits the loops over one panel's slabs, for the register tiles of a block or some of them.

    The scratch memory starts with the indirection buffer. After it come the `nbytes` that are used
    here: a copy of that buffer for each tile, and the tile's sums.
    """

    def __init__(
        self,
        code: KernelBuilder,
        tile: RegisterTile,
        taps: int,
        k: int,
        blocking: Blocking,
        indirection: IndirectionBuffer,
    ) -> None:
        self._code, self._tile, self._taps, self._k = code, tile, taps, k
        self._block_tiles, self._indirection = blocking.block_tiles, indirection
        self._table_bytes = indirection.nbytes
        weights, part = tile.format, tile.format.gemv_part
        assert part
        self._row_bytes = tile.nr * weights.panel_dtype.itemsize
        self._tap_rows, part_rows = dim.static_shape([*map(weights.panel_rows, (k, part.depth))])
        rows = tuning.GEMM_SLAB_BYTES // self._row_bytes
        self._slab_taps = max(rows // self._tap_rows, 1)
        # A slab is whole parts, so that a GEMV's sums are in the same order as without slabs.
        _, parts = even_split(dim.ceil_divide(k, part.depth), rows // part_rows)
        self._slab_rows, self._a_stride = parts * part_rows, parts * part.a_stride
        self._slab_iterations = weights.k_iterations(parts * part.depth)
        self._sums_bytes = dim.round_up(tile.mr * tile.nr * F32.itemsize, CACHE_LINE)
        self.nbytes = blocking.max_block_tiles * (self._table_bytes + self._sums_bytes)

    def sums(self, index: Index) -> Pointer:
        """The MR x NR sums of the tile that is `index` after the first."""
        return (self._table(index) + self._table_bytes // I64.itemsize).to(F32)

    def multiply(
        self,
        panel: Pointer,
        first: Index,
        stop: Index,
        tile_rows: Callable[[Index], tuple[Index, Index]],
        fill: Callable[[Index, Index], None],
    ) -> None:
        """Compute a range of tiles' `sums`.

        `tile_rows` gives a tile's first row and its height, and `fill` its indirection buffer.
        """
        for index in self._code.loop(stop - first):
            fill(*tile_rows(first + index))
            self._start_tile(index)
        self._accumulate(panel, stop - first, lambda index: tile_rows(first + index)[1])

    def _start_tile(self, index: Index) -> None:
        """Keep the indirection buffer that was just filled, and clear a tile's sums."""
        code, tile, words = self._code, self._tile, CACHE_LINE // I64.itemsize
        for word in code.loop(self._table_bytes // I64.itemsize, step=words):
            (self._table(index) + word).store((code.scratch.to(I64) + word).load(words))
        for position in code.loop(tile.mr * tile.nr, step=tile.lanes):
            (self.sums(index) + position).store(code.constant(0, F32, tile.lanes))

    def _accumulate(self, panel: Pointer, tiles: Index, rows: Callable[[Index], Index]) -> None:
        """Add a panel's products to the sums of `tiles` tiles. `rows` gives each one's height."""
        code, tile, size = self._code, self._tile, self._code.argument
        microkernel = gemm_microkernel(code.target, tile, True, tile.format.multiplier == F32_FMA)
        total, step = tile.format.k_iterations(self._k), self._slab_iterations
        slab_rows = self._slab_taps * min(self._slab_rows, self._tap_rows)
        share = dim.ceil_divide(slab_rows * self._row_bytes, self._block_tiles)
        for tap in code.loop(self._taps, step=self._slab_taps):
            taps = minimum(self._taps - tap, self._slab_taps)
            for number in code.loop(dim.ceil_divide(total, step)):
                first_row = number * self._slab_rows
                slab = panel + (tap * self._tap_rows + first_row) * tile.nr
                height = taps * minimum(self._tap_rows - first_row, self._slab_rows)
                for index in code.loop(tiles):
                    code.call_void(
                        microkernel,
                        rows(index),
                        self._table(index) + tap * tile.mr,
                        number * self._a_stride,
                        taps,
                        minimum(total - number * step, step),
                        slab,
                        tile.nr,
                        self.sums(index),
                        (slab + height * tile.nr).address + index * size(share),
                        size(dim.ceil_divide(tuning.B_PREFETCH_SPACING, self._block_tiles)),
                        size(self._indirection.tile_stride // k_per_word(tile.format)),
                        1,
                        1,
                    )

    def _table(self, index: Index) -> Pointer:
        offset = self._table_bytes + index * (self._table_bytes + self._sums_bytes)
        return (self._code.scratch.to(U8) + offset).to(I64)
