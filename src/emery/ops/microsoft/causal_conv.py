"""onnxruntime's causal depthwise convolutions, whose state is the end of the input so far."""

from emery.base import dim
from emery.base.dtypes import FLOATS
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.attention import compute_dtype_for
from emery.ops.checks import (
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    reject_unsupported,
)
from emery.ops.microsoft.packed_sequences import PackedSequences, check_capture, keep_steps
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


@composite("microsoft:CausalConvWithState")
def causal_conv_with_state(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> list[Value]:
    """With `channels_last`, the input and the state are [batch][time] and any axes of channels."""
    reject_unsupported(  # onnxruntime has these only on a GPU.
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        ndim=ndim != 1,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )
    attributes = {"activation": activation, "dilation": dilation}
    check_rank(x, 3)
    check_rank(weights, 3, 3)
    captured = build.full(0, x.dtype, (x.shape[0], 0, weights.shape[0]))
    if not channels_last:
        inputs = [x, weights, bias, past_state]
        return [*build.apply("CausalConvWithState", inputs, attributes), captured]

    def to_channels_first(given: Value) -> Value:
        check_rank(given, 3)
        rows = build.reshape(given, (*given.shape[:2], dim.product(given.shape[2:])))
        return build.transpose(rows, (0, 2, 1))

    inputs = [to_channels_first(x), weights, bias, past_state and to_channels_first(past_state)]
    results = (
        Term(build, y).transpose(0, 2, 1).reshape(x.shape[0], y.shape[2], *x.shape[2:]).value
        for y in build.apply("CausalConvWithState", inputs, attributes)
    )
    return [*results, captured]


@composite("microsoft:VarlenCausalConvWithState")
def varlen_causal_conv_with_state(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    cumulative_sequence_length: Value,
    bias: Value | None = None,
    initial_state: Value | None = None,
    capture_count: Value | None = None,
    kernel_delta: Value | None = None,
    previous_mask: Value | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> list[Value]:
    """Convolve packed sequences, as [token][channel]. The third result is their first tokens."""
    reject_unsupported(kernel_delta=kernel_delta, previous_mask=previous_mask)
    if not initial_state:
        raise ModelError("the input 'initial_state' is missing")
    check_choice("activation", activation, ("none", "silu", "swish"))
    check_positive(dilation=dilation)
    check_capture(capture_count, state_update_capacity)
    check_rank(x, 2, 2)
    check_rank(weights, 3, 3)
    dtype = compute_dtype_for(common_dtype([x, weights, bias, initial_state], FLOATS))
    (tokens, channels), taps = x.shape, weights.shape[2]
    sequences = PackedSequences.of(Term(build, cumulative_sequence_length), tokens)
    batch, history = sequences.lengths.shape[0], (taps - 1) * dilation
    with build.requirements_for("microsoft:VarlenCausalConvWithState") as context:
        check_shape(context, weights, channels, 1, taps)
        check_shape(context, bias, channels)
        check_shape(context, initial_state, batch, channels, history)
    past = Term(build, initial_state).transpose(0, 2, 1).reshape(batch * history, channels)
    table = past.op_on("Concat", x, past, axis=0)

    def read(owners: Term, steps: Term) -> Term:
        """Read rows of these sequences. Negative steps are in the state."""
        state_ends = (owners + 1) * build.size(history) + build.size(tokens)
        origins = (steps < 0).where(state_ends, sequences.starts.op("Gather", owners))
        return table.op("Gather", origins + steps)

    reach = arange(build, taps).reshape(taps, 1) * dilation - build.size(history)
    windows = read(sequences.owners, sequences.steps + reach).cast(dtype)
    products = windows * Term(build, weights).cast(dtype).transpose(2, 1, 0)
    result = products.op("ReduceSum", [0], keepdims=0).add_optional(
        bias and build.cast(bias, dtype)
    )
    result = result if activation == "none" else result.op("Swish")
    last_steps = sequences.lengths.reshape(batch, 1) - build.size(history) + arange(build, history)
    final_state = read(arange(build, batch).reshape(batch, 1), last_steps).transpose(0, 2, 1)
    captured = sequences.first_steps(Term(build, x), state_update_capacity)
    if capture_count:
        captured = keep_steps(captured, Term(build, capture_count))
    return [result.cast(x.dtype).value, final_state.value, captured.value]
