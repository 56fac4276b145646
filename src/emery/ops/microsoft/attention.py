"""onnxruntime's multi-head attention operators, each with its own layout of QKV and KV cache."""

from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64, INTEGERS
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.attention import (
    append_to_kv_cache,
    attend,
    compute_dtype_for,
    mask_to_bias,
    merge_heads,
    split_heads,
    sum_biases,
)
from emery.ops.checks import (
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    reject_unsupported,
)
from emery.ops.microsoft.kv_cache import check_paired, size_from, take_first
from emery.ops.registry import composite
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers

_DEFAULT_MASK_FILTER_VALUE = -10000.0


def _allowed_keys(mask: Term, batch: Size, kv_len: Size) -> Term:
    """Convert a key padding mask to a Boolean mask that broadcasts over the scores.

    A 2-D or 3-D mask holds flags. A 1-D mask holds each sequence's end. After those may come each
    sequence's start, or 2 * batch + 2 offsets that only kernels for packed sequences need.
    """
    common_dtype([mask.value], INTEGERS)
    check_rank(mask.value, 1, 3)
    build, columns = mask.build, mask.shape[-1]
    if mask.value.rank > 1:
        # One column would shift all of a query's scores alike, which would only cost precision.
        least = dim.minimum(columns - 1, 1) if mask.value.rank == 2 else 1
        flags = mask.op("Unsqueeze", [*range(1, 5 - mask.value.rank)])
        return flags.cast(I64) >= build.size(least)
    keys, limits = arange(build, kv_len), mask.cast(I64)
    if columns == batch:
        return keys < limits.reshape(batch, 1, 1, 1)
    has_more, has_offsets = (dim.minimum(dim.maximum(columns - n * batch, 0), 1) for n in (1, 2))
    with build.requirements_for("microsoft:Attention") as context:
        context.require_equal(
            columns,
            batch + has_more * batch + has_offsets * (batch + 2),
            "the length of a 1-D mask and the next of batch, 2 * batch and 3 * batch + 2",
        )
    ends_and_starts = take_first(limits.op("Pad", [0, batch]), 0, 2 * batch)
    ends, starts = (ends_and_starts.reshape(2, batch, 1, 1, 1).select(i) for i in (0, 1))
    return (keys < ends) & (keys >= starts * build.size(1 - has_offsets))


def _masked_attention(
    query: Term,
    key: Term,
    value: Term,
    past_len: Size,
    mask: Value | None,
    attention_bias: Value | None,
    *,
    mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    **unknown: Any,
) -> tuple[Value, Value]:
    """Attend with a padding mask, a bias and a causal mask. Return the output and masked scores."""
    if unknown:
        raise ModelError(f"it has no attribute {min(unknown)!r}")
    build = query.build
    dtype = common_dtype([query.value, key.value, value.value, attention_bias], FLOATS)
    compute_dtype = compute_dtype_for(dtype)
    batch, heads, q_len, _ = query.shape
    kv_len = key.shape[2]
    with build.requirements_for("microsoft:Attention") as context:
        for x in (key, value):
            check_shape(context, x.value, batch, heads, kv_len, x.shape[3])
    biases = [Term(build, attention_bias).cast(compute_dtype)] if attention_bias else []
    if mask:
        allowed = _allowed_keys(Term(build, mask), batch, kv_len)
        biases.append(mask_to_bias(allowed, compute_dtype, mask_filter_value))
    if unidirectional:
        queries = arange(build, q_len).reshape(q_len, 1)
        last_keys = queries + build.size(past_len)
        if past_len + q_len != kv_len:  # Then too, the last query sees every key.
            last_keys = queries.equals(build.size(q_len - 1)).where(build.size(kv_len), last_keys)
        lowest = float(np.finfo(compute_dtype).min)
        biases.append(mask_to_bias(arange(build, kv_len) <= last_keys, compute_dtype, lowest))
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
    check_rank(packed_qkv.value, 3, 3)
    build = packed_qkv.build
    parts = [*qkv_hidden_sizes] if qkv_hidden_sizes else [packed_qkv.shape[2] // 3] * 3
    if len(parts) != 3:
        raise ModelError(f"qkv_hidden_sizes has {len(parts)} sizes, but needs 3")
    query, key, value = (
        split_heads(part, num_heads) for part in packed_qkv.op_outputs("Split", parts, axis=2)
    )
    if past:
        check_rank(past, 5, 5)
        with build.requirements_for("microsoft:Attention") as context:
            check_shape(context, past, 2, *past.shape[1:])
        key, value = (
            append_to_kv_cache(Term(build, past).select(i).value, x)
            for i, x in enumerate((key, value))
        )
    past_len = past.shape[3] if past else 0
    result, _ = _masked_attention(query, key, value, past_len, mask, attention_bias, **masking)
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
    check_rank(weights, 2, 2)
    projected = (Term(build, x) @ weights).add_optional(bias)
    return packed_attention(projected, mask_index, past, attention_bias, **attributes)


def _split_qkv(
    query: Term, key: Value | None, value: Value | None, bias: Value | None, num_heads: int
) -> list[Term]:
    """Unpack Q, K and V if they are packed, add their bias, and split them into heads."""
    check_positive(num_heads=num_heads)
    build = query.build
    if value and not key:
        raise ModelError("it has a value, but no key")
    qkv = [query, *(Term(build, x) for x in (key, value) if x)]
    if not key and query.value.rank == 3:
        qkv = query.op_outputs("Split", [query.shape[2] // 3] * 3, axis=2)
    elif not value:
        packed, count = qkv.pop(), 3 - len(qkv)  # [batch][sequence][heads][3 or 2][head size]
        check_rank(packed.value, 5, 5)
        with build.requirements_for("microsoft:MultiHeadAttention") as context:
            check_shape(context, packed.value, *packed.shape[:2], num_heads, count, packed.shape[4])
        qkv += (merge_heads(packed.select(i, 3).transpose(0, 2, 1, 3)) for i in range(count))
    check_rank(qkv[0].value, 3, 3)
    heads: list[Term] = []
    end: Size = 0
    for x in qkv:
        check_rank(x.value, 3, 4)
        start, end = end, end + x.shape[-1] * (num_heads if x.value.rank == 4 else 1)
        # 4-D keys and values are already split into heads and include their bias.
        if x.value.rank == 3:
            x = split_heads(x.add_optional(bias and build.slice(bias, 0, start, end)), num_heads)
        heads.append(x)
    with build.requirements_for("microsoft:MultiHeadAttention") as context:
        check_shape(context, bias, end)
    return heads


def _follow_beams(cache: Term, cache_indirection: Term, past_len: Size) -> Term:
    """Take each past position of a KV cache from the beam that `cache_indirection` names."""
    build = cache.build
    check_rank(cache_indirection.value, 3, 3)
    (inputs, beams, columns), (batch, _, kv_len, _) = cache_indirection.shape, cache.shape
    with build.requirements_for("microsoft:MultiHeadAttention") as context:
        context.require_equal(inputs * beams, batch, "cache_indirection's beams and the batch")
        context.require_at_least(columns, kv_len, "the lengths of cache_indirection and the keys")
    is_past = arange(build, kv_len) < build.size(past_len)
    given = take_first(cache_indirection, 2, kv_len).cast(I64)
    chosen = is_past.where(given, arange(build, beams).reshape(beams, 1))
    message = "cache_indirection names beam {}, but there are {}"
    checked = check_range(build, chosen.value, 0, beams - 1, message, beams)
    rows = arange(build, inputs).reshape(inputs, 1, 1) * build.size(beams) + checked
    return cache.op(
        "GatherElements", rows.reshape(batch, 1, kv_len, 1).op("Expand", [*cache.shape])
    )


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
    """With `past_sequence_length`, the past is a buffer of fixed capacity, filled that far."""
    check_paired(past_key=past_key, past_value=past_value)
    q, *new = _split_qkv(Term(build, query), key, value, bias, num_heads)
    pasts = [x for x in (past_key, past_value) if x]
    for past in pasts:
        check_rank(past, 4, 4)
    presents = kv = new
    past_len = pasts[0].shape[2] if pasts else 0
    if pasts and past_sequence_length:
        capacity, (batch, _, new_len, _) = past_len, new[0].shape
        with build.requirements_for("microsoft:MultiHeadAttention") as context:
            context.require_equal(pasts[1].shape[2], capacity, "the lengths of the two pasts")
            context.require_equal(new[1].shape[2], new_len, "the counts of new values and keys")
        message = "past_sequence_length is {}, but the KV cache has room only up to {}"
        room = capacity - new_len
        start = Term(build, check_range(build, past_sequence_length, 0, room, message, room))
        past_len, starts = size_from(start), start.reshape(1).op("Expand", [batch])
        presents = [x.op_on("TensorScatter", p, x, starts) for p, x in zip(pasts, new, strict=True)]
        kv = [take_first(x, 2, past_len + new_len) for x in presents]
        if cache_indirection:
            kv = [_follow_beams(x, Term(build, cache_indirection), past_len) for x in kv]
    elif pasts:
        if cache_indirection:
            raise ModelError("cache_indirection needs past_sequence_length")
        presents = kv = list(map(append_to_kv_cache, pasts, new))
    result, scores = _masked_attention(
        q, kv[0], kv[1], past_len, key_padding_mask, attention_bias, **masking
    )
    return [result, presents[0].value, presents[1].value, scores]


@composite("microsoft:DecoderMaskedMultiHeadAttention")
def decoder_masked_multi_head_attention(
    build: GraphBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _DEFAULT_MASK_FILTER_VALUE,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
) -> list[Value]:
    """MultiHeadAttention for one query. The keys have their plain layout, not that of CUDA."""
    check_rank(query, 3, 3)
    with build.requirements_for("microsoft:DecoderMaskedMultiHeadAttention") as context:
        context.require_equal(query.shape[1], 1, "the counts of its queries and of those it takes")
    if past_key and not (past_present_share_buffer and past_sequence_length):
        raise ModelError("a past needs past_present_share_buffer and past_sequence_length")
    if past_key and beam_width:
        beams = cache_indirection.shape[1] if cache_indirection else 1
        message = "beam_width is {}, but cache_indirection is for {}"
        check_range(build, beam_width, beams, beams, message, beams)
    inputs = [query, key, value, bias, mask_index, attention_bias, past_key, past_value]
    results = build.apply(
        "microsoft:MultiHeadAttention",
        [*inputs, past_sequence_length, cache_indirection],
        {"num_heads": num_heads, "mask_filter_value": mask_filter_value, "scale": scale},
    )
    return results if output_qk else results[:3]
