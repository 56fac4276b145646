"""The layers of state-space and linear-attention models, whose state has a fixed size."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, FLOATS
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import (
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    require_static,
)
from emery.ops.registry import composite, operator
from emery.ops.terms import Term


@composite("CausalConvWithState")
def causal_conv_with_state(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    check_choice("activation", activation, ("none", "silu", "swish"))
    check_positive(dilation=dilation)
    check_rank(x, 3, 3)
    check_rank(weights, 3, 3)
    batch, _, length = x.shape
    channels = require_static(weights.shape[0], "the count of channels")
    history = (weights.shape[2] - 1) * dilation
    with build.requirements_for("CausalConvWithState") as context:
        check_shape(context, past_state, batch, channels, history)
    past = past_state or build.full(0, x.dtype, (batch, channels, history))
    extended = Term(build, past).op("Concat", x, axis=2)
    # One position of end padding lets a window fit even if the input is empty.
    attributes = {"group": channels, "dilations": [dilation], "pads": [0, 1]}
    result = extended.op("Conv", weights, bias, **attributes).slice(2, 0, length)
    result = result if activation == "none" else result.op("Swish")
    return [result.value, extended.slice(2, length, length + history).value]


def _linear_attention_types(
    context: InferenceContext,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    v_num_heads: int,
    update_rule: str,
    result_count: int,
    **_: Any,
) -> list[TensorType]:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise ModelError(
            f"decay and beta must be given exactly when the rule {update_rule!r} uses them"
        )
    heads = v_num_heads or kv_num_heads
    check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads, v_num_heads=heads)
    if heads % kv_num_heads or max(q_num_heads, heads) % min(q_num_heads, heads):
        raise ModelError("its counts of heads do not divide each other")
    dtype = common_dtype([query, key, value, decay, beta], FLOATS)
    for x in filter(None, (query, key, value, decay, beta)):
        check_rank(x, 3, 3)
        check_shape(context, x, *query.shape[:2], x.shape[2])
    batch, length, hidden = query.shape
    key_size = hidden // q_num_heads
    state_shape = (heads, key_size, value.shape[2] // heads)
    widths = [(query, q_num_heads * key_size), (key, kv_num_heads * key_size)]
    widths.append((value, heads * state_shape[2]))
    if decay:  # One for each head, or for each row of its state.
        widths.append((decay, heads * (decay.shape[2] // heads)))
        context.broadcast_to((decay.shape[2] // heads,), (key_size,), "a head's decay")
    if beta:
        context.broadcast_to(beta.shape[2:], (heads,), "a time step's beta")
    for x, width in widths:
        check_shape(context, x, batch, length, width)
    check_shape(context, past_state, batch, *state_shape)
    state_dtype = common_dtype([past_state or query], FLOATS)
    return [
        TensorType(dtype, (batch, length, max(q_num_heads, heads) * state_shape[2])),
        TensorType(state_dtype, (batch, *state_shape)),
        TensorType(state_dtype, (batch, length, *state_shape)),
    ][: max(result_count, 2)]


@operator("LinearAttention", _linear_attention_types, cost=costs.unbounded)
def linear_attention(
    query: ndarray,
    key: ndarray,
    value: ndarray,
    past_state: ndarray | None = None,
    decay: ndarray | None = None,
    beta: ndarray | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    result_count: int = 2,
) -> list[ndarray]:
    """Run the recurrence one time step at a time, whatever `chunk_size` is.

    Return the output, the final state and, if `result_count` is 3, the state after each time step.
    """
    batch, length, _ = query.shape
    heads = v_num_heads or kv_num_heads

    def split_heads(x: ndarray, x_heads: int) -> ndarray:
        """Rearrange as [batch][time][state heads][rows per state head][head size]."""
        x = x.astype(F32).reshape(batch, length, x_heads, x.shape[2] // x_heads)
        x = np.repeat(x, max(heads // x_heads, 1), 2)
        return x.reshape(batch, length, heads, x.shape[2] // heads, x.shape[3])

    q = split_heads(query, q_num_heads)
    k = split_heads(key, kv_num_heads)
    v = split_heads(value, heads)
    shape = (batch, heads, k.shape[4], v.shape[4])
    state = np.zeros(shape, F32) if past_state is None else past_state.astype(F32)
    decay_factors = None if decay is None else np.exp(split_heads(decay, heads)).mT
    rates = None if beta is None else split_heads(beta, beta.shape[2])
    result = np.empty((*q.shape[:4], v.shape[4]), F32)
    states = np.empty((batch, length if result_count > 2 else 0, *shape[1:]), F32)
    for time in range(length):
        state = state if decay_factors is None else decay_factors[:, time] * state
        update = v[:, time] if rates is None else rates[:, time] * (v[:, time] - k[:, time] @ state)
        state = state + k[:, time].mT * update
        result[:, time] = q[:, time] @ state * (scale or k.shape[4] ** -0.5)
        states[:, time : time + 1] = state[:, None]
    merged = result.reshape(batch, length, max(q_num_heads, heads) * v.shape[4])
    return [merged, state, states][: max(result_count, 2)]
