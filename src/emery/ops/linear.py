"""Matrix products."""

import numpy as np
from numpy import ndarray

from emery.base.dtypes import NUMBERS
from emery.ir.graph import TensorType, Value
from emery.ir.requirements import Constraints
from emery.ops.checks import check_rank, common_dtype
from emery.ops.special import widened
from emery.ops.table import operator

_INNER_SIZES = "the inner sizes of the two matrices"


def _matmul_type(constraints: Constraints, a: Value, b: Value) -> TensorType:
    check_rank(a, 1)
    check_rank(b, 1)
    constraints.equal(a.shape[-1], b.shape[-min(b.rank, 2)], _INNER_SIZES)
    batch = constraints.broadcast(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.rank > 1 else ()
    return TensorType(common_dtype([a, b], NUMBERS), (*batch, *a.shape[-2:-1], *columns))


@operator("MatMul", _matmul_type)
def matmul(a: ndarray, b: ndarray) -> ndarray:
    return np.matmul(widened(a), widened(b))


def _gemm_type(
    constraints: Constraints,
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
    *rows, left_depth = (*a.shape[:-2], *a.shape[-2:][::-1]) if transA else a.shape
    right_depth, columns = b.shape[::-1] if transB else b.shape
    constraints.equal(left_depth, right_depth, _INNER_SIZES)
    if c:
        constraints.broadcast_to(c.shape, (*rows, columns), "the bias")
    return TensorType(common_dtype([a, b, c], NUMBERS), (*rows, columns))


@operator("Gemm", _gemm_type)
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
    return result + (c if beta == 1 else widened(c) * beta)
