"""What matrix products and convolutions share when their factors are narrower than f32."""

from collections.abc import Callable

import numpy as np

from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F16, F32, I32
from emery.ir.graph import Value
from emery.jit.dot_products import unsigned_offset
from emery.jit.halves import has_f16_conversion
from emery.kernels.factors import WORD_BYTES, Factors
from emery.kernels.panels import word_panels
from emery.kernels.tile import Tile
from emery.plan.epilogue import Epilogue
from emery.plan.steps import Steps
from emery.plan.views import Buffer, View, dense_strides


def factors_for(steps: Steps, left: np.dtype, right: np.dtype) -> Factors:
    is_slow = right == F16 and not has_f16_conversion(steps.target)
    return Factors(left, F32 if is_slow else right)


def stored_panels(steps: Steps, matrices: np.ndarray, tile: Tile, depth_axes: int = 1) -> View:
    weights = matrices.astype(tile.factors.right, copy=False)
    return steps.constant(word_panels(weights, tile.columns, tile.factors.per_word, depth_axes))


def new_with_slack(dtype: np.dtype, shape: Shape) -> View:
    """Dense memory in which the last row too can be read in whole words."""
    slack = WORD_BYTES // dtype.itemsize - 1
    buffer = Buffer(dtype, (dim.product(shape) + slack,) if slack else shape)
    return View(buffer, shape, dense_strides(shape))


def with_slack(steps: Steps, view: View) -> View:
    copy = new_with_slack(view.dtype, view.shape)
    steps.copy(view, copy, "copy")
    return copy


def packed_bytes(steps: Steps, matrices: View, width: int) -> View:
    """Panels of matrices that exist only at run time. The view's strides count words."""
    *batch, depth, columns = matrices.shape
    rows = dim.ceil_divide(depth, WORD_BYTES)
    panels = dim.ceil_divide(columns, width)
    rank = len(batch)
    whole = Buffer(matrices.dtype, (*batch, rows * WORD_BYTES, panels * width)).view
    steps.clear(whole, "fill")
    steps.copy(matrices, whole.cut(-2, 0, depth).cut(-1, 0, columns), "pad")
    parts = View(
        whole.buffer, split := (*batch, rows, WORD_BYTES, panels, width), dense_strides(split)
    )
    words = steps.copied(parts.transposed([*range(rank), *(rank + at for at in (2, 0, 3, 1))]))
    return View(words.buffer, words.shape[:-1], dense_strides(words.shape[:-1]))


def add_offset_back(
    steps: Steps, epilogue: Epilogue, weight_sums: Callable[[], np.ndarray]
) -> None:
    if offset := unsigned_offset(steps.target):
        owed = (weight_sums() * offset).astype(I32)
        epilogue.first("Add", Value("offset", I32, owed.shape, owed))
