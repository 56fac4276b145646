"""The Tokenizer operator, which converters emit for scikit-learn's text pipelines."""

from collections.abc import Callable, Iterator, Sequence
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
from emery.ops.tokens import add_marks, compile_simple, simple_pattern, splits_characters


def _tokens_type(
    context: InferenceContext,
    x: Value,
    *,
    mincharnum: int,
    separators: Sequence[str],
    tokenexp: str,
    **_: Any,
) -> TensorType:
    check_rank(x, 1, 2)
    if bool(separators) == bool(tokenexp):
        raise ModelError("it needs either separators or tokenexp")
    if mincharnum > 1 and splits_characters(tokenexp, separators):
        raise ModelError(f"mincharnum is {mincharnum}, but each token is one character")
    for pattern in separators or [tokenexp]:
        compile_regex(pattern)
    return TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))


def _after_character(text: bytes, position: int) -> int:
    """Return the end of the UTF-8 character at `position`, or what is past the end of the text."""
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position += 1
    return position


def _find_matches(pattern: Any, text: bytes, shortest: int) -> Iterator[bytes]:
    """Yield the matches that are long enough. One that is not may overlap the next."""
    start = 0
    while start <= len(text) and (found := pattern.search(text, start)):
        if len(found.group().decode()) >= shortest:
            yield found.group()
            start = found.end()
        else:
            start = _after_character(text, found.start())


def _split_at_matches(pattern: Any, text: bytes) -> Iterator[bytes]:
    """Yield the parts between the matches. An empty match takes the character after it."""
    start = 0
    while start <= len(text) and (found := pattern.search(text, start)):
        yield text[start : found.start()]
        start = found.end() if found.group() else _after_character(text, found.start())
    yield text[start:]


def _general_tokenizer(
    tokenexp: str, separators: Sequence[str], mincharnum: int
) -> Callable[[str], list[str]]:
    # RE2 works on UTF-8, and would encode a str again for each search.
    patterns = [compile_regex(pattern, longest=True) for pattern in separators or [tokenexp]]
    shortest = max(mincharnum, 1)

    def tokenize(text: str) -> list[str]:
        tokens = [text.encode()]
        if tokenexp:
            tokens = list(_find_matches(patterns[0], tokens[0], shortest))
        for pattern in patterns if separators else ():
            tokens = [part for token in tokens for part in _split_at_matches(pattern, token)]
        return [token for token in map(bytes.decode, tokens) if len(token) >= shortest]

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
    return pad_rows(add_marks(rows) if mark and any(rows) else rows, x.shape, pad_value)
