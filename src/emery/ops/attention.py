"""Attention and rotary embeddings, made of products, masks and Softmax."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import BOOL, F32, F64, FLOATS, I64
from emery.base.errors import DimensionMismatchError, ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.checks import check_positive, check_rank, common_dtype, static
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


class Attended(NamedTuple):
    """`stages` are the scores as multiplied, capped, masked, and made into probabilities."""

    result: Term
    stages: list[Term]


def working_dtype(*dtypes: np.dtype | None) -> np.dtype:
    return F64 if any(dtype is not None and dtype == F64 for dtype in dtypes) else F32


def split_heads(x: Term, heads: Size) -> Term:
    """From [batch][length][features] to [batch][heads][length][head size]."""
    check_rank(x.value, 3, 3)
    batch, length, features = x.shape
    return x.reshape(batch, length, heads, features // heads).transpose(0, 2, 1, 3)


def join_heads(x: Term) -> Term:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def after_past(past: Value | None, new: Term) -> Term:
    return new.op_on("Concat", past, new, axis=2) if past else new


def attend(
    query: Term,
    key: Term,
    value: Term,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Term | None = None,
    normalize: Callable[[Term], Term] | None = None,
) -> Attended:
    """All are [batch][heads][length][size]. Neighboring query heads may share a key and value."""
    for x in (query, key, value):
        check_rank(x.value, 4, 4)
    (batch, heads, length, size), (shared, span) = query.shape, key.shape[1:3]
    if bias is not None:
        with query.build.requiring("Attention") as context:
            context.broadcast_to(bias.shape, (batch, heads, length, span), "the mask")

    def grouped(x: Term) -> Term:
        """Heads that share a key and value get an axis of their own."""
        if heads == shared or len(x.shape) < 3:
            return x
        *outer, count, rows, columns = x.shape
        if count == 1:
            return x.reshape(*outer, count, 1, rows, columns)
        return x.op("Expand", [heads, 1, 1]).reshape(*outer, shared, heads // shared, rows, columns)

    def by_head(x: Term) -> Term:
        return x if heads == shared else x.reshape(batch, heads, length, x.shape[-1])

    def repeating(x: Term) -> Term:
        return x if heads == shared else x.op("Unsqueeze", [2])

    product = grouped(query) @ repeating(key.transpose(0, 1, 3, 2))
    if scale is None:
        features = Term(query.build, query.build.size(size)).cast(product.value.dtype)
        scaled = product / features.op("Sqrt")
    else:
        scaled = product * scale
    capped = (scaled / softcap).op("Tanh") * softcap if softcap > 0 else scaled
    masked = capped if bias is None else capped + grouped(bias)
    shares = grouped(normalize(by_head(masked))) if normalize else masked.op("Softmax")
    stages = [by_head(stage) for stage in (scaled, capped, masked, shares)]
    return Attended(by_head(shares @ repeating(value)), stages)


def as_bias(allowed: Term, dtype: np.dtype, forbidden: float = -math.inf) -> Term:
    return allowed.where(allowed.build.constant(0, dtype), forbidden)


def combined(biases: Sequence[Term]) -> Term | None:
    return functools.reduce(operator.add, biases) if biases else None


def distances(build: GraphBuilder, length: Size, span: Size, offset: Term | Size) -> Term:
    """How far each key lies after each query. The first query stands at `offset`."""
    start = offset if isinstance(offset, Term) else build.size(offset)
    return arange(build, span) - (arange(build, length).reshape(length, 1) + start)


def _mask_bias(mask: Term, span: Size, dtype: np.dtype) -> Term:
    """A mask that is too short leaves out the keys beyond it."""
    bias = as_bias(mask, dtype) if mask.value.dtype == BOOL else mask.cast(dtype)
    if not bias.shape or bias.shape[-1] == span:
        return bias
    with mask.build.requiring("Attention") as context:
        context.require_at_least(
            span, bias.shape[-1], "the counts of keys and of the mask's columns"
        )
    return bias.op("Pad", [0, span - bias.shape[-1]], -math.inf, [-1])


@composite("Attention")
def attention(
    build: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: np.dtype | None = None,
) -> list[Value]:
    common_dtype([query, key, past_key], FLOATS)
    check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if not 0 <= qk_matmul_output_mode <= 3:
        raise ModelError(f"qk_matmul_output_mode is {qk_matmul_output_mode}, but must be 0 to 3")
    q, k, v = (Term(build, x) for x in (query, key, value))
    if query.rank == 3:
        if not q_num_heads or not kv_num_heads:
            raise ModelError("inputs of three axes need q_num_heads and kv_num_heads")
        q = split_heads(q, q_num_heads)
        k = split_heads(k, kv_num_heads)
        v = split_heads(v, kv_num_heads)
    for x in (q, k, v):
        check_rank(x.value, 4, 4)
    k, v = after_past(past_key, k), after_past(past_value, v)
    real, length, span = working_dtype(query.dtype, softmax_precision), q.shape[2], k.shape[2]
    biases = [_mask_bias(Term(build, attn_mask), span, real)] if attn_mask else []
    offset: Term | Size = past_key.shape[2] if past_key else 0
    if nonpad_kv_seqlen:
        valid = Term(build, nonpad_kv_seqlen).cast(I64).reshape(q.shape[0], 1, 1, 1)
        biases.append(as_bias(arange(build, span) < valid, real))
        offset = offset if past_key else valid - build.size(length)
    ahead = distances(build, length, span, offset)
    if is_causal or right_window_size >= 0:
        biases.append(as_bias(ahead <= (0 if is_causal else right_window_size), real))
    if left_window_size >= 0:
        biases.append(as_bias(ahead >= -left_window_size, real))
    bias = combined(biases)
    result, stages = attend(
        q.cast(real), k.cast(real), v.cast(real), scale=scale, softcap=softcap, bias=bias
    )
    if bias is not None and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        # A query that may see no key gives zeros, where Softmax alone gives NaN.
        is_blind = (bias.op("ReduceMax", [-1]) if bias.shape else bias).equals(-math.inf)
        result, stages[3] = is_blind.where(0, result), is_blind.where(0, stages[3])
    result = join_heads(result) if query.rank == 3 else result
    scores = stages[qk_matmul_output_mode]
    return [result.cast(query.dtype).value, k.value, v.value, scores.cast(query.dtype).value]


@composite("preview:FlexAttention", Trait.CONTROL)
def flex_attention(
    build: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    *,
    prob_mod: Any = None,
    scale: float | None = None,
    score_mod: Any = None,
    softmax_precision: np.dtype | None = None,
) -> Value:
    real = working_dtype(common_dtype([query, key, value], FLOATS), softmax_precision)
    seen_as = real if softmax_precision is None else softmax_precision

    def modified(x: Term, subgraph: Any) -> Term:
        return Term(build, *subgraph(build, [x.cast(seen_as).value])).cast(real) if subgraph else x

    def normalize(scores: Term) -> Term:
        return modified(modified(scores, score_mod).op("Softmax"), prob_mod)

    q, k, v = (Term(build, x).cast(real) for x in (query, key, value))
    return attend(q, k, v, scale=scale, normalize=normalize).result.cast(query.dtype).value


def rotated(x: Term, cosines: Term, sines: Term, interleaved: int) -> Term:
    """`x` is [batch][heads][length][size]. The others are [batch][length][pairs turned]."""
    (batch, heads, length, size), pairs = x.shape, static(cosines.shape[-1], "the count of angles")
    cosines, sines = (table.op("Unsqueeze", [1]).cast(x.value.dtype) for table in (cosines, sines))
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    halves = x.slice(3, 0, 2 * pairs).reshape(batch, heads, length, *split)
    swapped = halves.op("Slice", [1], [-3], [axis], [-1])
    signs = x.build.constant([-1, 1] if interleaved else [[-1], [1]], x.value.dtype)
    turned = halves * cosines.op("Unsqueeze", [axis]) + swapped * (
        sines.op("Unsqueeze", [axis]) * signs
    )
    turned = turned.reshape(batch, heads, length, 2 * pairs)
    return turned if size == 2 * pairs else turned.op("Concat", x.slice(3, 2 * pairs, size), axis=3)


@composite("RotaryEmbedding")
def rotary_embedding(
    build: GraphBuilder,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    check_rank(x, 3, 4)
    real = working_dtype(common_dtype([x, cos_cache, sin_cache], FLOATS))
    if x.rank == 3 and num_heads < 1:
        raise ModelError("an input of three axes needs num_heads")
    heads = (
        Term(build, x).cast(real)
        if x.rank == 4
        else split_heads(Term(build, x).cast(real), num_heads)
    )
    pairs, tables = (rotary_embedding_dim or heads.shape[3]) // 2, []
    for cache in (cos_cache, sin_cache):
        table = (
            Term(build, cache).op("Gather", position_ids) if position_ids else Term(build, cache)
        )
        if table.value.rank != 3:
            raise DimensionMismatchError(
                f"{cache!r} does not give a row of angles for each position"
            )
        tables.append(table.reshape(*table.shape[:2], pairs))
    result = rotated(heads, tables[0], tables[1], interleaved)
    return (result if x.rank == 4 else join_heads(result)).cast(x.dtype).value
