"""The Tokenizer operator, which converters emit for scikit-learn's text pipelines."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from emery.base.dtypes import STRINGS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import check_rank, common_dtype
from emery.ops.registry import operator
from emery.ops.text import as_text, compile_regex, pad_rows

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _tokens_type(
    context: InferenceContext, x: Value, *, separators: Sequence[str], tokenexp: str, **_: Any
) -> TensorType:
    check_rank(x, 1, 2)
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    for pattern in separators or [tokenexp]:
        compile_regex(pattern)
    return TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))


def _split_at_matches(pattern: Any, text: str) -> list[str]:
    """Split `text` at the matches of `pattern`."""
    edges = [0, *(edge for found in pattern.finditer(text) for edge in found.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


@operator("microsoft:Tokenizer", _tokens_type, cost=costs.unbounded)
def tokenizer(
    x: ndarray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> ndarray:
    patterns = [compile_regex(pattern, longest=True) for pattern in separators or [tokenexp]]

    def tokenize(text: str) -> list[str]:
        tokens = [found.group() for found in patterns[0].finditer(text)] if tokenexp else [text]
        for pattern in patterns if separators else ():
            tokens = [part for token in tokens for part in _split_at_matches(pattern, token)]
        long_enough = [token for token in tokens if len(token) >= max(mincharnum, 1)]
        return [_START_OF_TEXT, *long_enough, _END_OF_TEXT] if mark else long_enough

    return pad_rows([tokenize(as_text(item)) for item in x.flat], x.shape, pad_value)
