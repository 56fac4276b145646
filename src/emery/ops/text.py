"""String operators. Regular expressions use RE2, which matches in linear time."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import BOOL, F32, I64, OBJECT, STRINGS
from emery.base.errors import ExecutionError, ModelError
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_choice, check_positive, check_rank, common_dtype
from emery.ops.registry import composite, elementwise, operator
from emery.ops.terms import Term

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _map_elements(function: Callable[[Any], Any], x: ndarray) -> ndarray:
    """Apply a Python function to each element, giving an object array."""
    return np.asarray(np.frompyfunc(function, 1, 1)(x), OBJECT)


def as_text(item: str | bytes) -> str:
    return item.decode() if isinstance(item, bytes) else item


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
    counts = np.fromiter(map(len, rows), I64, len(rows))
    check_memory_fits(OBJECT.itemsize * len(rows) * int(counts.max(initial=0)))
    table = np.full((len(rows), counts.max(initial=0)), pad_value, OBJECT)
    items = np.fromiter(itertools.chain.from_iterable(rows), OBJECT, counts.sum())
    table[np.arange(table.shape[1]) < counts[:, None]] = items
    return table.reshape(*shape, table.shape[1])


@elementwise("StringConcat", STRINGS, cost=costs.strings)
def string_concat(a: ndarray, b: ndarray) -> ndarray:
    return a + b


def _match_type(_: InferenceContext, x: Value, *, pattern: str) -> TensorType:
    common_dtype([x], STRINGS)
    compile_regex(pattern)
    return TensorType(BOOL, x.shape)


@operator("RegexFullMatch", _match_type, Trait.ELEMENTWISE, cost=costs.strings)
def regex_full_match(x: ndarray, *, pattern: str = "") -> ndarray:
    return _map_elements(compile_regex(pattern).fullmatch, _map_elements(as_text, x)).astype(BOOL)


def _split_types(context: InferenceContext, x: Value, **_: Any) -> list[TensorType]:
    parts = TensorType(common_dtype([x], STRINGS), (*x.shape, *context.data_dependent_shape(1)))
    return [parts, TensorType(I64, x.shape)]


@operator("StringSplit", _split_types, cost=costs.strings)
def string_split(x: ndarray, *, delimiter: str = "", maxsplit: int = -1) -> list[ndarray]:
    rows = [as_text(item).split(delimiter or None, maxsplit) for item in x.flat]
    return [pad_rows(rows, x.shape, ""), np.reshape(list(map(len, rows)), x.shape)]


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
    words = _map_elements(as_text, x)
    fold = _CASES["NONE" if is_case_sensitive else "LOWER"]
    if stopwords:
        dropped = _map_elements(
            set(map(fold, stopwords)).__contains__, _map_elements(fold, words)
        ).astype(BOOL)
        words = words[..., ~dropped.ravel()]
        words = words if words.size else np.full((1,) * x.ndim, "", OBJECT)
    return _map_elements(_CASES[case_change_action], words)


class Vocabulary:
    """A map from keys to their indices. A repeated key has its last index, and NaN matches NaN."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.positions = {key if key == key else "NaN": i for i, key in enumerate(keys)}

    def find(self, x: ndarray) -> ndarray:
        """Return the index of each element, or -1 where it is not a key."""
        items = (
            _map_elements(as_text, x)
            if x.dtype.hasobject
            else np.where(x == x, x.astype(OBJECT), "NaN")
        )
        return np.asarray(np.frompyfunc(self.positions.get, 2, 1)(items, -1), I64)


@operator("Lookup", lambda _, x, **__: TensorType(I64, x.shape), Trait.INTERNAL)
def _lookup(x: ndarray, *, vocabulary: Vocabulary, must_find: int = 0) -> ndarray:
    """Map each element to its vocabulary index. A missing one is -1, or an error if `must_find`."""
    found = vocabulary.find(x)
    if must_find and (found < 0).any():
        raise ExecutionError(f"{x[found < 0].tolist()[0]!r} is not one of its categories")
    return found


def _count_ngrams_type(_: InferenceContext, tokens: Value, *, width: int, **__: Any) -> TensorType:
    return TensorType(F32, (*tokens.shape[:-1], width))


@operator("CountNGrams", _count_ngrams_type, Trait.INTERNAL, cost=costs.unbounded)
def _count_ngrams(
    tokens: ndarray, *, trie: Any, max_skip_count: int, min_gram_length: int, width: int
) -> ndarray:
    """Count the n-grams in each row, by walking the trie from every start position at once."""
    rows = np.atleast_2d(tokens)
    counts, length = np.zeros((len(rows), width), F32), rows.shape[1]
    for stride in range(1, min(max_skip_count + 1, max(length, 1)) + 1):
        row, position = np.nonzero(rows >= 0)
        node = np.zeros_like(position)
        for depth, (edges, columns) in enumerate(trie, 1):
            wanted = node << 32 | rows[row, position] & 0xFFFFFFFF
            node = np.minimum(np.searchsorted(edges, wanted), len(edges) - 1)
            found = edges[node] == wanted
            # A unigram is the same for every skip distance, so it is counted once.
            if depth >= min_gram_length and (depth > 1 or stride == 1):
                ends = found & (columns[node] >= 0)
                np.add.at(counts, (row[ends], columns[node[ends]]), 1)
            continues = found & (position + stride < length)
            row = row[continues]
            position = position[continues] + stride
            node = node[continues]
    return counts.reshape(*tokens.shape[:-1], width)


class _Trie(list):
    """A trie of n-grams, as a list of (edges, columns) for each depth.

    An edge is `parent << 32 | token`, and the edges are sorted. Its column is the output index of
    the n-gram that ends there, or -1. The repr is by identity, because NumPy abbreviates long
    arrays and two different tries must never look equal.
    """

    __repr__ = object.__repr__


def _build_trie(
    tokens: ndarray, starts: Sequence[int], columns: ndarray, max_gram_length: int
) -> _Trie:
    """Build the trie of TfIdfVectorizer's pool. `starts` has the offset of each n-gram length."""
    grams = [part.reshape(-1, size) for size, part in enumerate(np.split(tokens, starts)[1:], 1)]
    if sum(map(len, grams)) != len(columns):
        raise ModelError(f"it has {sum(map(len, grams))} n-grams, but {len(columns)} indexes")
    columns_by_length = np.split(columns, np.cumsum([len(group) for group in grams]))
    trie = _Trie()
    nodes = [np.zeros(len(group), I64) for group in grams]
    grams = grams[:max_gram_length]
    for depth in range(len(grams)):
        keys = [nodes[i] << 32 | grams[i][:, depth] for i in range(depth, len(grams))]
        if not (edges := np.unique(np.concatenate(keys))).size:
            break
        nodes[depth : len(grams)] = [np.searchsorted(edges, key) for key in keys]
        ending = np.full(len(edges), -1)
        ending[nodes[depth]] = columns_by_length[depth]
        trie.append((edges, ending))
    return trie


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
    trie = _build_trie(vocabulary.find(pool), ngram_counts, columns, max_gram_length)
    counts = (
        Term(build, x)
        .op("Lookup", vocabulary=vocabulary)
        .op(
            "CountNGrams",
            trie=trie,
            max_skip_count=max_skip_count,
            min_gram_length=min_gram_length,
            width=width,
        )
    )
    counts = counts.op("Min", 1) if mode == "IDF" else counts
    return (counts * build.constant(weights, F32) if weights and mode != "TF" else counts).value
