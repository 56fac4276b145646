"""String operators. Regular expressions use RE2, which matches in linear time."""

import itertools
from collections.abc import Callable, Sequence
from operator import methodcaller, not_
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import BOOL, I64, OBJECT, STRINGS
from emery.base.errors import ModelError
from emery.base.memory import check_memory_fits
from emery.base.strings import are_all_str
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import check_choice, check_rank, common_dtype
from emery.ops.registry import elementwise, operator

CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def as_texts(x: ndarray) -> list[str]:
    """Return the elements of a tensor of strings in a flat list, with any bytes decoded."""
    items = x.ravel().tolist()
    if are_all_str(items):
        return items
    return [item.decode() if isinstance(item, bytes) else item for item in items]


def compile_regex(pattern: str, longest: bool = False) -> Any:
    """Compile a pattern with RE2, or raise ModelError. `longest` prefers the longest match."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ModelError(f"{pattern!r} is not a regular expression: {error}") from None


def pad_rows(rows: Sequence[Sequence[str]], shape: tuple[int, ...], pad_value: str) -> ndarray:
    """Pad lists of strings to the same length, as an array of shape (*shape, longest)."""
    longest = max(map(len, rows)) if rows else 0
    check_memory_fits(2 * OBJECT.itemsize * len(rows) * longest)  # For a list and an array.
    items: list[str] = []
    for row in rows:
        items += row
        items += [pad_value] * (longest - len(row))
    return np.fromiter(items, OBJECT, len(items)).reshape(*shape, longest)


@elementwise("StringConcat", STRINGS, cost=costs.strings)
def string_concat(a: ndarray, b: ndarray) -> ndarray:
    a, b = (np.array(as_texts(x), OBJECT).reshape(x.shape) for x in (a, b))
    return a + b


def _match_type(_: InferenceContext, x: Value, *, pattern: str) -> TensorType:
    common_dtype([x], STRINGS)
    compile_regex(pattern)
    return TensorType(BOOL, x.shape)


@operator("RegexFullMatch", _match_type, Trait.ELEMENTWISE, cost=costs.strings)
def regex_full_match(x: ndarray, *, pattern: str = "") -> ndarray:
    matches = map(compile_regex(pattern).fullmatch, as_texts(x))
    return np.fromiter(map(bool, matches), BOOL, x.size).reshape(x.shape)


def _split_types(context: InferenceContext, x: Value, **_: Any) -> list[TensorType]:
    parts = TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))
    return [parts, TensorType(I64, x.shape)]


@operator("StringSplit", _split_types, cost=costs.strings)
def string_split(x: ndarray, *, delimiter: str = "", maxsplit: int = -1) -> list[ndarray]:
    rows = list(map(methodcaller("split", delimiter or None, maxsplit), as_texts(x)))
    return [pad_rows(rows, x.shape, ""), np.reshape(list(map(len, rows)), x.shape)]


def _normalizer_type(
    context: InferenceContext,
    x: Value,
    *,
    case_change_action: str,
    stopwords: Sequence[str],
    **_: Any,
) -> TensorType:
    check_choice("case_change_action", case_change_action, list(CASES))
    check_rank(x, 1, 2)
    if x.rank == 2 and stopwords:
        context.require_equal(x.shape[0], 1, "the count of rows and the one allowed")
    shape = (*x.shape[:-1], *context.data_dependent_shape(1)) if stopwords else x.shape
    return TensorType(common_dtype([x], STRINGS), shape)


@operator("StringNormalizer", _normalizer_type, cost=costs.strings)
def string_normalizer(
    x: ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> ndarray:
    """Remove stop words and change case, by Unicode's rules whatever the `locale`."""
    words, shape = as_texts(x), x.shape
    if stopwords:
        fold = CASES["NONE" if is_case_sensitive else "LOWER"]
        is_stopword = map(set(map(fold, stopwords)).__contains__, map(fold, words))
        words = list(itertools.compress(words, map(not_, is_stopword))) or [""]
        shape = (*shape[:-1], len(words))
    return np.fromiter(map(CASES[case_change_action], words), OBJECT, len(words)).reshape(shape)
