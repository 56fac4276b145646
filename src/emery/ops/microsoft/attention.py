"""onnxruntime's attention operators, each with its own layout of QKV, masks and KV cache."""

import itertools
from typing import Any

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.attention import (
    append_to_kv_cache,
    apply_rope,
    attend,
    compute_dtype_for,
    mask_to_bias,
    merge_heads,
    relative_positions,
    split_heads,
    sum_biases,
)
from emery.ops.checks import check_positive, check_rank, common_dtype, reject_unsupported
from emery.ops.registry import composite
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers

_DEFAULT_MASK_FILTER_VALUE = -10000.0


def _allowed_keys(mask: Term, batch: Size, kv_len: Size) -> Term:
    """Convert a key padding mask to a Boolean mask that broadcasts over the scores.

    A 2-D or 3-D mask holds flags. A 1-D mask holds each sequence's end, optionally followed by each
    sequence's start.
    """
    check_rank(mask.value, 1, 3)
    if mask.value.rank > 1:
        return (mask > 0).op("Unsqueeze", [*range(1, 5 - mask.value.rank)])
    keys, limits = arange(mask.build, kv_len), mask.cast(I64)
    if mask.shape[0] == batch:
        return keys < limits.reshape(batch, 1, 1, 1)
    # Missing starts default to zero.
    ends_and_starts = limits.op("Pad", [0, 2 * batch - mask.shape[0]]).reshape(2, batch, 1, 1, 1)
    return (keys < ends_and_starts.select(0)) & (keys >= ends_and_starts.select(1))


def _masked_attention(
    query: Term,
    key: Term,
    value: Term,
    mask: Value | None,
    attention_bias: Value | None,
    *,
    mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    """Attend with a padding mask, a bias and a causal mask. Return the output and masked scores."""
    build, dtype = query.build, common_dtype([query.value, attention_bias], FLOATS)
    compute_dtype = compute_dtype_for(dtype)
    batch, _, q_len, _ = query.shape
    kv_len = key.shape[2]
    biases = [Term(build, attention_bias).cast(compute_dtype)] if attention_bias else []
    if mask:
        biases.append(
            mask_to_bias(
                _allowed_keys(Term(build, mask), batch, kv_len), compute_dtype, mask_filter_value
            )
        )
    if unidirectional:
        causal_mask = relative_positions(build, q_len, kv_len, kv_len - q_len) <= 0
        biases.append(mask_to_bias(causal_mask, compute_dtype, float(np.finfo(compute_dtype).min)))
    q, k, v = (x.cast(compute_dtype) for x in (query, key, value))
    result, scores = attend(q, k, v, scale=scale or None, bias=sum_biases(biases))
    return merge_heads(result).cast(dtype).value, scores[2].cast(dtype).value


def packed_attention(
    packed_qkv: Term,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Integers = None,
    rotary_embedding_dim: int = 0,
    **masking: Any,
) -> list[Value]:
    """Attend on a packed QKV projection. `past` holds the K and V caches, stacked on axis 0.

    Return the output, and the present KV cache if K and V have the same shape.
    """
    reject_unsupported(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    check_positive(num_heads=num_heads)
    build = packed_qkv.build
    parts = [*qkv_hidden_sizes] if qkv_hidden_sizes else None
    qkv = build.apply("Split", [packed_qkv.value, parts], {"axis": 2, "num_outputs": 3})
    query, key, value = (split_heads(Term(build, part), num_heads) for part in qkv)
    if past:
        key, value = (
            append_to_kv_cache(Term(build, past).select(i).value, x)
            for i, x in enumerate((key, value))
        )
    result, _ = _masked_attention(query, key, value, mask, attention_bias, **masking)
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
    reject_unsupported(
        past_sequence_length=past_sequence_length, cache_indirection=cache_indirection
    )
    check_positive(num_heads=num_heads)
    qkv = [Term(build, x) for x in (query, key, value) if x]
    if len(qkv) < 3:
        packed = qkv.pop()  # Packed QKV or KV: [batch][sequence][heads][3 or 2][head size]
        check_rank(packed.value, 5, 5)
        qkv += (merge_heads(packed.select(i, 3).transpose(0, 2, 1, 3)) for i in range(3 - len(qkv)))
    heads: list[Term] = []
    start: Size = 0
    for x in qkv:
        # 4-D keys and values are already split into heads and include their bias.
        if x.value.rank == 3:
            end = start + x.shape[2]
            x = split_heads(x.add_optional(bias and build.slice(bias, 0, start, end)), num_heads)
            start = end
        check_rank(x.value, 4, 4)
        heads.append(x)
    keys, values = append_to_kv_cache(past_key, heads[1]), append_to_kv_cache(past_value, heads[2])
    result, scores = _masked_attention(
        heads[0], keys, values, key_padding_mask, attention_bias, **masking
    )
    return [result, keys.value, values.value, scores]


def _gather_rope_caches(position_ids: Term, *caches: Value | None) -> list[Term]:
    """Gather the rows of RoPE's cos and sin caches for the given positions."""
    return [position_ids.op_on("Gather", cache, position_ids) for cache in caches]


def _expand_position_ids(position_ids: Term, seq_len: Size) -> Term:
    """Return 2-D position IDs. A single number is the first position of every sequence."""
    if position_ids.value.rank == 2:
        return position_ids.cast(I64)
    return position_ids.cast(I64).reshape(1, 1) + arange(position_ids.build, seq_len)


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
    heads = Term(build, x).cast(compute_dtype_for(x.dtype))
    if x.rank == 3:
        heads = split_heads(heads, num_heads or x.shape[2] // (2 * cos_cache.shape[1]))
    tables = _gather_rope_caches(
        _expand_position_ids(Term(build, position_ids), heads.shape[2]), cos_cache, sin_cache
    )
    cos, sin = (t.slice(2, 0, rotary_embedding_dim // 2 or cos_cache.shape[1]) for t in tables)
    result = apply_rope(heads, cos, sin, interleaved)
    return (result if x.rank == 4 else merge_heads(result)).cast(x.dtype).value


def _update_kv_cache(past: Value | None, new: Term, starts: Term, positions: Term) -> Term:
    """Return the present KV cache, with each sequence's new entries at its own `starts` offset.

    `positions` enumerates the cache's time axis. Positions after the new entries are zero.
    """
    batch, heads, new_len, _ = new.shape
    build = new.build
    past_len = past.shape[2] if past else 0
    new_index = positions - starts
    is_filled = new_index < build.size(new_len)
    sources = (new_index < 0).where(positions, is_filled.where(new_index + build.size(past_len), 0))
    rows = sources.reshape(batch, 1, *positions.shape, 1).op(
        "Expand", [batch, heads, *positions.shape, 1]
    )
    cache = append_to_kv_cache(past, new).op("GatherND", rows, batch_dims=2)
    return is_filled.reshape(batch, 1, *positions.shape, 1).where(cache, 0)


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
    reject_unsupported(
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        sliding_window_cache=sliding_window_cache,
    )
    if not seqlens_k or not total_sequence_length:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    q, k, v = _split_gqa_heads(build, query, key, value, num_heads, kv_num_heads)
    q, k = (
        x.op("RMSNormalization", norm_weight, epsilon=qk_norm_epsilon) if norm_weight else x
        for x, norm_weight in ((q, q_norm_weight), (k, k_norm_weight))
    )
    batch, q_len = query.shape[:2]
    compute_dtype = compute_dtype_for(common_dtype([query, past_key], FLOATS))
    # `seqlens_k` holds each sequence's total length minus one.
    ends = Term(build, seqlens_k).cast(I64).reshape(batch, 1) + 1
    starts = (ends - build.size(q_len)).op("Max", 0)
    if do_rotary:
        rope_positions = (
            _expand_position_ids(Term(build, position_ids), q_len)
            if position_ids
            else starts + arange(build, q_len)
        )
        cos, sin = _gather_rope_caches(rope_positions, cos_cache, sin_cache)
        q, k = (apply_rope(x, cos, sin, rotary_interleaved) for x in (q, k))
    total_len = Term(build, total_sequence_length).cast(I64).reshape()
    positions = arange(
        build, total_len.op("Max", build.size(past_key.shape[2] if past_key else 0)).value
    )
    k, v = (
        _update_kv_cache(past, x, starts, positions) for past, x in ((past_key, k), (past_value, v))
    )
    kv_len = k.shape[2]
    relative = relative_positions(build, q_len, kv_len, starts.reshape(batch, 1, 1, 1))
    allowed = positions < ends.reshape(batch, 1, 1, 1)
    allowed = allowed & (relative <= 0) if causal else allowed
    allowed = allowed & (relative > -local_window_size) if local_window_size >= 0 else allowed
    bias = mask_to_bias(allowed, compute_dtype, float(np.finfo(compute_dtype).min))
    if attention_bias:
        bias += (
            Term(build, attention_bias)
            .cast(compute_dtype)
            .op("Pad", [0, kv_len - attention_bias.shape[-1]], None, [-1])
        )

    def softmax_with_sink(qk: Term) -> Term:
        """Softmax with an attention sink: an extra score whose probability is discarded."""
        sink = (
            Term(build, head_sink or build.constant([0], compute_dtype))
            .cast(compute_dtype)
            .op("Unsqueeze", [1, 2])
        )
        column = sink.op("Expand", [*qk.shape[:3], 1])
        return qk.op("Concat", column, axis=3).op("Softmax").slice(3, 0, kv_len)

    result, scores = attend(
        q.cast(compute_dtype),
        k.cast(compute_dtype),
        v.cast(compute_dtype),
        scale=scale or None,
        softcap=softcap,
        bias=bias,
        normalize=softmax_with_sink if head_sink or smooth_softmax == 1 else None,
    )
    # `qk_output` 1 asks for the scores before the Softmax, and 2 for the probabilities.
    qk = [scores[qk_output + 1].cast(query.dtype).value] if qk_output in (1, 2) else []
    return [merge_heads(result).cast(query.dtype).value, k.value, v.value, *qk]


def _split_gqa_heads(
    build: GraphBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    heads: int,
    kv_heads: int,
) -> list[Term]:
    """Split GQA's inputs into Q, K and V heads. `query` alone is a packed QKV."""
    check_positive(num_heads=heads, kv_num_heads=kv_heads)
    if key and value:
        return [
            split_heads(Term(build, x), n)
            for x, n in ((query, heads), (key, kv_heads), (value, kv_heads))
        ]
    packed = split_heads(Term(build, query), heads + 2 * kv_heads)
    edges = [0, heads, heads + kv_heads, heads + 2 * kv_heads]
    return [packed.slice(1, start, end) for start, end in itertools.pairwise(edges)]
