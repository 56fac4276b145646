"""The tokenizer that scikit-learn's text pipelines are converted to."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from emery.base.dtypes import STRINGS
from emery.base.errors import ModelError
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import check_rank, common_dtype
from emery.ops.registry import operator
from emery.ops.text import as_text, padded_rows, regular_expression

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _tokens_type(
    context: InferenceContext, x: Value, *, separators: Sequence[str], tokenexp: str, **_: Any
) -> TensorType:
    check_rank(x, 1, 2)
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    for pattern in separators or [tokenexp]:
        regular_expression(pattern)
    return TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))


def _between(pattern: Any, text: str) -> list[str]:
    edges = [0, *(edge for found in pattern.finditer(text) for edge in found.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


@operator("microsoft:Tokenizer", _tokens_type, cost=costs.unforeseeable)
def tokenizer(
    x: ndarray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> ndarray:
    patterns = [regular_expression(pattern, longest=True) for pattern in separators or [tokenexp]]

    def tokens_of(text: str) -> list[str]:
        tokens = [found.group() for found in patterns[0].finditer(text)] if tokenexp else [text]
        for pattern in patterns if separators else ():
            tokens = [part for token in tokens for part in _between(pattern, token)]
        kept = [token for token in tokens if len(token) >= max(mincharnum, 1)]
        return [_START_OF_TEXT, *kept, _END_OF_TEXT] if mark else kept

    return padded_rows([tokens_of(as_text(item)) for item in x.flat], x.shape, pad_value)
