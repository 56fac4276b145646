"""onnxruntime's linear attention and its gates, in terms of ONNX's LinearAttention."""

from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, FLOATS, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import (
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    reject_unsupported,
    require_static,
)
from emery.ops.microsoft.kv_cache import check_paired, size_from
from emery.ops.microsoft.packed_sequences import PackedSequences, check_capture, keep_steps
from emery.ops.registry import composite
from emery.ops.terms import Term

_GATED_DELTA_NET = "microsoft:GatedDeltaNet"


@composite("microsoft:LinearAttention")
def linear_attention(
    build: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """Unlike ONNX's, it may have fewer keys than `kv_num_heads`, and gates that go unused."""
    reject_unsupported(state_window=state_window)
    check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    for x in (query, key):
        check_rank(x, 3, 3)
    key_heads = key.shape[2] * q_num_heads // query.shape[2]
    gates = [decay if "gated" in update_rule else None, beta if "delta" in update_rule else None]
    attributes = {
        "q_num_heads": q_num_heads,
        "kv_num_heads": key_heads if isinstance(key_heads, int) else kv_num_heads,
        "v_num_heads": kv_num_heads,
        "scale": scale,
        "update_rule": update_rule,
    }
    return build.apply("LinearAttention", [query, key, value, past_state, *gates], attributes)


@composite("microsoft:LinearAttentionGate")
def linear_attention_gate(
    build: GraphBuilder, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> list[Value]:
    """Return LinearAttention's decay and, if `b` is given, its beta."""
    dtype = common_dtype([a, b], FLOATS)
    check_rank(a, 1)
    with build.requirements_for("microsoft:LinearAttentionGate") as context:
        check_shape(context, b, *a.shape)
    bias, factor = (Term(build, x).reshape(a.shape[-1]) for x in (dt_bias, decay_scale))
    gates = [(Term(build, a).cast(F32) + bias).op("Softplus") * factor]
    gates += [Term(build, b).cast(F32).op("Sigmoid")] if b else []
    return [gate.cast(dtype).value for gate in gates]


class _Steps(NamedTuple):
    """The inputs of the recurrence in f32, each as [sequence][step][head][...]."""

    query: Term
    key: Term
    value: Term
    decay: Term | None
    beta: Term | None

    def run(self, state: Term, update_rule: str, scale: float, result_count: int) -> list[Term]:
        """Apply LinearAttention to a state of [sequence][head][key size][value size]."""
        q, k, v, *gates = (x and x.reshape(*x.shape[:2], dim.product(x.shape[2:])) for x in self)
        key_heads, heads = (require_static(x.shape[2], "a count of heads") for x in self[1:3] if x)
        assert q
        return q.op_outputs(
            "LinearAttention",
            *(k, v, state, *gates),
            q_num_heads=key_heads,
            kv_num_heads=key_heads,
            v_num_heads=heads,
            scale=scale,
            update_rule=update_rule,
            result_count=result_count,
        )

    def transitions(self, state: Term, update_rule: str) -> list[Term]:
        """Return the decay factors, keys and deltas by which each step changes the state."""
        build, (batch, steps, heads, _) = state.build, self.value.shape
        decay = self.decay or Term(build, build.full(0, F32, (batch, steps, heads, 1)))
        factors, deltas = decay.op("Exp"), self.value
        if self.beta:
            after = self.run(state, update_rule, 1.0, 3)[2]
            before = state.op("Unsqueeze", [1]).op("Concat", after.slice(1, 0, steps - 1), axis=1)
            repeated = self.key.op("Tile", [1, 1, 1, heads // self.key.shape[2]])
            keys = repeated.reshape(batch, steps, heads, self.key.shape[3]) * factors
            deltas = self.beta * (deltas - (keys.op("Unsqueeze", [3]) @ before).op("Squeeze", [3]))
        return [factors, self.key, deltas]


def _split_qkv(
    query: Term, key: Value | None, value: Value | None, state: Value | None
) -> list[Term]:
    """Return Q, K and V as [tokens...][head][head size]. A packed QKV has the state's sizes."""
    build = query.build
    check_paired(key=key, value=value)
    common_dtype([query.value, key, value], FLOATS)
    if key and value:
        check_rank(query.value, 3, 4)
        check_rank(value, query.value.rank, query.value.rank)
        with build.requirements_for(_GATED_DELTA_NET) as context:
            check_shape(context, key, *query.shape)
            check_shape(context, value, *query.shape[:-2], *value.shape[-2:])
        return [query, Term(build, key), Term(build, value)]
    if not state:
        raise ModelError("a packed QKV needs initial_state")
    check_rank(query.value, 2, 3)
    (*tokens, width), (_, heads, value_size, key_size) = query.shape, state.shape
    key_heads = (width - heads * value_size) // (2 * key_size)
    shapes = [(key_heads, key_size), (key_heads, key_size), (heads, value_size)]
    parts = query.op_outputs("Split", [count * size for count, size in shapes], axis=-1)
    return [part.reshape(*tokens, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _log_decay(
    decay: Term, a_log: Value | None, dt_bias: Value | None, activation: str, lower_bound: float
) -> Term:
    """Apply the gate's activation to a decay of [tokens...][head][1 or key size]."""
    if activation == "none":
        return decay
    if not a_log or not dt_bias:
        raise ModelError(f"the gate_activation {activation!r} needs a_log and dt_bias")
    heads = decay.shape[-2]
    bias = Term(decay.build, dt_bias).reshape(heads, dt_bias.size // heads)
    with decay.build.requirements_for(_GATED_DELTA_NET) as context:
        context.broadcast_to(bias.shape, decay.shape, "dt_bias")
    rate = Term(decay.build, a_log).reshape(heads, 1).op("Exp")
    if activation in ("softplus", "qwen"):
        return -rate * (decay + bias).op("Softplus")
    return lower_bound * (rate * (decay + bias)).op("Sigmoid")


def _gate(build: GraphBuilder, gate: Value, shape: Shape, width: Size = 1) -> Term:
    """Check a gate of `shape`, or with one more axis of `width`, and return it with that axis."""
    common_dtype([gate], FLOATS)
    is_wide = gate.rank > len(shape)
    with build.requirements_for(_GATED_DELTA_NET) as context:
        check_shape(context, gate, *shape, *[width] * is_wide)
    return Term(build, gate).cast(F32).reshape(*shape, width if is_wide else 1)


@composite(_GATED_DELTA_NET)
def gated_delta_net(
    build: GraphBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """LinearAttention with its gates, on [token] or [sequence][step], with a transposed state.

    The third result holds each sequence's first transitions: all decays, all keys, all deltas.
    """
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    check_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    check_capture(capture_count, state_update_capacity)
    if initial_state:
        check_rank(initial_state, 4, 4)
    q, k, v = (x.cast(F32) for x in _split_qkv(Term(build, query), key, value, initial_state))
    (*tokens, heads, value_size), key_size = v.shape, q.shape[-1]
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12
        q, k = (x / (x.op("ReduceSumSquare", [-1]) + epsilon).op("Sqrt") for x in (q, k))
    decays = rates = None
    if decay:
        decays = _gate(build, decay, v.shape[:-1], key_size)
        decays = _log_decay(decays, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta:
        rates = _gate(build, beta, v.shape[:-1])
        rates = rates.op("Sigmoid") if beta_activation == "sigmoid" else rates
    steps, packed = _arrange(_Steps(q, k, v, decays, rates), cu_seqlens, initial_state)
    batch, length = steps.value.shape[:2]
    state = Term(build, initial_state or build.full(0, F32, (batch, heads, value_size, key_size)))
    state = state.transpose(0, 1, 3, 2)
    output, final_state = steps.run(state, update_rule, scale, 2)
    if packed:
        rows = output.reshape(batch * length, heads * value_size)
        output = rows.op("Gather", packed.owners * build.size(length) + packed.steps)
    captured = Term(build, build.full(0, F32, (batch, 0)))
    if capture_count:
        counts = Term(build, capture_count).cast(I64)
        counts = counts.op("Min", packed.lengths if packed else build.size(length))
        if state_update_active:
            counts = Term(build, state_update_active).equals(0).where(0, counts)
        captured = _capture(steps, state, update_rule, counts, state_update_capacity)
    output = output.reshape(*tokens, heads, value_size).cast(query.dtype)
    return [output.value, final_state.transpose(0, 1, 3, 2).value, captured.value]


def _arrange(
    steps: _Steps, cu_seqlens: Value | None, state: Value | None
) -> tuple[_Steps, PackedSequences | None]:
    """Give the inputs an axis of sequences. Ragged ones are padded with steps that do nothing."""
    build, (*tokens, _, _) = steps.value.build, steps.value.shape
    if len(tokens) == 2:
        if cu_seqlens:
            raise ModelError("cu_seqlens needs a single axis of tokens")
        return steps, None
    if cu_seqlens:
        packed = PackedSequences.of(Term(build, cu_seqlens), tokens[0])
        longest = size_from(packed.lengths.op("ReduceMax").op("Max", 0))
        return _Steps._make(x and packed.first_steps(x, longest) for x in steps), packed
    if not state:
        raise ModelError("a single axis of tokens needs cu_seqlens or initial_state")
    shape = (state.shape[0], tokens[0] // state.shape[0])
    return _Steps._make(x and x.reshape(*shape, *x.shape[1:]) for x in steps), None


def _capture(steps: _Steps, state: Term, update_rule: str, counts: Term, capacity: int) -> Term:
    """Return a row for each sequence with `capacity` transitions, all zero but `counts` of them."""
    batch, length = steps.value.shape[:2]
    missing = capacity - dim.minimum(length, capacity)
    first = _Steps._make(
        x and x.slice(1, 0, capacity).op("Pad", [0, missing], None, [1]) for x in steps
    )
    parts = [
        keep_steps(x, counts).reshape(batch, dim.product(x.shape[1:]))
        for x in first.transitions(state, update_rule)
    ]
    return state.op_on("Concat", *parts, axis=1)
