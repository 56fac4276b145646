"""Settle all the sizes of a Resize before its first step, so that a huge one is refused at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dim import Size
from emery.base.dtypes import U8
from emery.base.errors import ExecutionError
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import require_static
from emery.ops.registry import operator
from emery.ops.windows import Integers

MAX_UNROLLED_TAPS = 4  # Those of a cubic filter. More are gathered into an axis of their own.
_TABLE_BYTES_PER_TAP = 16  # A position as a float and as an index, and a weight.


def _check_memory(
    shape: Sequence[int], axes: Sequence[int], sizes: Sequence[int], itemsize: int
) -> None:
    """Check the memory for each axis in turn. `sizes` alternates lengths and counts of taps."""
    resized = list(shape)
    for axis, length, taps in zip(axes, sizes[::2], sizes[1::2], strict=True):
        resized[axis] = length
        copies = taps if taps > MAX_UNROLLED_TAPS else 1
        tables = length * taps * _TABLE_BYTES_PER_TAP
        check_memory_fits(math.prod(resized) * copies * itemsize + tables)


def _carrier_types(context: InferenceContext, sizes: Value, *_: Value, **__: Any) -> list:
    symbols = context.data_dependent_shape(require_static(sizes.size))
    return [TensorType(U8, (0, symbol)) for symbol in symbols]


@operator("ResizeSizes", _carrier_types, Trait.INTERNAL)
def _resize_sizes(
    sizes: ndarray, shape: ndarray, *, axes: Integers, itemsize: int
) -> list[ndarray]:
    """Bind a symbol to each of `sizes`, as the last axis of an empty result."""
    if sizes.min() < 0:
        raise ExecutionError(f"a size is {sizes.min()}, but must not be negative")
    _check_memory(shape.tolist(), axes or (), sizes.tolist(), itemsize)
    return [np.empty((0, size), U8) for size in sizes]


def settle_sizes(
    build: GraphBuilder, x: Value, requested: Sequence[tuple[int, Value, Value]]
) -> list[tuple[Size, Size]]:
    """Return the length and the count of taps of each axis, as sizes.

    `requested` has the axes in the order in which they are resized, each with those two as scalars.
    A plan checks its memory whenever symbols are bound, so one node binds all that depend on data.
    """
    axes = tuple(axis for axis, _, _ in requested)
    scalars = [scalar for _, *pair in requested for scalar in pair]
    sizes: list[Any] = [scalar.sizes and scalar.sizes[0] for scalar in scalars]
    shape: Any = x.shape
    if None in sizes:
        vector = build.op("Concat", *(build.reshape(scalar, [1]) for scalar in scalars), axis=0)
        attributes = {"axes": axes, "itemsize": x.dtype.itemsize}
        carriers = build.apply("ResizeSizes", [vector, [*shape]], attributes)
        sizes = [c.shape[1] if s is None else s for s, c in zip(sizes, carriers, strict=True)]
    elif all(isinstance(size, int) for size in (*sizes, *shape)):
        _check_memory(shape, axes, sizes, x.dtype.itemsize)
    return list(zip(sizes[::2], sizes[1::2], strict=True))
