"""Operators that choose by comparing positions."""

import numpy as np

from emery.base.dtypes import I64, NUMBERS
from emery.ir.builder import Builder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, check_shape, common_dtype, resolve_axis
from emery.ops.table import composite
from emery.ops.terms import Term, positions


def _diagonals(build: Builder, x: Value) -> Term:
    """How far right of the main diagonal each place of a matrix lies."""
    rows, columns = x.shape[-2:]
    return positions(build, columns) - positions(build, rows).shaped(rows, 1)


@composite("Trilu")
def triangle(build: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    check_rank(x, 2)
    diagonals, edge = _diagonals(build, x), build.reshape(build.cast(k, I64), []) if k else 0
    nothing = build.constant("" if x.dtype.hasobject else 0, x.dtype)
    return (diagonals >= edge if upper else diagonals <= edge).picks(x, nothing).value


@composite("EyeLike")
def eye_like(build: Builder, x: Value, *, dtype: np.dtype | None = None, k: int = 0) -> Value:
    check_rank(x, 2, 2)
    return _diagonals(build, x).equals(k).to(x.dtype if dtype is None else dtype).value


@composite("OneHot")
def one_hot(
    build: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    common_dtype([indices], NUMBERS)
    with build.requiring("OneHot") as constraints:
        check_shape(constraints, values, 2)
    axis, count = resolve_axis(axis, indices.rank + 1), Term(build, depth).to(I64).shaped()
    index = Term(build, indices).to(I64).then("Unsqueeze", [axis])
    classes = positions(build, count.value)
    is_hot = (
        (index < 0)
        .picks(index + count, index)
        .equals(classes.shaped(*classes.shape, *[1] * (indices.rank - axis)))
    )
    return is_hot.picks(Term(build, values).at(1), Term(build, values).at(0)).value
