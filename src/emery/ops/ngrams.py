"""TfIdfVectorizer, and the internal operator that counts and weighs its n-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, I64, STRINGS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_choice, check_positive, check_rank, common_dtype
from emery.ops.lookup import MISSING, lookup, vocabulary_of
from emery.ops.registry import composite, operator
from emery.ops.terms import Term


def _features_type(
    _: InferenceContext,
    tokens: Value,
    edges: Value,
    columns: Value,
    spans: Value | None = None,
    scales: Value | None = None,
    matrix: Value | None = None,
    *,
    width: int,
    **__: Any,
) -> TensorType:
    return TensorType(F32, ((spans or tokens).shape[0], matrix.shape[1] if matrix else width))


@operator("CountNGrams", _features_type, Trait.INTERNAL, cost=costs.unbounded)
def _count_ngrams(
    tokens: ndarray,
    edges: ndarray,
    columns: ndarray,
    spans: ndarray | None = None,
    scales: ndarray | None = None,
    matrix: ndarray | None = None,
    *,
    max_skip_count: int,
    width: int,
    padding: int = MISSING,
    frequency: str = "COUNT",
    norm: str = "NONE",
) -> ndarray:
    """Count the n-grams in each row of tokens, in a row of `width` features.

    `edges` and `columns` are the trie of `_build_trie`. With `spans`, the tokens are as FindTokens
    gives them, and short rows are extended with the token `padding`.

    Most features are zero, so passes merge in what follows. A count becomes at most 1 if
    `frequency` is BINARY, or log(1 + count) if it is LOG. The row is then multiplied by `scales`,
    divided by its L1 or L2 `norm`, and multiplied by `matrix`.
    """
    if spans is not None:
        positions = np.arange(spans[:, 1].max(initial=0))
        padded = tokens.take(spans[:, :1] + positions, mode="clip")
        tokens = np.where(positions < spans[:, 1:], padded, padding)
    features = _walk_trie(tokens.astype(I64), edges, columns, max_skip_count, width)
    if frequency != "COUNT":
        features = np.minimum(features, 1) if frequency == "BINARY" else np.log(features + 1)
    if scales is not None:
        features *= scales
    if norm != "NONE":
        norms = np.linalg.norm(features.astype(F64), 1 if norm == "L1" else 2, 1, keepdims=True)
        features /= np.where(norms == 0, 1, norms)
    return features if matrix is None else features @ matrix


def _walk_trie(
    rows: ndarray, edges: ndarray, columns: ndarray, max_skip_count: int, width: int
) -> ndarray:
    """Count the n-grams in each row, by walking the trie from every start position at once."""
    counts, length = np.zeros((len(rows), width), F32), rows.shape[1]

    def count(row: ndarray, node: ndarray) -> None:
        ends = columns[node] >= 0
        np.add.at(counts, (row[ends], columns[node[ends]]), 1)

    start_rows, starts = np.nonzero(rows >= 0)
    count(start_rows, rows[start_rows, starts])
    for stride in range(1, min(max_skip_count + 2, length)) if edges.size else ():
        row, position, node = start_rows, starts, rows[start_rows, starts]
        while (continues := position + stride < length).any():
            row, position = row[continues], position[continues] + stride
            wanted = node[continues] << 32 | rows[row, position] & 0xFFFFFFFF
            edge = np.minimum(np.searchsorted(edges, wanted), len(edges) - 1)
            found = edges[edge] == wanted
            row, position, node = (
                row[found],
                position[found],
                edge[found] + len(columns) - len(edges),
            )
            count(row, node)
    return counts


def _build_trie(
    tokens: ndarray, starts: Sequence[int], indexes: ndarray, lengths: range
) -> tuple[ndarray, ndarray]:
    """Build the trie of a pool's n-grams that have these lengths, as (edges, columns).

    `starts` has the offset in `tokens` of each n-gram length. The trie's first nodes are the tokens
    themselves, and then comes one for each edge. An edge is `parent << 32 | token`, and the edges
    are sorted. A node's column is the output index of the n-gram that ends there, or -1.
    """
    grams = [part.reshape(-1, size) for size, part in enumerate(np.split(tokens, starts)[1:], 1)]
    if sum(map(len, grams)) != len(indexes):
        raise ModelError(f"it has {sum(map(len, grams))} n-grams, but {len(indexes)} indexes")
    indexes_by_length = np.split(indexes, np.cumsum([len(group) for group in grams]))
    grams = grams[: lengths.stop - 1]
    nodes = [group[:, 0] for group in grams]
    edges, columns = np.empty(0, I64), np.full(len(tokens), MISSING, I64)
    for depth in range(len(grams)):
        if depth:
            keys = [nodes[i] << 32 | grams[i][:, depth] for i in range(depth, len(grams))]
            if not (added := np.unique(np.concatenate(keys))).size:
                break
            nodes[depth:] = [np.searchsorted(added, key) + len(columns) for key in keys]
            edges = np.append(edges, added)
            columns = np.append(columns, np.full(len(added), MISSING))
        if depth + 1 in lengths:
            columns[nodes[depth]] = indexes_by_length[depth]
    return edges, columns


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
    pool, indexes = np.array(pool_strings or pool_int64s, x.dtype), np.array(ngram_indexes, I64)
    if not indexes.size or indexes.min() < 0:
        raise ModelError("ngram_indexes must be positions from 0 up")
    if max_skip_count < 0:
        raise ModelError("max_skip_count must not be negative")
    vocabulary, width = vocabulary_of(dict.fromkeys(pool.tolist())), int(indexes.max()) + 1
    lengths = range(min_gram_length, max_gram_length + 1)
    trie = _build_trie(lookup(pool, vocabulary=vocabulary), ngram_counts, indexes, lengths)
    rows = Term(build, x) if x.rank == 2 else Term(build, x).reshape(1, *x.shape)
    features = rows.op("Lookup", vocabulary=vocabulary).op(
        "CountNGrams",
        *map(build.constant, trie),
        max_skip_count=max_skip_count,
        width=width,
        frequency="BINARY" if mode == "IDF" else "COUNT",
    )
    if weights and mode != "TF":
        features *= build.constant(weights, F32)
    return (features if x.rank == 2 else features.select(0)).value
