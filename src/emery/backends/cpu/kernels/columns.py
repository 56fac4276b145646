"""Read several rows column by column, with a lane for each row."""

from collections.abc import Iterator

from emery.backends.cpu.kernels.loops import Lanes
from emery.backends.cpu.kernels.shuffles import concatenate_vectors, transpose_vectors
from emery.base import tuning
from emery.base.dim import Size
from emery.base.target import CACHE_LINE
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer


def column_loop(
    rows: Lanes,
    source: Pointer,
    row_stride: Size,
    length: Size,
    stride: Size = 1,
    is_reversed: bool = False,
) -> Iterator[tuple[Index, Expr]]:
    """Loop along rows of `length` elements, `stride` apart, giving each position and its column.

    Gathers are slow, so a whole vector of contiguous rows is transposed in registers instead.
    """
    code = rows.code
    if stride != 1 or rows.mask is not None or rows.width == 1:
        for visited in code.loop(code.argument(length)):
            position = code.argument(length - 1) - visited if is_reversed else visited
            yield position, rows.load(source + position * code.argument(stride), row_stride)
        return
    step, count = code.size(row_stride), code.size(length)
    starts = [source + rows.start * step + lane * step for lane in range(rows.width)]
    line = CACHE_LINE // source.dtype.itemsize
    done: Index = 0
    for width in (width for width in tuning.TRANSPOSED_TILE_WIDTHS if width <= rows.width):
        whole = count // width * width
        for visited in code.loop(whole, done, width):
            first = count - width - visited if is_reversed else visited
            # The hardware does not foresee this order, so the next rows are fetched meanwhile.
            ahead = starts[0] + (step + visited) * rows.width
            for offset in range(0, width * rows.width, line) if row_stride == length else ():
                (ahead + offset).prefetch()
            pieces = [(start + first).load(width) for start in starts]
            tiles = [concatenate_vectors(pieces[row::width]) for row in range(width)]
            columns = [(first + i, column) for i, column in enumerate(transpose_vectors(tiles))]
            yield from reversed(columns) if is_reversed else columns
        done = whole
