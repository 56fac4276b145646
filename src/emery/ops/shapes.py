"""Operators that read shapes, change them, or make a tensor from one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Shape, Size, product
from emery.base.dtypes import F32, I64, INTEGERS, NUMBERS
from emery.base.errors import ModelError
from emery.base.memory import check_memory_fits
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import PartialTensorType, TensorType, Type
from emery.ops import costs
from emery.ops.checks import (
    common_dtype,
    known_integers,
    partly_known,
    resolve_axes,
    resolve_axis,
    vector_length,
)
from emery.ops.registry import moves_sizes, operator

_RESHAPE = Trait.RESHAPE | Trait.VIEW


@operator(
    "Shape",
    lambda _, x, *, start, end: TensorType(I64, (len(x.shape[start:end]),)),
    propagate=lambda x, *, start, end: np.array(x.shape[start:end], dtype=object),
    cost=costs.nothing,
)
def shape_of(x: ndarray, *, start: int = 0, end: int | None = None) -> ndarray:
    return np.array(x.shape[start:end], I64)


@operator(
    "Size",
    lambda _, x: TensorType(I64, ()),
    propagate=lambda x: np.array(x.size, dtype=object),
    cost=costs.nothing,
)
def size_of(x: ndarray) -> ndarray:
    return np.array(x.size, I64)


@operator("Identity", lambda _, x: x.type, _RESHAPE | Trait.BOXES, lambda x: x.known)
def identity(x: ndarray) -> list[ndarray]:
    return [x]


def _left_over(source: Shape, taken: Sequence[Size]) -> Size:
    """The size that -1 stands for. Equal factors cancel first, so that sums of symbols do too."""
    remaining, divisors = list(source), []
    for size in taken:
        if size in remaining:
            remaining.remove(size)
        else:
            divisors.append(size)
    exact = dim.exact_quotient(product(remaining), product(divisors))
    return dim.floor_divide(product(remaining), product(divisors)) if exact is None else exact


def _reshaped(source: Shape, requested: Sequence[Size], allowzero: int) -> Shape:
    shape = list(requested)
    if shape.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in shape):
        raise ModelError(f"{dim.shape_text(shape)} is not a shape")
    for axis, size in enumerate(shape):
        if size == 0 and not allowzero:
            shape[axis] = source[resolve_axis(axis, len(source))]
    if -1 in shape:
        shape[shape.index(-1)] = _left_over(source, [size for size in shape if size != -1])
    return tuple(shape)


def _require_sizes(context: InferenceContext, shape: Sequence[Size]) -> Shape:
    for size in shape:
        context.require_at_least(size, 0, "a requested size and zero")
    return tuple(shape)


def _is_positive(size: Size | None) -> bool:
    """Or else zero, for a symbolic size, which is taken at its word."""
    return size is not None and size != 0 and dim.bounds(size)[0] >= 0


def _reshape_type(context: InferenceContext, x: Value, shape: Value, allowzero: int) -> Type:
    some, requested = partly_known(shape), shape.sizes
    if some is None:
        return PartialTensorType(x.dtype)
    if requested is None:
        return TensorType(
            x.dtype, context.fill_unknown(n if _is_positive(n) else None for n in some)
        )
    result = _require_sizes(context, _reshaped(x.shape, requested, allowzero))
    what = f"the element counts of {dim.shape_text(x.shape)} and {dim.shape_text(result)}"
    context.require_equal(x.size, product(result), what)
    return TensorType(x.dtype, result)


@operator("Reshape", _reshape_type, _RESHAPE, moves_sizes("Reshape"))
def reshape(x: ndarray, shape: ndarray, *, allowzero: int = 0) -> ndarray:
    result: Any = _reshaped(x.shape, shape.ravel().tolist(), allowzero)
    return x.reshape(result)


def _flattened(shape: Shape, axis: int) -> Any:
    axis = axis if axis == len(shape) else resolve_axis(axis, len(shape))
    return product(shape[:axis]), product(shape[axis:])


@operator("Flatten", lambda _, x, *, axis: TensorType(x.dtype, _flattened(x.shape, axis)), _RESHAPE)
def flatten(x: ndarray, *, axis: int = 1) -> ndarray:
    return x.reshape(_flattened(x.shape, axis))


def _squeeze_type(context: InferenceContext, x: Value, axes: Value | None = None) -> Type:
    if axes is None:
        if any(dim.bounds(n)[0] <= 1 <= dim.bounds(n)[1] for n in x.shape if n != 1):
            return PartialTensorType(x.dtype)
        return TensorType(x.dtype, tuple(size for size in x.shape if size != 1))
    listed, count = known_integers(axes), vector_length(axes)
    if listed is None:
        return PartialTensorType(x.dtype, None if count is None else (None,) * (x.rank - count))
    removed = resolve_axes(listed, x.rank)
    for axis in removed:
        context.require_equal(x.shape[axis], 1, f"the size of axis {axis} and a removable size")
    return TensorType(x.dtype, tuple(s for axis, s in enumerate(x.shape) if axis not in removed))


@operator("Squeeze", _squeeze_type, _RESHAPE, moves_sizes("Squeeze"))
def squeeze(x: ndarray, axes: ndarray | None = None) -> ndarray:
    return np.squeeze(x, None if axes is None else tuple(axes.ravel().tolist()))


def _unsqueeze_type(_: InferenceContext, x: Value, axes: Value) -> Type:
    listed, count = known_integers(axes), vector_length(axes)
    if listed is None:
        return PartialTensorType(x.dtype, None if count is None else (None,) * (x.rank + count))
    rank = x.rank + len(listed)
    added, sizes = resolve_axes(listed, rank), iter(x.shape)
    return TensorType(x.dtype, tuple(1 if axis in added else next(sizes) for axis in range(rank)))


@operator("Unsqueeze", _unsqueeze_type, _RESHAPE, moves_sizes("Unsqueeze"))
def unsqueeze(x: ndarray, axes: ndarray) -> ndarray:
    return np.expand_dims(x, tuple(axes.ravel().tolist()))


def _expand_type(context: InferenceContext, x: Value, shape: Value) -> Type:
    some, requested = partly_known(shape), shape.sizes
    if some is None:
        return PartialTensorType(x.dtype)
    if requested is None:
        rank = max(len(some), x.rank)
        pairs = zip(*([*[1] * (rank - len(s)), *s] for s in (x.shape, some)), strict=True)
        sizes = (None if new is None else dim.broadcast(old or 0, new) for old, new in pairs)
        return PartialTensorType(x.dtype, tuple(sizes))
    target = _require_sizes(context, requested)
    return TensorType(x.dtype, context.broadcast(x.shape, target))


@operator("Expand", _expand_type, Trait.VIEW, moves_sizes("Expand"))
def expand(x: ndarray, shape: ndarray) -> ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel().tolist())))


def _range_type(
    context: InferenceContext, start: Value, limit: Value, delta: Value, **_: np.dtype
) -> TensorType:
    operands = (start, limit, delta)
    dtype = common_dtype(operands, NUMBERS)
    for value in operands:
        context.require_equal(value.size, 1, f"the element counts of {value.name!r} and a scalar")
    if start.array is not None and limit.array is not None and delta.array is not None:
        return TensorType(dtype, (_range_length(start.array, limit.array, delta.array),))
    if dtype not in INTEGERS or not start.sizes or not limit.sizes or not delta.scalar:
        return TensorType(dtype, context.data_dependent_shape(1))
    step = int(delta.scalar)
    span = (limit.sizes[0] - start.sizes[0]) * (1 if step > 0 else -1)
    return TensorType(dtype, (dim.maximum(dim.ceil_divide(span, abs(step)), 0),))


def _range_length(start: ndarray, limit: ndarray, delta: ndarray) -> int:
    if delta.item() == 0:
        raise ValueError("its step is zero")
    if start.dtype in INTEGERS:
        return len(range(start.item(), limit.item(), delta.item()))
    return max(int(np.ceil((limit.item() - start.item()) / delta.item())), 0)


@operator("Range", _range_type)
def arithmetic_range(
    start: ndarray, limit: ndarray, delta: ndarray, *, stash_type: np.dtype = F32
) -> ndarray:
    """Each element is worked out in 64 bits, whatever `stash_type` asks for."""
    length = _range_length(start, limit, delta)
    check_memory_fits(8 * length)
    return start.item() + np.arange(length) * delta.item()
