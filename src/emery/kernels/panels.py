"""The right matrix of a product as panels: [panel][depth][tile width], padded with zeros."""

import numpy as np

from emery.base.dim import Shape, Size
from emery.base.dtypes import I32
from emery.jit.expr import Expr, Index, at_most
from emery.jit.memory import Pointer
from emery.kernels.convention import KernelCode
from emery.kernels.loops import Lanes, vectors


def panel_order(matrices: np.ndarray, width: int, depth_axes: int = 1) -> np.ndarray:
    """Stored weights [..., *depth, columns] as [..., panel, *depth, width], uncopied if it can."""
    missing = -matrices.shape[-1] % width
    if missing:
        matrices = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, missing)])
    split = matrices.reshape(*matrices.shape[:-1], matrices.shape[-1] // width, width)
    return np.moveaxis(split, -2, -2 - depth_axes)


def pack_panel(
    code: KernelCode,
    source: Pointer,
    strides: Shape,
    depth: Size,
    columns: Index,
    panel: Pointer,
    width: int,
) -> None:
    """Generate the copy of one panel of a matrix that is known only at run time."""
    depth_stride, column_stride = strides
    lanes = code.target.lanes
    if depth_stride == 1 and column_stride != 1:
        for first in code.loop(width, step=lanes):
            # Columns past the end repeat the last one; their sums are never stored.
            picks = (at_most(first + lane, columns - 1) for lane in range(lanes))
            rows = [source + pick * code.size(column_stride) for pick in picks]
            _pack_transposed(code, rows, code.size(depth), panel + first, width)
        return
    for k in code.loop(code.size(depth)):
        for first in range(0, width, lanes):
            is_whole = isinstance(columns, int) and first + lanes <= columns
            left = code.index(columns - first).to(I32)
            part = Lanes(
                code, first, lanes, None if is_whole else code.lane_numbers(lanes, I32) < left
            )
            values = part.load(source + k * code.size(depth_stride), column_stride)
            (panel + (k * width + first)).store(values)


def _pack_transposed(
    code: KernelCode, columns: list[Pointer], depth: Index, panel: Pointer, width: int
) -> None:
    for lanes in vectors(code, depth):
        square = _transposed([lanes.load(column) for column in columns])
        for k, row in enumerate(square):
            if lanes.mask is None:
                (panel + (lanes.start + k) * width).store(row)
            else:
                with code.when(code.index(lanes.start + k) < depth):
                    (panel + (lanes.start + k) * width).store(row)


def _transposed(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors by swapping ever smaller off-diagonal blocks."""
    count, rows = len(rows), list(rows)
    block = count // 2
    while block:
        low = [lane - block + count if lane & block else lane for lane in range(count)]
        high = [lane + count if lane & block else lane + block for lane in range(count)]
        for upper in (row for row in range(count) if not row & block):
            pair = rows[upper], rows[upper + block]
            rows[upper] = pair[0].pick_lanes(low, pair[1])
            rows[upper + block] = pair[0].pick_lanes(high, pair[1])
        block //= 2
    return rows
