"""Helpers that MatMul and convolution share for f16, bf16 and int8 operands."""

from collections.abc import Callable

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, OperandTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F16, F32, I32
from emery.codegen.dot_products import u8_offset
from emery.codegen.half_floats import has_f16_conversion
from emery.ir.graph import Value
from emery.plan.strides import contiguous_strides
from emery.plan.views import Buffer, View


def operand_types_for(builder: PlanBuilder, a: np.dtype, b: np.dtype) -> OperandTypes:
    """The microkernel's types. f16 weights are widened if the target cannot convert them."""
    is_slow = b == F16 and not has_f16_conversion(builder.target)
    return OperandTypes(a, F32 if is_slow else b)


def allocate_with_slack(dtype: np.dtype, shape: Shape) -> View:
    """Allocate contiguous memory in which even the last row can be read in whole words."""
    slack = WORD_BYTES // dtype.itemsize - 1
    buffer = Buffer(dtype, (dim.product(shape) + slack,) if slack else shape)
    return View(buffer, shape, contiguous_strides(shape))


def copy_with_slack(builder: PlanBuilder, view: View) -> View:
    copy = allocate_with_slack(view.dtype, view.shape)
    builder.copy(view, copy, "copy")
    return copy


def pack_int8_b(builder: PlanBuilder, matrices: View, nr: int) -> View:
    """Add the steps that pack int8 matrices at run time. The result's strides count words."""
    *batch, k, n = matrices.shape
    rows = dim.ceil_divide(k, WORD_BYTES)
    panels = dim.ceil_divide(n, nr)
    rank = len(batch)
    padded = Buffer(matrices.dtype, (*batch, rows * WORD_BYTES, panels * nr)).view
    builder.clear(padded, "fill")
    builder.copy(matrices, padded.slice(-2, 0, k).slice(-1, 0, n), "pad")
    split = (*batch, rows, WORD_BYTES, panels, nr)
    parts = View(padded.buffer, split, contiguous_strides(split))
    # From [row][byte][panel][NR] to [panel][row][NR][byte].
    words = builder.materialize(
        parts.transpose([*range(rank), *(rank + axis for axis in (2, 0, 3, 1))])
    )
    return View(words.buffer, words.shape[:-1], contiguous_strides(words.shape[:-1]))


def compensate_u8_shift(
    builder: PlanBuilder, epilogue: Epilogue, weight_sums: Callable[[], np.ndarray]
) -> None:
    """Add back what the sums lose on a target that shifts u8 activations to i8."""
    if shift := u8_offset(builder.target):
        correction = (weight_sums() * shift).astype(I32)
        epilogue.prepend("Add", Value("offset", I32, correction.shape, correction))
