"""Tokenizing by simple patterns, which a kernel can match, and the operators that feed it."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base import tuning
from emery.base.dtypes import I32, I64, U8
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.lookup import MISSING
from emery.ops.registry import operator
from emery.ops.text import CASES, as_texts, compile_regex

MARKS = ("\x02", "\x03")  # The tokens that may mark the start and the end of a text.
_WORD_BYTES = 8  # The kernel reads a whole word at a token's last byte.
_MAX_REPEATS = 1000  # RE2's limit.

# These sets of characters hold either all of those beyond ASCII, or none.
_ESCAPE = r"\\[dDsSwWfnrtv!-/:-@\[-`{-~ ]"
_CHARACTER_SET = rf"{_ESCAPE}|\[\^?(?:{_ESCAPE}|[^\[\]\\])+\]|[^\\\[\](){{}}|*+?^$]"
_REPEATED_SET = (
    rf"(?P<edge>\\b)?(?P<set>{_CHARACTER_SET})(?P<copies>(?P=set)*)"
    r"(?:(?P<plus>\+)|\{(?P<low>[1-9]\d*)(?P<comma>,(?P<high>[1-9]\d*)?)?\})?(?(edge)\\b)"
)


class SimplePattern(NamedTuple):
    """Tokens that are runs of characters from one set.

    Attributes:
        members: the ASCII characters in the set.
        has_non_ascii: whether all other characters are in it too.
        shortest: the fewest characters in a token.
        longest: the most, or None. A longer run is cut into several tokens.
        is_whole_word: whether a token must be a whole run of ASCII letters, digits and underscores.
    """

    members: str
    has_non_ascii: bool
    shortest: int
    longest: int | None
    is_whole_word: bool


@functools.lru_cache
def compile_simple(pattern: SimplePattern) -> re.Pattern[str]:
    """Compile for Python's own engine, which matches a pattern this simple in linear time."""
    members = re.escape(pattern.members) + "\x80-\U0010ffff" * pattern.has_non_ascii
    edge, counts = r"\b" * pattern.is_whole_word, f"{pattern.shortest},{pattern.longest or ''}"
    return re.compile(f"{edge}[{members}]{{{counts}}}{edge}", re.ASCII)


def _parse(pattern: str) -> SimplePattern | None:
    """Describe a pattern of RE2's that repeats one set of characters, or else return None."""
    parts = re.fullmatch(_REPEATED_SET, pattern) if pattern.isascii() else None
    if not parts:
        return None
    is_member = compile_regex(parts["set"]).fullmatch
    members = "".join(filter(is_member, map(chr, range(128))))
    copies = len(parts["copies"]) // len(parts["set"])
    low = int(parts["low"] or 1)
    high = int(parts["high"] or 0) if parts["plus"] or parts["comma"] else low
    longest = copies + high if high else None
    return SimplePattern(members, bool(is_member("é")), copies + low, longest, bool(parts["edge"]))


def _between(separators: Iterable[str]) -> SimplePattern | None:
    """Describe the text between separators, if each of them is one character or a run."""
    members, has_non_ascii = set(map(chr, range(128))), True
    for separator in map(_parse, separators):
        if not separator or separator.shortest > 1 or separator.is_whole_word:
            return None
        members -= set(separator.members)
        has_non_ascii &= not separator.has_non_ascii
    return SimplePattern("".join(sorted(members)), has_non_ascii, 1, None, False)


def splits_characters(tokenexp: str, separators: Sequence[str]) -> bool:
    """Whether these attributes of a Tokenizer make each character a token, even a newline."""
    return tokenexp == "." or [*separators] == [""]


@functools.lru_cache
def simple_pattern(
    tokenexp: str, separators: tuple[str, ...], mincharnum: int
) -> SimplePattern | None:
    """Describe the tokens of a Tokenizer with these attributes, or return None if it needs RE2."""
    if splits_characters(tokenexp, separators):
        tokenexp = r"[\s\S]"
    pattern = _parse(tokenexp) if tokenexp else _between(separators)
    if not pattern or not pattern.members:
        return None
    has_only_word_characters = re.fullmatch(r"\w+", pattern.members) and not pattern.has_non_ascii
    if pattern.is_whole_word and not has_only_word_characters:
        return None
    shortest = max(pattern.shortest, mincharnum)
    if shortest > (pattern.longest or _MAX_REPEATS):
        return None
    return pattern._replace(shortest=shortest)


def add_marks(rows: Iterable[list[str]]) -> list[list[str]]:
    first, last = (itertools.repeat([mark]) for mark in MARKS)
    return list(map(add, map(add, first, rows), last))


def _encoded_types(context: InferenceContext, x: Value, **_: Any) -> list[TensorType]:
    return [TensorType(U8, context.data_dependent_shape(1)), TensorType(I64, (x.size + 1,))]


@operator("EncodeText", _encoded_types, Trait.INTERNAL | Trait.NO_ARITHMETIC, cost=costs.unbounded)
def _encode_text(x: ndarray, *, case: str) -> list[ndarray]:
    """Change the case of strings, and join them as UTF-8, with padding after the last.

    Also return the offset of each string, and of the padding.
    """
    texts = as_texts(x)
    check_memory_fits(2 * sum(map(len, texts)))  # An array can hold one long string many times.
    parts = list(map(str.encode, map(CASES[case], texts)))
    offsets = list(itertools.accumulate(map(len, parts), initial=0))
    parts.append(bytes(_WORD_BYTES + -(offsets[-1] + _WORD_BYTES) % tuning.TEXT_PADDING_BYTES))
    return [np.frombuffer(b"".join(parts), U8), np.array(offsets, I64)]


def _tokens_types(_: InferenceContext, text: Value, offsets: Value, **__: Any) -> list[TensorType]:
    rows = offsets.size - 1
    return [TensorType(I32, (text.size + len(MARKS) * rows,)), TensorType(I64, (rows, 2))]


@operator("FindTokens", _tokens_types, Trait.INTERNAL, cost=costs.unbounded)
def _find_tokens(
    text: ndarray, offsets: ndarray, *, pattern: tuple, mark: int, vocabulary: dict
) -> list[ndarray]:
    """Tokenize the results of EncodeText by a `SimplePattern`, and look up the tokens.

    Return their indices, and each string's span of those as (start, length). Between the spans are
    gaps with undefined contents, so that no string waits for the count of those before it.
    """
    texts = (text[start:end].tobytes().decode() for start, end in itertools.pairwise(offsets))
    rows = list(map(compile_simple(SimplePattern(*pattern)).findall, texts))
    rows = add_marks(rows) if mark else rows
    starts = offsets[:-1] + len(MARKS) * np.arange(len(rows))
    indices = np.full(len(text) + len(MARKS) * len(rows), MISSING, I32)
    for start, row in zip(starts, rows, strict=True):
        indices[start:][: len(row)] = [vocabulary.get(token, MISSING) for token in row]
    return [indices, np.stack([starts, np.array(list(map(len, rows)), I64)], 1)]
