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
from emery.backends.cpu.microkernels.protocols import RegisterTile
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
        self._row_bytes = tile.nr * tile.format.panel_dtype.itemsize
        rows = tuning.GEMM_SLAB_BYTES // self._row_bytes
        self._slab_taps = max(rows // k, 1)
        self._slab_k = dim.round_up(dim.ceil_divide(k, dim.ceil_divide(k, rows)), tuning.K_UNROLL)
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
        microkernel = gemm_microkernel(code.target, tile, True, True)
        results = code.stack_array(F32, tile.mr * tile.nr)
        slab_bytes = self._slab_taps * self._slab_k * self._row_bytes
        for tap in code.loop(self._taps, step=self._slab_taps):
            taps = minimum(self._taps - tap, self._slab_taps)
            for first in code.loop(self._k, step=self._slab_k):
                iterations = minimum(self._k - first, self._slab_k)
                slab = panel + (tap * self._k + first) * tile.nr
                upcoming = (slab + taps * iterations * tile.nr).address
                for index in code.loop(tiles):
                    code.call_void(
                        microkernel,
                        rows(index),
                        self._table(index) + tap * tile.mr,
                        first,
                        taps,
                        iterations,
                        slab,
                        tile.nr,
                        results,
                        upcoming + index * size(dim.ceil_divide(slab_bytes, self._block_tiles)),
                        size(dim.ceil_divide(tuning.B_PREFETCH_SPACING, self._block_tiles)),
                        size(self._indirection.tile_stride),
                        1,
                    )
                    for position in code.loop(rows(index) * tile.nr, step=tile.lanes):
                        sums = self.sums(index) + position
                        sums.store(sums.load(tile.lanes) + (results + position).load(tile.lanes))

    def _table(self, index: Index) -> Pointer:
        offset = self._table_bytes + index * (self._table_bytes + self._sums_bytes)
        return (self._code.scratch.to(U8) + offset).to(I64)
