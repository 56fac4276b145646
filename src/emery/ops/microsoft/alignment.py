"""Operators that align sequences: Whisper's tokens with its frames, or a draft with a source."""

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from emery.base.dtypes import F32, FLOATS, I8, I32, I64, DtypeSet
from emery.base.errors import ExecutionError, ModelError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import check_rank, check_scalar, common_dtype
from emery.ops.registry import operator

# How far back, in rows and columns, each kind of move comes from.
_MOVES = ((1, 1), (1, 0), (0, 1))


def _path_type(context: InferenceContext, x: Value) -> TensorType:
    common_dtype([x], FLOATS)
    check_rank(x, 2, 3)
    if x.rank == 3:
        context.require_equal(x.shape[0], 1, "the count of matrices and one")
    return TensorType(I32, (2, *context.data_dependent_shape(1)))


@operator("microsoft:DynamicTimeWarping", _path_type, cost=costs.unbounded)
def dynamic_time_warping(x: ndarray) -> ndarray:
    """Return the rows and columns of the cheapest path from a matrix's first cell to its last.

    As in Whisper, a cell is entered from its left unless one other move is strictly the cheapest.
    """
    rows, columns = x.shape[-2:]
    if not x.size:
        return np.zeros((2, 0), I32)
    # A border comes before the first row and column. Flattened, an antidiagonal is then a slice.
    totals = np.pad(x.reshape(rows, columns).astype(F32), (1, 0), constant_values=np.inf).ravel()
    totals[0], width, moves = 0, columns + 1, np.zeros(totals.size, I8)
    for diagonal in range(2, rows + columns + 1):
        first = diagonal + max(diagonal - columns, 1) * columns
        end = diagonal + min(diagonal - 1, rows) * columns + 1
        corner, above, left = (
            totals[first - back : end - back : columns] for back in (width + 1, width, 1)
        )
        from_corner = (corner < above) & (corner < left)
        from_above = (above < corner) & (above < left)
        moves[first:end:columns] = move = 2 - 2 * from_corner - from_above
        totals[first:end:columns] += np.choose(move, (corner, above, left))
    path, row, column = [], rows, columns
    while row and column:
        path.append((row - 1, column - 1))
        up, back = _MOVES[moves[row * width + column]]
        row, column = row - up, column - back
    return np.array(path[::-1], I32).T


def _bifurcation_types(
    context: InferenceContext,
    source: Value,
    current: Value,
    match: Value,
    predicted: Value | None = None,
    *,
    max_ngram_size: int,
    min_ngram_size: int,
) -> list[TensorType]:
    if not 0 < min_ngram_size <= max_ngram_size:
        raise ModelError(f"n-grams cannot have sizes from {min_ngram_size} to {max_ngram_size}")
    common_dtype([source, current, match, predicted], DtypeSet("i64"))
    for tokens in filter(None, (source, current, predicted)):
        check_rank(tokens, 1, 1)
    check_scalar(context, match)
    shape = context.data_dependent_shape(1) if predicted else current.shape
    return [TensorType(I64, shape), TensorType(I64, match.shape)]


@operator("microsoft:BifurcationDetector", _bifurcation_types, cost=costs.unbounded)
def bifurcation_detector(
    src_tokens: ndarray,
    cur_tokens: ndarray,
    prev_suffix_match_idx: ndarray,
    pred_tokens: ndarray | None = None,
    *,
    max_ngram_size: int = 3,
    min_ngram_size: int = 1,
) -> list[ndarray]:
    """Take one step of aggressive decoding, which drafts tokens by copying them from the source.

    Append the predictions up to the first that differs from the draft. Also return where the source
    goes on after the result's last n-gram, or -1 if that is not one place.
    """
    tokens, start = cur_tokens, prev_suffix_match_idx.item()
    if pred_tokens is not None:
        if not 0 <= start <= len(src_tokens):
            raise ExecutionError(f"the previous match is at {start}, outside the source")
        draft = src_tokens[start:]
        if len(pred_tokens) != len(draft) + 1:
            raise ExecutionError(f"it needs {len(draft) + 1} predictions, not {len(pred_tokens)}")
        agreed = np.logical_and.accumulate(pred_tokens[:-1] == draft).sum()
        tokens = np.concatenate([tokens, pred_tokens[: agreed + 1]])
    match = -1
    for size in range(min_ngram_size, min(max_ngram_size, len(tokens), len(src_tokens)) + 1):
        is_equal = sliding_window_view(src_tokens, size) == tokens[-size:]
        if not len(ends := np.flatnonzero(is_equal.all(1)) + size):
            break
        match = ends[0] if len(ends) == 1 else -1
        if match == len(src_tokens):
            break
    return [tokens, np.full(prev_suffix_match_idx.shape, match)]
