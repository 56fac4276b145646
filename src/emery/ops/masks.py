"""Trilu, EyeLike and OneHot, decomposed into comparisons of indices."""

import numpy as np

from emery.base.dtypes import I64, NUMBERS
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, check_shape, common_dtype, resolve_axis
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


def _diagonal_offsets(build: GraphBuilder, x: Value) -> Term:
    """Return column index minus row index for each element of the matrices in `x`."""
    rows, columns = x.shape[-2:]
    return arange(build, columns) - arange(build, rows).reshape(rows, 1)


@composite("Trilu")
def trilu(build: GraphBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    check_rank(x, 2)
    diagonals = _diagonal_offsets(build, x)
    edge = build.reshape(build.cast(k, I64), []) if k else 0
    zero = build.constant("" if x.dtype.hasobject else 0, x.dtype)
    return (diagonals >= edge if upper else diagonals <= edge).where(x, zero).value


@composite("EyeLike")
def eye_like(build: GraphBuilder, x: Value, *, dtype: np.dtype | None = None, k: int = 0) -> Value:
    check_rank(x, 2, 2)
    return _diagonal_offsets(build, x).equals(k).cast(x.dtype if dtype is None else dtype).value


@composite("OneHot")
def one_hot(
    build: GraphBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    common_dtype([indices], NUMBERS)
    with build.requirements_for("OneHot") as context:
        check_shape(context, values, 2)
    axis = resolve_axis(axis, indices.rank + 1)
    count = Term(build, depth).cast(I64).reshape()
    index = Term(build, indices).cast(I64).op("Unsqueeze", [axis])
    classes = arange(build, count.value)
    index = (index < 0).where(index + count, index)
    is_hot = index.equals(classes.reshape(*classes.shape, *[1] * (indices.rank - axis)))
    return is_hot.where(Term(build, values).select(1), Term(build, values).select(0)).value
