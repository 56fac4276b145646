"""Reductions, ArgMax and ArgMin, and cumulative operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, FLOATS, I64, NUMBERS, PRIMITIVE, DtypeSet, highest, lowest
from emery.base.types import PartialTensorType, TensorType, Type
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import (
    INDEX_DTYPES,
    common_dtype,
    known_integers,
    resolve_axes,
    resolve_axis,
    shape_with_size,
    vector_length,
)
from emery.ops.interpolation import interpolate
from emery.ops.normalization import along_axis_type
from emery.ops.registry import operator, propagate_by_evaluation

Reducer = Callable[..., Any]


def _axes_or_all(axis_list: Sequence[int], rank: int, noop_with_empty_axes: int) -> tuple[int, ...]:
    """Resolve a reduction's axes. An empty list means all, unless `noop_with_empty_axes` is set."""
    return resolve_axes(axis_list if axis_list or noop_with_empty_axes else range(rank), rank)


def reduced_axes(x: Value, axes: Value | None, noop_with_empty_axes: int) -> tuple[int, ...] | None:
    """Return the axes that a reduction reduces, or None if they depend on data."""
    axis_list = [] if axes is None or axes.size == 0 else known_integers(axes)
    return None if axis_list is None else _axes_or_all(axis_list, x.rank, noop_with_empty_axes)


def _reduced_type(x: Value, axes: Sequence[int], keepdims: int, dtype: np.dtype) -> TensorType:
    sizes = [(1 if axis in axes else size, axis) for axis, size in enumerate(x.shape)]
    return TensorType(dtype, tuple(size for size, axis in sizes if keepdims or axis not in axes))


def _define_reduction(name: str, reducer: Reducer, dtypes: DtypeSet = NUMBERS) -> None:
    def infer(
        context: InferenceContext,
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int,
    ) -> Type:
        dtype = common_dtype([x], dtypes)
        resolved = reduced_axes(x, axes, noop_with_empty_axes)
        if resolved is not None:
            return _reduced_type(x, resolved, keepdims, dtype)
        removed = vector_length(axes) if axes and not keepdims else 0
        return PartialTensorType(dtype, None if removed is None else (None,) * (x.rank - removed))

    # Products of sizes, as in "flatten all but the batch", stay symbolic.
    @operator(
        name,
        infer,
        Trait.REDUCTION,
        propagate_by_evaluation(name) if name == "ReduceProd" else None,
    )
    def evaluate(
        x: ndarray, axes: ndarray | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> ndarray:
        axis_list = [] if axes is None else axes.ravel().tolist()
        wide = x.astype(F64) if x.dtype in FLOATS else x
        resolved = _axes_or_all(axis_list, x.ndim, noop_with_empty_axes)
        return reducer(wide, axis=resolved, keepdims=bool(keepdims))


def _mean(x: ndarray, *, axis: tuple[int, ...], keepdims: bool) -> ndarray:
    """ONNX leaves the mean of nothing undefined. PyTorch's EmbeddingBag needs it to be 0."""
    count = np.prod([x.shape[a] for a in axis], dtype=float)
    return np.sum(x, axis, F64, keepdims=keepdims) / max(count, 1)


def _log_sum_exp(x: ndarray, *, axis: tuple[int, ...], keepdims: bool) -> ndarray:
    maximum = np.max(x.astype(F64), axis, keepdims=True, initial=-np.inf)
    maximum = np.where(np.isfinite(maximum), maximum, 0)
    result = np.log(np.sum(np.exp(x - maximum), axis, keepdims=True)) + maximum
    return result if keepdims else np.squeeze(result, axis)


_define_reduction("ReduceLogSum", lambda x, **options: np.log(np.sum(x, dtype=F64, **options)))
_define_reduction("ReduceLogSumExp", _log_sum_exp)
_define_reduction("ReduceSum", np.sum)
_define_reduction("ReduceProd", np.prod)
_define_reduction("ReduceMean", _mean)
_define_reduction(
    "ReduceMax", lambda x, **options: np.max(x, initial=lowest(x.dtype), **options), PRIMITIVE
)
_define_reduction(
    "ReduceMin", lambda x, **options: np.min(x, initial=highest(x.dtype), **options), PRIMITIVE
)
_define_reduction("ReduceL1", lambda x, **options: np.sum(np.abs(x), **options))
_define_reduction("ReduceL2", lambda x, **options: np.sqrt(np.sum(x.astype(F64) ** 2, **options)))
_define_reduction("ReduceSumSquare", lambda x, **options: np.sum(x * x, **options))


def _arg_reduction_type(
    context: InferenceContext, x: Value, *, axis: int, keepdims: int, **_: int
) -> TensorType:
    common_dtype([x], NUMBERS)
    axis = resolve_axis(axis, x.rank)
    context.require_at_least(x.shape[axis], 1, f"the size of axis {axis} and the minimum allowed")
    return _reduced_type(x, [axis], keepdims, I64)


def _search(search: Reducer, x: ndarray, axis: int, keepdims: int, selects_last: int) -> ndarray:
    if selects_last:
        return x.shape[axis] - 1 - search(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return search(x, axis, keepdims=bool(keepdims))


def _define_arg_reduction(name: str, search: Reducer) -> None:
    @operator(name, _arg_reduction_type)
    def evaluate(
        x: ndarray, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> ndarray:
        return _search(search, x, axis, keepdims, select_last_index)


_define_arg_reduction("ArgMax", np.argmax)
_define_arg_reduction("ArgMin", np.argmin)


def _fused_arg_reduction_type(
    _: InferenceContext,
    x: Value,
    *taps: Value,
    axis: int,
    keepdims: int,
    interpolated_axis: int,
    **__: int,
) -> TensorType:
    shape = shape_with_size(x, interpolated_axis, taps[0].size) if taps else x.shape
    return _reduced_type(replace(x, shape=shape), [axis % x.rank], keepdims, I64)


@operator("FusedArgReduce", _fused_arg_reduction_type, Trait.INTERNAL)
def _fused_arg_reduction(
    x: ndarray,
    *taps: ndarray,
    axis: int,
    keepdims: int,
    select_last_index: int,
    is_min: int = 0,
    after_softmax: int = 0,
    interpolated_axis: int = 0,
) -> ndarray:
    """ArgMax or ArgMin, after an optional Interpolate and then an optional Softmax."""
    x = interpolate(x, *taps, axis=interpolated_axis) if taps else x
    if after_softmax:  # It keeps the order, unless it turns the whole row into NaN.
        x = np.where(np.isfinite(x.max(axis, keepdims=True)), x, np.nan)
    return _search(np.argmin if is_min else np.argmax, x, axis, keepdims, select_last_index)


def _cumulative_type(_: InferenceContext, x: Value, axis: Value, **__: int) -> TensorType:
    common_dtype([axis], INDEX_DTYPES)
    return TensorType(common_dtype([x], NUMBERS), x.shape)


def _define_cumulative(name: str, combine: np.ufunc) -> None:
    @operator(name, _cumulative_type)
    def evaluate(x: ndarray, axis: ndarray, *, exclusive: int = 0, reverse: int = 0) -> ndarray:
        along = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
        totals = combine.accumulate(along, 0, dtype=F64 if x.dtype in FLOATS else x.dtype)
        if exclusive:
            totals = np.concatenate([np.full_like(totals[:1], combine.identity), totals[:-1]])
        return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis.item())


_define_cumulative("CumSum", np.add)
_define_cumulative("CumProd", np.multiply)


@operator("LogCumSumExp", along_axis_type)
def log_cumulative_sum_exp(x: ndarray, *, axis: int = 0) -> ndarray:
    """Compute `log(cumsum(exp(x)))` without overflow."""
    return np.logaddexp.accumulate(x.astype(F64), axis)
