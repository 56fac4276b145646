"""The Tokenizer operator, which converters emit for scikit-learn's text pipelines."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from emery.base.dtypes import STRINGS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import check_rank, common_dtype
from emery.ops.registry import operator
from emery.ops.text import as_texts, compile_regex, pad_rows
from emery.ops.tokens import add_marks, compile_simple, simple_pattern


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


def _general_tokenizer(
    tokenexp: str, separators: Sequence[str], mincharnum: int
) -> Callable[[str], list[str]]:
    patterns = [compile_regex(pattern, longest=True) for pattern in separators or [tokenexp]]

    def tokenize(text: str) -> list[str]:
        tokens = [found.group() for found in patterns[0].finditer(text)] if tokenexp else [text]
        for pattern in patterns if separators else ():
            tokens = [part for token in tokens for part in _split_at_matches(pattern, token)]
        return [token for token in tokens if len(token) >= max(mincharnum, 1)]

    return tokenize


@operator(
    "microsoft:Tokenizer", _tokens_type, Trait.NO_ARITHMETIC | Trait.FRESH, cost=costs.unbounded
)
def tokenizer(
    x: ndarray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> ndarray:
    tokenize: Callable[[str], list[str]]
    if simple := simple_pattern(tokenexp, tuple(separators), mincharnum):
        tokenize = compile_simple(simple).findall
    else:
        tokenize = _general_tokenizer(tokenexp, separators, mincharnum)
    rows = list(map(tokenize, as_texts(x)))
    return pad_rows(add_marks(rows) if mark else rows, x.shape, pad_value)
