"""Strides of tensors in memory, counted in elements."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emery.base.dim import Shape, Size


class Access(NamedTuple):
    """How a kernel walks an operand: its stride, in elements, along each axis of the work."""

    dtype: np.dtype
    strides: Shape


def contiguous_strides(shape: Shape, innermost: Size = 1) -> Shape:
    strides = itertools.accumulate(reversed(shape[1:]), operator.mul, initial=innermost)
    return tuple(strides)[::-1] if shape else ()


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The same walk in the fewest axes, though never none."""
    axes: list[tuple[Size, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(operand[axis] for operand in strides)
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            size = axes.pop()[0] * size
        axes.append((size, steps))
    sizes, by_axis = zip(*axes or [(1, (0,) * len(strides))], strict=True)
    return sizes, list(zip(*by_axis, strict=True))
