"""The reduction of segments of rows, which replaces the loop of an EmbeddingBag."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.errors import ExecutionError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.indexing import check_indices
from emery.ops.registry import OPERATORS, operator


def _segment_type(
    _: InferenceContext, table: Value, starts: Value, *__: Any, **___: Any
) -> TensorType:
    return TensorType(table.dtype, (starts.shape[0], table.shape[1]))


def _positions(start: int, end: int, length: int, clamps: bool) -> ndarray:
    if clamps:
        return np.arange(*slice(start, end).indices(length))
    if start >= end:
        return np.arange(0)
    check_indices(np.array([start, min(end - 1, length)]), length)
    return np.arange(start, end)


@operator("SegmentReduce", _segment_type, Trait.INTERNAL)
def _segment_reduce(
    table: ndarray,
    starts: ndarray,
    ends: ndarray,
    indices: ndarray | None = None,
    weights: ndarray | None = None,
    mask: ndarray | None = None,
    *,
    kind: str,
    clamps: bool,
) -> ndarray:
    """Reduce the rows at the positions from each start to its end, by the operator `kind`.

    The row at position p is `table[indices[p]] * weights[p]`, and is left out unless `mask[p]`.
    With `clamps`, the bounds are those of a Slice. Otherwise each position is that of a Gather.
    """
    results = np.empty((len(starts), table.shape[1]), table.dtype)
    length = len(table if indices is None else indices)
    for result, start, end in zip(results, starts.tolist(), ends.tolist(), strict=True):
        positions = _positions(start, end, length, clamps)
        kept = slice(None) if mask is None else mask[positions]
        chosen = positions[kept]
        rows = table[chosen if indices is None else check_indices(indices[chosen], len(table))]
        if weights is not None:
            factors = weights[_positions(start, end, len(weights), clamps)]
            if len(factors) != len(positions):
                raise ExecutionError(
                    f"a segment has {len(positions)} rows, but {len(factors)} weights"
                )
            rows = rows * factors[kept, None]
        result[:] = OPERATORS[kind].evaluate(rows, np.array([0]), keepdims=0)
    return results
