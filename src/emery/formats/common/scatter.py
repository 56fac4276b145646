"""Operators that write elements into a new tensor: scatters, segment reductions and diagonals."""

import numpy as np

from emery.base import dim
from emery.base.dtypes import FLOATS, I64, NUMBERS
from emery.ops.checks import check_rank, common_dtype
from emery.ops.terms import Term, arange


def scatter_nd(indices: Term, updates: Term, shape: Term) -> Term:
    """Add `updates` to a tensor of zeros."""
    zeros = updates.op_on("Expand", updates.build.constant(0, updates.value.dtype), shape.cast(I64))
    return zeros.op("ScatterND", indices, updates, reduction="add")


def sparse_to_dense(indices: Term, shape: Term, values: Term, default: Term) -> Term:
    tuples = indices if indices.value.rank == 2 else indices.reshape(indices.value.size, 1)
    dense = default.reshape().op("Expand", shape.cast(I64))
    return dense.op("ScatterND", tuples, values.op("Expand", [tuples.shape[0]]))


def reduce_segments(x: Term, ids: Term, count: Term, reduction: str) -> Term:
    """Reduce the rows that have each id, by one of ScatterND's reductions. Skip negative ids."""
    dtype, row_shape = common_dtype([x.value], NUMBERS), x.shape[ids.value.rank :]
    limits = np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    identity = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    # An extra first row takes the skipped ones.
    shape = (count.cast(I64).reshape(1) + 1).op("Concat", [*row_shape], axis=0)
    initial = x.op_on("Expand", x.build.constant(identity, dtype), shape)
    rows = (ids.cast(I64) + 1).op("Max", 0).op("Unsqueeze", [-1])
    reduced = initial.op("ScatterND", rows, x, reduction=reduction)
    return reduced.slice(0, 1, reduced.shape[0])


def sum_sorted_segments(x: Term, ids: Term) -> Term:
    """Sum the rows that have each id. The last id gives the number of segments."""
    count = ids.cast(I64).op("ReduceMax", keepdims=0).op("Max", -1) + 1
    return reduce_segments(x, ids, count, "add")


def set_diagonal(x: Term, diagonal: Term) -> Term:
    """Replace the main diagonal of each matrix."""
    check_rank(x.value, 2)
    *_, rows, columns = x.shape
    padded = diagonal.op("Pad", [0, columns - dim.minimum(rows, columns)], None, [-1])
    is_diagonal = arange(x.build, rows).op("Unsqueeze", [1]).equals(arange(x.build, columns))
    return is_diagonal.where(padded.op("Unsqueeze", [-2]), x)


def diagonal_matrix(diagonal: Term) -> Term:
    check_rank(diagonal.value, 1)
    zeros = diagonal.build.full(0, diagonal.value.dtype, (*diagonal.shape, diagonal.shape[-1]))
    return set_diagonal(Term(diagonal.build, zeros), diagonal)
