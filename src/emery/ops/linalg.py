"""Linear algebra: MatMul, Gemm, GroupedMatMul and Det."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from emery.base.dim import Shape
from emery.base.dtypes import F64, FLOATS, NUMBERS
from emery.base.errors import ExecutionError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_rank, check_shape, common_dtype
from emery.ops.registry import operator
from emery.ops.special import widen_half

_INNER_SIZES = "the inner sizes of the two matrices"


def matmul_shape(context: InferenceContext, a: Value, b: Value) -> Shape:
    """Return the shape of `a @ b` by NumPy's rules, and require that their K sizes agree."""
    check_rank(a, 1)
    check_rank(b, 1)
    context.require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], _INNER_SIZES)
    batch = context.broadcast(a.shape[:-2], b.shape[:-2])
    n = b.shape[-1:] if b.rank > 1 else ()
    return (*batch, *a.shape[-2:-1], *n)


def _matmul_type(context: InferenceContext, a: Value, b: Value) -> TensorType:
    shape = matmul_shape(context, a, b)
    return TensorType(common_dtype([a, b], NUMBERS), shape)


@operator("MatMul", _matmul_type, cost=costs.matmul)
def matmul(a: ndarray, b: ndarray) -> ndarray:
    return np.matmul(widen_half(a), widen_half(b))


def _gemm_type(
    context: InferenceContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    transA: int,
    transB: int,
    **_: float,
) -> TensorType:
    check_rank(a, 1)
    check_rank(b, 2, 2)
    *m, a_k = (*a.shape[:-2], *a.shape[-2:][::-1]) if transA else a.shape
    b_k, n = b.shape[::-1] if transB else b.shape
    context.require_equal(a_k, b_k, _INNER_SIZES)
    if c:
        context.broadcast_to(c.shape, (*m, n), "the bias")
    return TensorType(common_dtype([a, b, c], NUMBERS), (*m, n))


@operator("Gemm", _gemm_type, cost=costs.matmul)
def gemm(
    a: ndarray,
    b: ndarray,
    c: ndarray | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> ndarray:
    result = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is None or beta == 0:
        return result
    return result + (c if beta == 1 else widen_half(c) * beta)


def grouped_matmul_type(
    context: InferenceContext,
    x: Value,
    weights: Value,
    groups: Value,
    bias: Value | None = None,
    *,
    transB: int,
) -> TensorType:
    check_rank(weights, 3, 3)
    check_rank(groups, 2, 2)
    common_dtype([groups], INDEX_DTYPES)
    k, n = weights.shape[:0:-1] if transB else weights.shape[1:]
    check_shape(context, x, groups.shape[0], k)
    check_shape(context, bias, weights.shape[0], n)
    return TensorType(common_dtype([x, weights, bias], NUMBERS), (*groups.shape, n))


def multiply_by_groups(
    x: ndarray,
    matrix_of: Callable[[int], ndarray],
    count: int,
    n: int,
    group_indices: ndarray,
    bias: ndarray | None,
) -> ndarray:
    """Evaluate a GroupedMatMul of `count` matrices, and ask only for those that are selected."""
    result = np.empty((*group_indices.shape, n), x.dtype)
    for group in np.unique(group_indices):
        if not 0 <= group < count:
            raise ExecutionError(f"index {group} is outside an axis of size {count}")
        chosen = np.nonzero(group_indices == group)
        product = matmul(x[chosen[0]], matrix_of(group))
        result[chosen] = product if bias is None else product + bias[group]
    return result


@operator("GroupedMatMul", grouped_matmul_type, cost=costs.unbounded)
def grouped_matmul(
    x: ndarray,
    weights: ndarray,
    group_indices: ndarray,
    bias: ndarray | None = None,
    *,
    transB: int = 0,
) -> ndarray:
    """Multiply each row of `x` by the matrices that its indices select (mixture of experts)."""
    weights = weights.mT if transB else weights
    count, _, n = weights.shape
    return multiply_by_groups(x, weights.__getitem__, count, n, group_indices, bias)


def _determinant_type(context: InferenceContext, x: Value) -> TensorType:
    check_rank(x, 2)
    context.require_equal(x.shape[-2], x.shape[-1], "the counts of rows and of columns")
    return TensorType(common_dtype([x], FLOATS), x.shape[:-2])


@operator("Det", _determinant_type, cost=costs.unbounded)
def determinant(x: ndarray) -> ndarray:
    return np.linalg.det(x.astype(F64))
