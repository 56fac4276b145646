"""Operators on strings. Regular expressions are RE2's, which match in linear time."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import BOOL, F32, I64, OBJECT, STRINGS
from emery.base.errors import ExecutionError, ModelError
from emery.base.memory import check_memory_fits
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_choice, check_positive, check_rank, common_dtype
from emery.ops.registry import composite, elementwise, operator
from emery.ops.terms import Term

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def each(function: Callable[[Any], Any], x: ndarray) -> ndarray:
    return np.asarray(np.frompyfunc(function, 1, 1)(x), OBJECT)


def as_text(item: str | bytes) -> str:
    return item.decode() if isinstance(item, bytes) else item


def regular_expression(pattern: str, longest: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ModelError(f"{pattern!r} is not a regular expression: {error}") from None


def padded_rows(rows: Sequence[Sequence[str]], shape: tuple[int, ...], filler: str) -> ndarray:
    counts = np.fromiter(map(len, rows), I64, len(rows))
    check_memory_fits(OBJECT.itemsize * len(rows) * int(counts.max(initial=0)))
    table = np.full((len(rows), counts.max(initial=0)), filler, OBJECT)
    items = np.fromiter(itertools.chain.from_iterable(rows), OBJECT, counts.sum())
    table[np.arange(table.shape[1]) < counts[:, None]] = items
    return table.reshape(*shape, table.shape[1])


@elementwise("StringConcat", STRINGS, cost=costs.on_text)
def string_concat(a: ndarray, b: ndarray) -> ndarray:
    return a + b


def _match_type(_: InferenceContext, x: Value, *, pattern: str) -> TensorType:
    common_dtype([x], STRINGS)
    regular_expression(pattern)
    return TensorType(BOOL, x.shape)


@operator("RegexFullMatch", _match_type, Trait.ELEMENTWISE, cost=costs.on_text)
def regex_full_match(x: ndarray, *, pattern: str = "") -> ndarray:
    return each(regular_expression(pattern).fullmatch, each(as_text, x)).astype(BOOL)


def _split_types(context: InferenceContext, x: Value, **_: Any) -> list[TensorType]:
    parts = TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))
    return [parts, TensorType(I64, x.shape)]


@operator("StringSplit", _split_types, cost=costs.on_text)
def string_split(x: ndarray, *, delimiter: str = "", maxsplit: int = -1) -> list[ndarray]:
    rows = [as_text(item).split(delimiter or None, maxsplit) for item in x.flat]
    return [padded_rows(rows, x.shape, ""), np.reshape(list(map(len, rows)), x.shape)]


def _normalizer_type(
    context: InferenceContext,
    x: Value,
    *,
    case_change_action: str,
    stopwords: Sequence[str],
    **_: Any,
) -> TensorType:
    check_choice("case_change_action", case_change_action, list(_CASES))
    check_rank(x, 1, 2)
    if x.rank == 2 and stopwords:
        context.require_equal(x.shape[0], 1, "the count of rows and the one allowed")
    shape = (*x.shape[:-1], *context.data_dependent_shape(1)) if stopwords else x.shape
    return TensorType(common_dtype([x], STRINGS), shape)


@operator("StringNormalizer", _normalizer_type, cost=costs.on_text)
def string_normalizer(
    x: ndarray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> ndarray:
    """Case follows Unicode, whatever the locale."""
    words, fold = each(as_text, x), _CASES["NONE" if is_case_sensitive else "LOWER"]
    if stopwords:
        dropped = each(set(map(fold, stopwords)).__contains__, each(fold, words)).astype(BOOL)
        words = words[..., ~dropped.ravel()]
        words = words if words.size else np.full((1,) * x.ndim, "", OBJECT)
    return each(_CASES[case_change_action], words)


class Vocabulary:
    """The position of each key. Of keys that repeat, the last counts. NaN finds NaN."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.positions = {key if key == key else "NaN": at for at, key in enumerate(keys)}

    def find(self, x: ndarray) -> ndarray:
        """-1 for what is not a key."""
        items = each(as_text, x) if x.dtype.hasobject else np.where(x == x, x.astype(OBJECT), "NaN")
        return np.asarray(np.frompyfunc(self.positions.get, 2, 1)(items, -1), I64)


@operator("Lookup", lambda _, x, **__: TensorType(I64, x.shape), Trait.INTERNAL)
def _lookup(x: ndarray, *, vocabulary: Vocabulary, must_find: int = 0) -> ndarray:
    found = vocabulary.find(x)
    if must_find and (found < 0).any():
        raise ExecutionError(f"{x[found < 0].tolist()[0]!r} is not one of its categories")
    return found


def _counts_type(_: InferenceContext, tokens: Value, *, width: int, **__: Any) -> TensorType:
    return TensorType(F32, (*tokens.shape[:-1], width))


@operator("CountGrams", _counts_type, Trait.INTERNAL, cost=costs.unforeseeable)
def _count_grams(tokens: ndarray, *, levels: Any, skips: int, shortest: int, width: int) -> ndarray:
    """Walk a trie from every start at once. Each level lists its edges, and their columns."""
    rows = np.atleast_2d(tokens)
    counts, length = np.zeros((len(rows), width), F32), rows.shape[1]
    for step in range(1, min(skips + 1, max(length, 1)) + 1):
        row, at = np.nonzero(rows >= 0)
        node = np.zeros_like(at)
        for depth, (edges, columns) in enumerate(levels, 1):
            wanted = node << 32 | rows[row, at] & 0xFFFFFFFF
            node = np.minimum(np.searchsorted(edges, wanted), len(edges) - 1)
            found = edges[node] == wanted
            # A single token is the same whatever is skipped, so it counts once.
            if depth >= shortest and (depth > 1 or step == 1):
                ends = found & (columns[node] >= 0)
                np.add.at(counts, (row[ends], columns[node[ends]]), 1)
            goes_on = found & (at + step < length)
            row, at, node = row[goes_on], at[goes_on] + step, node[goes_on]
    return counts.reshape(*tokens.shape[:-1], width)


class _Trie(list):
    """Its text names no element, so that two are never taken for one."""

    __repr__ = object.__repr__


def _trie(tokens: ndarray, starts: Sequence[int], columns: ndarray, longest: int) -> _Trie:
    """`starts` says where in `tokens` the grams of each length begin."""
    grams = [part.reshape(-1, size) for size, part in enumerate(np.split(tokens, starts)[1:], 1)]
    if sum(map(len, grams)) != len(columns):
        raise ModelError(f"it has {sum(map(len, grams))} n-grams, but {len(columns)} indexes")
    own_columns = np.split(columns, np.cumsum([len(same) for same in grams]))
    levels, nodes, grams = _Trie(), [np.zeros(len(same), I64) for same in grams], grams[:longest]
    for depth in range(len(grams)):
        steps = [nodes[at] << 32 | grams[at][:, depth] for at in range(depth, len(grams))]
        if not (edges := np.unique(np.concatenate(steps))).size:
            break
        nodes[depth : len(grams)] = [np.searchsorted(edges, step) for step in steps]
        ending = np.full(len(edges), -1)
        ending[nodes[depth]] = own_columns[depth]
        levels.append((edges, ending))
    return levels


@composite("TfIdfVectorizer")
def tf_idf_vectorizer(
    build: GraphBuilder,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    check_positive(min_gram_length=min_gram_length, max_gram_length=max_gram_length)
    check_rank(x, 1, 2)
    common_dtype([x], STRINGS if pool_strings else INDEX_DTYPES)
    pool, columns = np.array(pool_strings or pool_int64s, x.dtype), np.array(ngram_indexes, I64)
    if not columns.size or columns.min() < 0:
        raise ModelError("ngram_indexes must be positions from 0 up")
    vocabulary, width = Vocabulary(pool.tolist()), int(columns.max()) + 1
    levels = _trie(vocabulary.find(pool), ngram_counts, columns, max_gram_length)
    counts = (
        Term(build, x)
        .op("Lookup", vocabulary=vocabulary)
        .op(
            "CountGrams", levels=levels, skips=max_skip_count, shortest=min_gram_length, width=width
        )
    )
    counts = counts.op("Min", 1) if mode == "IDF" else counts
    return (counts * build.constant(weights, F32) if weights and mode != "TF" else counts).value
