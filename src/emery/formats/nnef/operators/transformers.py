"""tract's operators for language models."""

import math

from emery.base.dtypes import BOOL, F32
from emery.formats.common import arithmetic
from emery.formats.common.movement import split_evenly
from emery.formats.nnef.operators.registry import converts
from emery.ops.checks import check_choice, check_positive, check_rank, require_static
from emery.ops.terms import Term, arange

_L2_NORM_EPSILON = 1e-6
_EXPERT_ACTIVATIONS = {
    "silu": lambda x: x.op("Swish"),
    "swiglu": lambda x: x.op("Swish"),
    "gelu": lambda x: x.op("Gelu", approximate="tanh"),
    "relu": lambda x: x.op("Relu"),
}


@converts("tract_transformers_sdpa")
def _attention(
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None = None,
    scale: float | None = None,
    datum_type: str = "",
    acc_datum_type: str = "",
    is_causal: bool = False,
) -> Term:
    """Convert scaled dot-product attention, with heads or without. It accumulates in f32.

    The mask is added to the scores. A causal one aligns the last query with the last key.
    """
    check_rank(q.value, 3, 4)
    has_heads, dtype = q.value.rank == 4, q.value.dtype
    mask = mask and mask.cast(dtype).reshape(*[1] * (q.value.rank - mask.value.rank), *mask.shape)
    if not has_heads:
        q, k, v = (x.op("Unsqueeze", [1]) for x in (q, k, v))
        mask = mask and mask.op("Unsqueeze", [1])
    check_rank(k.value, 4, 4)
    queries, keys = q.shape[2], k.shape[2]
    mask = mask and mask.op("Expand", [keys])  # Attention would pad a short mask.
    if is_causal and queries != keys:  # Attention would align the first query with the first key.
        last_keys = arange(q.build, queries).op("Unsqueeze", [1]) + q.build.size(keys - queries)
        is_visible = arange(q.build, keys) <= last_keys
        mask, is_causal = is_visible.where(mask, -math.inf) if mask else is_visible, False
    y = q.op("Attention", k.cast(dtype), v.cast(dtype), mask, scale=scale, is_causal=int(is_causal))
    return y if has_heads else y.op("Squeeze", [1])


@converts("tract_transformers_scaled_masked_softmax")
def _masked_softmax(input: Term, mask: Term, scale: float, post_softmax_mask: bool = False) -> Term:
    if mask.value.dtype != BOOL:
        return (input * scale + mask).op("Softmax")
    probabilities = mask.where(input * scale, -math.inf).op("Softmax")
    return mask.where(probabilities, 0) if post_softmax_mask else probabilities


@converts("tract_transformers_apply_rope")
def _rotary_embedding(input: Term, cos: Term, sin: Term) -> Term:
    first, second = split_evenly(input, -1, 2)
    rotated, dtype = (-second).op("Concat", first, axis=-1), input.value.dtype
    return input * cos.cast(dtype) + rotated * sin.cast(dtype)


@converts("tract_core_clamped_swiglu")
def _clamped_swiglu(gate: Term, up: Term, alpha: float, limit: float) -> Term:
    gate, up = gate.cast(F32).op("Min", limit), up.cast(F32).op("Clip", -limit, limit)
    return (up + 1) * gate * (gate * alpha).op("Sigmoid")


@converts("tract_moe_ffn")
def _mixture_of_experts(
    x: Term,
    wg: Term,
    w1: Term,
    w2: Term,
    w3: Term | None = None,
    wg_bias: Term | None = None,
    w1_bias: Term | None = None,
    w3_bias: Term | None = None,
    w2_bias: Term | None = None,
    *,
    k: int,
    activation: str,
    gate: str,
    act_alpha: float = 1.0,
    act_limit: float | None = None,
    expert_layout: str = "canonical",
) -> Term:
    """Convert a routed feed-forward block. `wg` is the router, and `w3` the up projection."""
    check_choice("activation", activation, list(_EXPERT_ACTIVATIONS))
    check_choice("gate", gate, ("softmax_topk", "softmax_all", "sigmoid", "raw"))
    check_choice("expert_layout", expert_layout, ("canonical", "linear"))
    check_positive(k=k)
    check_rank(x.value, 2, 3)
    tokens = x.cast(F32).reshape(-1, x.shape[-1])
    router = wg.cast(F32).reshape(-1, x.shape[-1]).transpose(1, 0)
    logits = (tokens @ router).add_optional(wg_bias and wg_bias.cast(F32))
    best, experts = logits.op_outputs("TopK", [k])
    if gate == "softmax_all":
        best = logits.op("Softmax").op("GatherElements", experts, axis=1)
    elif gate != "raw":
        best = best.op("Sigmoid" if gate == "sigmoid" else "Softmax")

    def project(rows: Term, weights: Term, bias: Term | None, chosen: Term) -> Term:
        operands = weights.cast(F32), chosen, bias and bias.cast(F32)
        return rows.op("GroupedMatMul", *operands, transB=int(expert_layout == "linear"))

    hidden, up = project(tokens, w1, w1_bias, experts), w3 and project(tokens, w3, w3_bias, experts)
    if up and act_limit is not None:
        hidden = _clamped_swiglu(hidden, up, act_alpha, act_limit)
    else:
        hidden = _EXPERT_ACTIVATIONS[activation](hidden)
        hidden = hidden * up if up else hidden
    count = tokens.shape[0]
    rows, chosen = hidden.reshape(count * k, hidden.shape[-1]), experts.reshape(count * k, 1)
    outputs = project(rows, w2, w2_bias, chosen).reshape(count, k, x.shape[-1])
    total = arithmetic.reduce(outputs * best.op("Unsqueeze", [2]), "ReduceSum", [1], False)
    return total.reshape(*x.shape).cast(x.value.dtype)


@converts("tract_transformers_causal_conv1d_update")
def _causal_convolution(input: Term, weight: Term, initial_state: Term) -> list[Term]:
    """Convert a depthwise convolution with SiLU. Its state has one position more than it needs."""
    check_rank(input.value, 3, 3)
    check_rank(initial_state.value, 3, 3)
    (_, channels, length), taps = input.shape, initial_state.shape[2]
    filters, needed = weight.reshape(channels, 1, taps), initial_state.slice(2, 1, taps)
    y = input.op("CausalConvWithState", filters, None, needed, activation="silu")
    return [y, initial_state.op("Concat", input, axis=2).slice(2, length, length + taps)]


@converts("tract_transformers_gdn_recurrent")
def _gated_delta_rule(
    query: Term, key: Term, value: Term, log_decay: Term, beta: Term, initial_state: Term
) -> list[Term]:
    """Convert Gated DeltaNet's recurrence, whose queries and keys are normalized first."""
    check_rank(query.value, 4, 4)
    check_rank(value.value, 4, 4)
    batch, length, heads, width = value.shape
    key_heads = require_static(query.shape[2])
    check_positive(heads=key_heads)

    def for_each_head(x: Term) -> Term:
        x = x.cast(F32)
        unit = x / (x.op("ReduceSumSquare", [-1]) + _L2_NORM_EPSILON).op("Sqrt")
        return unit.op("Unsqueeze", [3]).op("Expand", [heads // key_heads, width])

    rows = (for_each_head(query), for_each_head(key), value.cast(F32))
    q, k, v = (x.reshape(batch, length, heads * width) for x in rows)
    gates = (x.cast(F32).reshape(batch, length, heads) for x in (log_decay, beta))
    counts = dict.fromkeys(("q_num_heads", "kv_num_heads"), require_static(heads))
    y, state = q.op_outputs("LinearAttention", k, v, initial_state.cast(F32), *gates, **counts)
    return [y.reshape(*value.shape).cast(query.value.dtype), state.cast(initial_state.value.dtype)]
