"""Attention and rotary position embedding (RoPE), decomposed into MatMul, masks and Softmax."""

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
from emery.ops.checks import check_positive, check_rank, common_dtype, require_static
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


class AttentionResult(NamedTuple):
    """The output of attention, and its intermediate scores.

    `scores` holds the scaled QK^T, the same after the softcap, the same after the mask, and the
    attention probabilities. That is the order of ONNX's `qk_matmul_output_mode`.
    """

    output: Term
    scores: list[Term]


def compute_dtype_for(*dtypes: np.dtype | None) -> np.dtype:
    """Return the dtype to compute in: f64 if any of `dtypes` is f64, and otherwise f32."""
    return F64 if any(dtype is not None and dtype == F64 for dtype in dtypes) else F32


def split_heads(x: Term, heads: Size) -> Term:
    """Rearrange [batch][sequence][hidden] as [batch][heads][sequence][head size]."""
    check_rank(x.value, 3, 3)
    batch, seq_len, hidden = x.shape
    return x.reshape(batch, seq_len, heads, hidden // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Term) -> Term:
    """Rearrange [batch][heads][sequence][head size] as [batch][sequence][hidden]."""
    batch, heads, seq_len, head_size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, seq_len, heads * head_size)


def append_to_kv_cache(past: Value | None, new: Term) -> Term:
    """Concatenate the KV cache `past`, if there is one, and the new keys or values."""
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
) -> AttentionResult:
    """Build scaled dot-product attention on tensors of [batch][heads][sequence][head size].

    With fewer KV heads than query heads (GQA), consecutive query heads share a KV head. `bias` is
    an additive mask. `normalize` replaces the Softmax.
    """
    for x in (query, key, value):
        check_rank(x.value, 4, 4)
    batch, heads, q_len, head_size = query.shape
    kv_heads, kv_len = key.shape[1:3]
    if bias is not None:
        with query.build.requirements_for("Attention") as context:
            context.broadcast_to(bias.shape, (batch, heads, q_len, kv_len), "the mask")

    def group_heads(x: Term) -> Term:
        """Split the head axis into [KV heads][query heads per KV head], for GQA."""
        if heads == kv_heads or len(x.shape) < 3:
            return x
        *outer, x_heads, rows, columns = x.shape
        if x_heads == 1:
            return x.reshape(*outer, x_heads, 1, rows, columns)
        return x.op("Expand", [heads, 1, 1]).reshape(
            *outer, kv_heads, heads // kv_heads, rows, columns
        )

    def ungroup_heads(x: Term) -> Term:
        """Undo `group_heads`."""
        return x if heads == kv_heads else x.reshape(batch, heads, q_len, x.shape[-1])

    def add_group_axis(x: Term) -> Term:
        """Give K or V an axis that broadcasts over the query heads of a group."""
        return x if heads == kv_heads else x.op("Unsqueeze", [2])

    qk = group_heads(query) @ add_group_axis(key.transpose(0, 1, 3, 2))
    if scale is None:
        divisor = Term(query.build, query.build.size(head_size)).cast(qk.value.dtype)
        scaled = qk / divisor.op("Sqrt")
    else:
        scaled = qk * scale
    capped = (scaled / softcap).op("Tanh") * softcap if softcap > 0 else scaled
    masked = capped if bias is None else capped + group_heads(bias)
    probabilities = (
        group_heads(normalize(ungroup_heads(masked))) if normalize else masked.op("Softmax")
    )
    scores = [ungroup_heads(x) for x in (scaled, capped, masked, probabilities)]
    return AttentionResult(ungroup_heads(probabilities @ add_group_axis(value)), scores)


def mask_to_bias(allowed: Term, dtype: np.dtype, masked_value: float = -math.inf) -> Term:
    """Convert a Boolean mask to an additive one: 0 where allowed, and otherwise `masked_value`."""
    return allowed.where(allowed.build.constant(0, dtype), masked_value)


def sum_biases(biases: Sequence[Term]) -> Term | None:
    """Add up additive masks. Return None if there are none."""
    return functools.reduce(operator.add, biases) if biases else None


def relative_positions(build: GraphBuilder, q_len: Size, kv_len: Size, offset: Term | Size) -> Term:
    """Return key position minus query position, as [query][key]. The first query is at `offset`.

    A causal mask allows the entries that are at most zero.
    """
    start = offset if isinstance(offset, Term) else build.size(offset)
    return arange(build, kv_len) - (arange(build, q_len).reshape(q_len, 1) + start)


def _attn_mask_bias(mask: Term, kv_len: Size, dtype: np.dtype) -> Term:
    """Convert `attn_mask` to an additive mask. Keys beyond a short mask's end are masked out."""
    bias = mask_to_bias(mask, dtype) if mask.value.dtype == BOOL else mask.cast(dtype)
    if not bias.shape or bias.shape[-1] == kv_len:
        return bias
    with mask.build.requirements_for("Attention") as context:
        context.require_at_least(
            kv_len, bias.shape[-1], "the counts of keys and of the mask's columns"
        )
    return bias.op("Pad", [0, kv_len - bias.shape[-1]], -math.inf, [-1])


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
            raise ModelError("3-D inputs need q_num_heads and kv_num_heads")
        q = split_heads(q, q_num_heads)
        k = split_heads(k, kv_num_heads)
        v = split_heads(v, kv_num_heads)
    for x in (q, k, v):
        check_rank(x.value, 4, 4)
    k, v = append_to_kv_cache(past_key, k), append_to_kv_cache(past_value, v)
    compute_dtype = compute_dtype_for(query.dtype, softmax_precision)
    q_len = q.shape[2]
    kv_len = k.shape[2]
    biases = [_attn_mask_bias(Term(build, attn_mask), kv_len, compute_dtype)] if attn_mask else []
    offset: Term | Size = past_key.shape[2] if past_key else 0
    if nonpad_kv_seqlen:
        valid_lengths = Term(build, nonpad_kv_seqlen).cast(I64).reshape(q.shape[0], 1, 1, 1)
        biases.append(mask_to_bias(arange(build, kv_len) < valid_lengths, compute_dtype))
        offset = offset if past_key else valid_lengths - build.size(q_len)
    relative = relative_positions(build, q_len, kv_len, offset)
    if is_causal or right_window_size >= 0:
        biases.append(
            mask_to_bias(relative <= (0 if is_causal else right_window_size), compute_dtype)
        )
    if left_window_size >= 0:
        biases.append(mask_to_bias(relative >= -left_window_size, compute_dtype))
    bias = sum_biases(biases)
    result, scores = attend(
        q.cast(compute_dtype),
        k.cast(compute_dtype),
        v.cast(compute_dtype),
        scale=scale,
        softcap=softcap,
        bias=bias,
    )
    if bias is not None and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        # A fully masked query gives zeros, where Softmax alone gives NaN.
        is_fully_masked = (bias.op("ReduceMax", [-1]) if bias.shape else bias).equals(-math.inf)
        result, scores[3] = is_fully_masked.where(0, result), is_fully_masked.where(0, scores[3])
    result = merge_heads(result) if query.rank == 3 else result
    qk_output = scores[qk_matmul_output_mode]
    return [result.cast(query.dtype).value, k.value, v.value, qk_output.cast(query.dtype).value]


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
    compute_dtype = compute_dtype_for(common_dtype([query, key, value], FLOATS), softmax_precision)
    mod_dtype = compute_dtype if softmax_precision is None else softmax_precision

    def apply_mod(x: Term, subgraph: Any) -> Term:
        return (
            Term(build, *subgraph(build, [x.cast(mod_dtype).value])).cast(compute_dtype)
            if subgraph
            else x
        )

    def normalize(scores: Term) -> Term:
        return apply_mod(apply_mod(scores, score_mod).op("Softmax"), prob_mod)

    q, k, v = (Term(build, x).cast(compute_dtype) for x in (query, key, value))
    return attend(q, k, v, scale=scale, normalize=normalize).output.cast(query.dtype).value


def apply_rope(x: Term, cos: Term, sin: Term, interleaved: int) -> Term:
    """Apply RoPE to `x`, which is [batch][heads][sequence][head size].

    `cos` and `sin` are [batch][sequence][rotary dim / 2]. Elements beyond the rotary dimension pass
    through unchanged.
    """
    batch, heads, seq_len, head_size = x.shape
    pairs = require_static(cos.shape[-1], "the count of angles")
    with x.build.requirements_for("RotaryEmbedding") as context:
        context.require_at_least(
            head_size, 2 * pairs, "the sizes of a head and of its rotated part"
        )
        context.broadcast_to(cos.shape[:2], (batch, seq_len), "the table of angles")
    cos, sin = (table.op("Unsqueeze", [1]).cast(x.value.dtype) for table in (cos, sin))
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = x.slice(3, 0, 2 * pairs).reshape(batch, heads, seq_len, *split)
    # Reverse the axis of length 2, which swaps the elements of each pair.
    swapped = paired.op("Slice", [1], [-3], [axis], [-1])
    signs = x.build.constant([-1, 1] if interleaved else [[-1], [1]], x.value.dtype)
    result = paired * cos.op("Unsqueeze", [axis]) + swapped * (sin.op("Unsqueeze", [axis]) * signs)
    result = result.reshape(batch, heads, seq_len, 2 * pairs)
    return (
        result
        if head_size == 2 * pairs
        else result.op("Concat", x.slice(3, 2 * pairs, head_size), axis=3)
    )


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
    compute_dtype = compute_dtype_for(common_dtype([x, cos_cache, sin_cache], FLOATS))
    if x.rank == 3 and num_heads < 1:
        raise ModelError("a 3-D input needs num_heads")
    heads = Term(build, x).cast(compute_dtype)
    if x.rank == 3:
        heads = split_heads(heads, num_heads)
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
    result = apply_rope(heads, tables[0], tables[1], interleaved)
    return (result if x.rank == 4 else merge_heads(result)).cast(x.dtype).value
