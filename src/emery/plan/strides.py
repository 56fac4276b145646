"""Strides of tensors in memory, counted in elements."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emery.base.dim import Shape, Size


class Access(NamedTuple):
    """An operand's dtype, and its stride in elements along each axis of a kernel's loops."""

    dtype: np.dtype
    strides: Shape


def contiguous_strides(shape: Shape, innermost: Size = 1) -> Shape:
    """The row-major strides of a shape whose last axis has the stride `innermost`."""
    strides = itertools.accumulate(reversed(shape[1:]), operator.mul, initial=innermost)
    return tuple(strides)[::-1] if shape else ()


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of size 1, and merge neighboring axes wherever every operand's strides allow.

    Returns the new shape, which has at least one axis, and each operand's new strides.
    """
    axes: list[tuple[Size, Shape]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        axis_strides = tuple([operand[axis] for operand in strides])
        if axes and axes[-1][1] == tuple([stride * size for stride in axis_strides]):
            size = axes.pop()[0] * size
        axes.append((size, axis_strides))
    sizes, by_axis = zip(*axes or [(1, (0,) * len(strides))], strict=True)
    return sizes, list(zip(*by_axis, strict=True))
