"""How a GEMM is divided for the caches: into groups of panels, blocks of rows, and slabs of K."""

from typing import NamedTuple

from emery.backends.cpu.microkernels.protocols import WORD_BYTES, RegisterTile
from emery.backends.cpu.microkernels.weight_formats.dense import DenseWeights
from emery.backends.cpu.splitting import even_split
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32


class Blocking(NamedTuple):
    """The counts and sizes of a GEMM's parts. The last group and the last block may be smaller."""

    panel_size: Size  # In elements.
    panel_bytes: Size
    panels: Size
    groups: Size
    group_panels: Size
    rows: Size
    tiles: Size
    blocks: Size
    block_tiles: Size
    max_block_tiles: Size  # Unlike `block_tiles`, this never grows as the rows get fewer.
    has_slabs: bool

    @property
    def prefetch_bytes(self) -> Size:
        """The bytes of a panel that each register tile prefetches, so a block covers it."""
        return dim.ceil_divide(self.panel_bytes, self.block_tiles)


def choose_blocking(
    tile: RegisterTile,
    rows: Size,
    taps: int,
    k: Size,
    n: Size,
    is_b_packed: bool,
    is_grouped: bool = False,
    is_one_group: bool = False,
) -> Blocking:
    """Divide a GEMM whose K is `k` for each tap. The first two flags are those of a `Gemm`."""
    weights, mr, nr = tile.format, tile.mr, tile.nr
    panel_size = taps * weights.panel_rows(k) * nr
    panel_bytes = panel_size * weights.panel_dtype.itemsize
    panels, tiles = dim.ceil_divide(n, nr), dim.ceil_divide(rows, mr)

    is_float = isinstance(weights, DenseWeights) and weights.multiplier.a_dtype == F32
    is_large = isinstance(panel_bytes, int) and panel_bytes > tuning.MAX_UNSPLIT_PANEL_BYTES
    has_slabs = is_float and is_large and is_b_packed and not is_grouped and tiles != 1

    max_panels = 1 if has_slabs else tuning.GEMM_GROUP_BYTES // dim.maximum(panel_bytes, 1)
    groups, group_panels = even_split(panels, panels if is_one_group else max_panels)

    row_words = weights.k_iterations(k) * (group_panels if is_grouped else 1)
    tile_bytes = mr * dim.maximum(row_words, tuning.MIN_GEMM_ROW_WORDS) * WORD_BYTES
    min_tiles = dim.ceil_divide(tuning.MIN_GEMM_BLOCK_ASPECT * nr, mr)
    cached_tiles = dim.maximum(tuning.GEMM_BLOCK_BYTES // tile_bytes, min_tiles)
    max_tiles = tuning.SLAB_BLOCK_ROWS // mr if has_slabs else cached_tiles
    blocks, block_tiles = even_split(tiles, max_tiles)
    return Blocking(
        panel_size,
        panel_bytes,
        panels,
        groups,
        group_panels,
        rows,
        tiles,
        blocks,
        block_tiles,
        dim.minimum(tiles, max_tiles),
        has_slabs,
    )
