"""onnxruntime's attention operators, each with its own layout of heads, masks and caches."""

import itertools
from typing import Any

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.attention import (
    after_past,
    as_bias,
    attend,
    combined,
    distances,
    join_heads,
    rotated,
    split_heads,
    working_dtype,
)
from emery.ops.checks import check_positive, check_rank, common_dtype
from emery.ops.registry import composite
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers

_USUAL_FILTER = -10000.0


def refuse(**features: Any) -> None:
    for name, given in features.items():
        if given:
            raise UnsupportedOperatorError(f"{name} is not supported")


def _allowed_keys(mask: Term, batch: Size, span: Size) -> Term:
    """A mask holds flags, or each sequence's end, or all the ends and then all the starts."""
    check_rank(mask.value, 1, 3)
    if mask.value.rank > 1:
        return (mask > 0).op("Unsqueeze", [*range(1, 5 - mask.value.rank)])
    keys, limits = arange(mask.build, span), mask.cast(I64)
    if mask.shape[0] == batch:
        return keys < limits.reshape(batch, 1, 1, 1)
    # Where there are no starts, zeros stand in.
    both = limits.op("Pad", [0, 2 * batch - mask.shape[0]]).reshape(2, batch, 1, 1, 1)
    return (keys < both.select(0)) & (keys >= both.select(1))


def _masked_attention(
    query: Term,
    key: Term,
    value: Term,
    mask: Value | None,
    extra: Value | None,
    *,
    mask_filter_value: float = _USUAL_FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    """The result and the scores."""
    build, dtype = query.build, common_dtype([query.value, extra], FLOATS)
    real, (batch, _, length, _), span = working_dtype(dtype), query.shape, key.shape[2]
    biases = [Term(build, extra).cast(real)] if extra else []
    if mask:
        biases.append(
            as_bias(_allowed_keys(Term(build, mask), batch, span), real, mask_filter_value)
        )
    if unidirectional:
        is_earlier = distances(build, length, span, span - length) <= 0
        biases.append(as_bias(is_earlier, real, float(np.finfo(real).min)))
    q, k, v = (x.cast(real) for x in (query, key, value))
    result, stages = attend(q, k, v, scale=scale or None, bias=combined(biases))
    return join_heads(result).cast(dtype).value, stages[2].cast(dtype).value


def packed_attention(
    projected: Term,
    mask: Value | None,
    past: Value | None,
    extra: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Integers = None,
    rotary_embedding_dim: int = 0,
    **masking: Any,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    check_positive(num_heads=num_heads)
    build, parts = projected.build, [*qkv_hidden_sizes] if qkv_hidden_sizes else None
    thirds = build.apply("Split", [projected.value, parts], {"axis": 2, "num_outputs": 3})
    query, key, value = (split_heads(Term(build, part), num_heads) for part in thirds)
    if past:
        key, value = (
            after_past(Term(build, past).select(at).value, x) for at, x in enumerate((key, value))
        )
    result, _ = _masked_attention(query, key, value, mask, extra, **masking)
    if key.shape != value.shape:
        return [result]
    return [
        result,
        key.op("Unsqueeze", [0]).op("Concat", value.op("Unsqueeze", [0]), axis=0).value,
    ]


@composite("microsoft:Attention")
def attention(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = (Term(build, x) @ weights).add_optional(bias)
    return packed_attention(projected, mask_index, past, attention_bias, **attributes)


@composite("microsoft:MultiHeadAttention")
def multi_head_attention(
    build: GraphBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **masking: Any,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    check_positive(num_heads=num_heads)
    given = [Term(build, x) for x in (query, key, value) if x]
    if len(given) < 3:
        packed = given.pop()  # [batch][length][heads][which][size]
        check_rank(packed.value, 5, 5)
        given += (
            join_heads(packed.select(at, 3).transpose(0, 2, 1, 3)) for at in range(3 - len(given))
        )
    heads: list[Term] = []
    start: Size = 0
    for x in given:
        # Keys and values that come as heads have had their bias already.
        if x.value.rank == 3:
            end = start + x.shape[2]
            x, start = (
                split_heads(x.add_optional(bias and build.slice(bias, 0, start, end)), num_heads),
                end,
            )
        check_rank(x.value, 4, 4)
        heads.append(x)
    keys, values = after_past(past_key, heads[1]), after_past(past_value, heads[2])
    result, scores = _masked_attention(
        heads[0], keys, values, key_padding_mask, attention_bias, **masking
    )
    return [result, keys.value, values.value, scores]


def _angles(position_ids: Term, *caches: Value | None) -> list[Term]:
    return [position_ids.op_on("Gather", cache, position_ids) for cache in caches]


def _consecutive(position_ids: Term, length: Size) -> Term:
    """A single number is the first position of every sequence."""
    if position_ids.value.rank == 2:
        return position_ids.cast(I64)
    return position_ids.cast(I64).reshape(1, 1) + arange(position_ids.build, length)


@composite("microsoft:RotaryEmbedding")
def rotary_embedding(
    build: GraphBuilder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    check_rank(x, 3, 4)
    check_rank(cos_cache, 2, 2)
    heads = Term(build, x).cast(working_dtype(x.dtype))
    if x.rank == 3:
        heads = split_heads(heads, num_heads or x.shape[2] // (2 * cos_cache.shape[1]))
    tables = _angles(_consecutive(Term(build, position_ids), heads.shape[2]), cos_cache, sin_cache)
    cosines, sines = (
        t.slice(2, 0, rotary_embedding_dim // 2 or cos_cache.shape[1]) for t in tables
    )
    result = rotated(heads, cosines, sines, interleaved)
    return (result if x.rank == 4 else join_heads(result)).cast(x.dtype).value


def _written_into_cache(past: Value | None, new: Term, starts: Term, slots: Term) -> Term:
    """In each sequence the new entries follow its own count of past ones. The rest is zero."""
    (batch, heads, length, _), build = new.shape, new.build
    held = past.shape[2] if past else 0
    ahead = slots - starts
    is_filled = ahead < build.size(length)
    sources = (ahead < 0).where(slots, is_filled.where(ahead + build.size(held), 0))
    rows = sources.reshape(batch, 1, *slots.shape, 1).op("Expand", [batch, heads, *slots.shape, 1])
    cache = after_past(past, new).op("GatherND", rows, batch_dims=2)
    return is_filled.reshape(batch, 1, *slots.shape, 1).where(cache, 0)


@composite("microsoft:GroupQueryAttention")
def group_query_attention(
    build: GraphBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    refuse(
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        sliding_window_cache=sliding_window_cache,
    )
    if not seqlens_k or not total_sequence_length:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    q, k, v = _grouped_heads(build, query, key, value, num_heads, kv_num_heads)
    q, k = (
        x.op("RMSNormalization", gain, epsilon=qk_norm_epsilon) if gain else x
        for x, gain in ((q, q_norm_weight), (k, k_norm_weight))
    )
    (batch, length), real = query.shape[:2], working_dtype(common_dtype([query, past_key], FLOATS))
    ends = Term(build, seqlens_k).cast(I64).reshape(batch, 1) + 1
    starts = (ends - build.size(length)).op("Max", 0)
    if do_rotary:
        places = (
            _consecutive(Term(build, position_ids), length)
            if position_ids
            else starts + arange(build, length)
        )
        cosines, sines = _angles(places, cos_cache, sin_cache)
        q, k = (rotated(x, cosines, sines, rotary_interleaved) for x in (q, k))
    total = Term(build, total_sequence_length).cast(I64).reshape()
    slots = arange(build, total.op("Max", build.size(past_key.shape[2] if past_key else 0)).value)
    k, v = (
        _written_into_cache(past, x, starts, slots) for past, x in ((past_key, k), (past_value, v))
    )
    span = k.shape[2]
    ahead = distances(build, length, span, starts.reshape(batch, 1, 1, 1))
    allowed = slots < ends.reshape(batch, 1, 1, 1)
    allowed = allowed & (ahead <= 0) if causal else allowed
    allowed = allowed & (ahead > -local_window_size) if local_window_size >= 0 else allowed
    bias = as_bias(allowed, real, float(np.finfo(real).min))
    if attention_bias:
        bias += (
            Term(build, attention_bias)
            .cast(real)
            .op("Pad", [0, span - attention_bias.shape[-1]], None, [-1])
        )

    def with_sink(scores: Term) -> Term:
        """A sink is one more score, whose share goes to no value."""
        sink = (
            Term(build, head_sink or build.constant([0], real)).cast(real).op("Unsqueeze", [1, 2])
        )
        column = sink.op("Expand", [*scores.shape[:3], 1])
        return scores.op("Concat", column, axis=3).op("Softmax").slice(3, 0, span)

    result, stages = attend(
        q.cast(real),
        k.cast(real),
        v.cast(real),
        scale=scale or None,
        softcap=softcap,
        bias=bias,
        normalize=with_sink if head_sink or smooth_softmax == 1 else None,
    )
    scores = [stages[qk_output + 1].cast(query.dtype).value] if qk_output in (1, 2) else []
    return [join_heads(result).cast(query.dtype).value, k.value, v.value, *scores]


def _grouped_heads(
    build: GraphBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    heads: int,
    shared: int,
) -> list[Term]:
    check_positive(num_heads=heads, kv_num_heads=shared)
    if key and value:
        return [
            split_heads(Term(build, x), n)
            for x, n in ((query, heads), (key, shared), (value, shared))
        ]
    packed = split_heads(Term(build, query), heads + 2 * shared)
    ends = [0, heads, heads + shared, heads + 2 * shared]
    return [packed.slice(1, start, end) for start, end in itertools.pairwise(ends)]
