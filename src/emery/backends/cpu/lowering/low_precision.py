"""What matrix products and convolutions share when their factors are narrower than f32."""

from collections.abc import Callable

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.microkernels.gemm import RegisterTile
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, OperandTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import pack_interleaved_panels
from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F16, F32, I32
from emery.codegen.dot_products import u8_shift
from emery.codegen.half_floats import has_f16_conversion
from emery.ir.graph import Value
from emery.plan.strides import contiguous_strides
from emery.plan.views import Buffer, View


def operand_types_for(builder: PlanBuilder, left: np.dtype, right: np.dtype) -> OperandTypes:
    is_slow = right == F16 and not has_f16_conversion(builder.target)
    return OperandTypes(left, F32 if is_slow else right)


def pack_constant_b(
    builder: PlanBuilder, matrices: np.ndarray, tile: RegisterTile, depth_axes: int = 1
) -> View:
    weights = matrices.astype(tile.types.b, copy=False)
    return builder.constant(
        pack_interleaved_panels(weights, tile.nr, tile.types.k_per_word, depth_axes)
    )


def allocate_with_slack(dtype: np.dtype, shape: Shape) -> View:
    """Dense memory in which the last row too can be read in whole words."""
    slack = WORD_BYTES // dtype.itemsize - 1
    buffer = Buffer(dtype, (dim.product(shape) + slack,) if slack else shape)
    return View(buffer, shape, contiguous_strides(shape))


def copy_with_slack(builder: PlanBuilder, view: View) -> View:
    copy = allocate_with_slack(view.dtype, view.shape)
    builder.copy(view, copy, "copy")
    return copy


def pack_int8_b(builder: PlanBuilder, matrices: View, width: int) -> View:
    """Panels of matrices that exist only at run time. The view's strides count words."""
    *batch, depth, columns = matrices.shape
    rows = dim.ceil_divide(depth, WORD_BYTES)
    panels = dim.ceil_divide(columns, width)
    rank = len(batch)
    whole = Buffer(matrices.dtype, (*batch, rows * WORD_BYTES, panels * width)).view
    builder.clear(whole, "fill")
    builder.copy(matrices, whole.slice(-2, 0, depth).slice(-1, 0, columns), "pad")
    parts = View(
        whole.buffer, split := (*batch, rows, WORD_BYTES, panels, width), contiguous_strides(split)
    )
    words = builder.materialize(parts.transpose([*range(rank), *(rank + at for at in (2, 0, 3, 1))]))
    return View(words.buffer, words.shape[:-1], contiguous_strides(words.shape[:-1]))


def compensate_u8_shift(
    builder: PlanBuilder, epilogue: Epilogue, weight_sums: Callable[[], np.ndarray]
) -> None:
    if offset := u8_shift(builder.target):
        owed = (weight_sums() * offset).astype(I32)
        epilogue.prepend("Add", Value("offset", I32, owed.shape, owed))
