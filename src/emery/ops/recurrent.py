"""RNN, GRU and LSTM: one MatMul for all time steps, then a Recurrence node per direction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ExecutionError, ModelError
from emery.base.rnn_cell import GATE_COUNTS, Activation, RnnCell
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import INDEX_DTYPES, check_choice, check_rank, check_shape, common_dtype
from emery.ops.registry import OPERATORS, composite, operator
from emery.ops.special import widen_half
from emery.ops.terms import Term

Floats = Sequence[float] | None
Names = Sequence[str] | None

# Each activation, and the attributes that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Elu": ("alpha",),
    "Affine": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "HardSigmoid": ("alpha", "beta"),
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


def _recurrence_types(
    context: InferenceContext, gates: Value, weights: Value, hidden: Value, *_: Any, **__: Any
) -> list:
    return [TensorType(gates.dtype, (gates.shape[0], *hidden.shape)), hidden.type, hidden.type]


@operator("Recurrence", _recurrence_types, Trait.INTERNAL, cost=costs.unbounded)
def _recurrence(
    gates: ndarray,
    weights: ndarray,
    hidden: ndarray,
    cell_state: ndarray,
    extra: ndarray | None = None,
    lengths: ndarray | None = None,
    *,
    cell: RnnCell,
) -> list[ndarray]:
    """Run one direction of a layer. Return all hidden states, the last one, and the cell state.

    `gates` is the input projection with its biases added, [time][batch][gates]. `weights` is the
    recurrence matrix, [hidden][gates]. `extra` holds an LSTM's peepholes, or the bias that a GRU's
    reset gate scales.
    """
    gates, weights, hidden, cell_state = map(widen_half, (gates, weights, hidden, cell_state))
    if lengths is not None and not ((lengths >= 0) & (lengths <= len(gates))).all():
        raise ExecutionError(f"a sequence's length is outside 0 to {len(gates)}")
    time_step: Any = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}[cell.kind]
    functions = [_activation_function(activation, cell.clip) for activation in cell.activations]
    if cell.kind == "LSTM":  # The cell state is not clipped.
        functions[2] = _activation_function(cell.activations[2], None)
    states = np.zeros((len(gates), *hidden.shape), hidden.dtype)
    for time in range(len(gates))[:: -1 if cell.is_reverse else 1]:
        new = time_step(
            gates[time], weights, hidden, cell_state, extra, cell.is_alternate_form, *functions
        )
        is_active = True if lengths is None else (time < lengths)[:, None]
        hidden, cell_state = np.where(is_active, new, (hidden, cell_state))
        states[time] = np.where(is_active, hidden, 0)
    return [states, hidden, cell_state]


def _activation_function(
    activation: Activation, clip: float | None
) -> Callable[[ndarray], ndarray]:
    """Return an activation as a NumPy function that first clips its input to ±`clip`."""
    evaluate = OPERATORS[activation.name].evaluate
    attributes = dict(activation.attributes)
    return lambda x: evaluate(x if clip is None else np.clip(x, -clip, clip), **attributes)


# The three cells take the same arguments. As in ONNX, `f`, `g` and `h` are their activations.
def _rnn_step(
    x: Any, weights: Any, hidden: Any, cell_state: Any, _: Any, __: bool, f: Any
) -> tuple:
    return f(x + hidden @ weights), cell_state


def _gru_step(
    x: Any,
    weights: Any,
    hidden: Any,
    cell_state: Any,
    bias: Any,
    linear_before_reset: bool,
    f: Any,
    g: Any,
) -> tuple:
    split = 2 * hidden.shape[1]
    update, reset = np.split(f(x[:, :split] + hidden @ weights[:, :split]), 2, 1)
    if linear_before_reset:
        recurrent_part = reset * (hidden @ weights[:, split:] + (0 if bias is None else bias))
    else:
        recurrent_part = (reset * hidden) @ weights[:, split:]
    return (1 - update) * g(x[:, split:] + recurrent_part) + update * hidden, cell_state


def _lstm_step(
    x: Any,
    weights: Any,
    hidden: Any,
    cell_state: Any,
    peepholes: Any,
    input_forget: bool,
    *functions: Any,
) -> tuple:
    f, g, h = functions
    input_gate, output_gate, forget_gate, candidate = np.split(x + hidden @ weights, 4, 1)
    p_input, p_output, p_forget = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    input_gate = f(input_gate + p_input * cell_state)
    forget_gate = 1 - input_gate if input_forget else f(forget_gate + p_forget * cell_state)
    cell_state = forget_gate * cell_state + input_gate * g(candidate)
    return f(output_gate + p_output * cell_state) * h(cell_state), cell_state


def _parse_activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Resolve activation names, ignoring case. Each takes the next alpha and beta that it needs."""
    canonical_names = {name.lower(): name for name in _ACTIVATIONS}
    parameters = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    for name in (canonical_names.get(name.lower(), name) for name in names):
        check_choice("an activation", name, list(_ACTIVATIONS))
        given = {key: parameters[key].pop(0) for key in _ACTIVATIONS[name] if parameters[key]}
        defaults = OPERATORS[name].signature.parameters
        yield Activation(
            name, tuple((k, given.get(k, defaults[k].default)) for k in _ACTIVATIONS[name])
        )


def make_cells(
    kind: str,
    is_alternate_form: bool,
    *,
    activations: Names,
    activation_alpha: Floats,
    activation_beta: Floats,
    clip: float | None,
    direction: str,
    **_: Any,
) -> list[RnnCell]:
    """Check a layer's attributes, and return the cell of each direction."""
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    reverse_flags = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    per_cell = len(_DEFAULT_ACTIVATIONS[kind])
    names = activations or _DEFAULT_ACTIVATIONS[kind] * len(reverse_flags)
    if len(names) < per_cell * len(reverse_flags):
        raise ModelError(f"it needs {per_cell * len(reverse_flags)} activations, not {len(names)}")
    chosen = tuple(_parse_activations(names, activation_alpha, activation_beta))
    return [
        RnnCell(
            kind, chosen[i * per_cell : (i + 1) * per_cell], clip, is_alternate_form, is_reverse
        )
        for i, is_reverse in enumerate(reverse_flags)
    ]


class _RnnInputs(NamedTuple):
    """The inputs of an RNN, GRU or LSTM node."""

    x: Value
    weights: Value
    recurrence: Value
    bias: Value | None
    lengths: Value | None
    hidden: Value | None
    cell_state: Value | None = None
    peepholes: Value | None = None


def _build_layer(
    build: GraphBuilder, kind: str, inputs: _RnnInputs, is_alternate_form: bool, **attributes: Any
) -> list[Value]:
    """Decompose a layer, and return Y, Y_h and Y_c. See `RnnCell.is_alternate_form`."""
    cells = make_cells(kind, is_alternate_form, **attributes)
    batch_first = attributes["layout"]
    check_rank(inputs.x, 3, 3)
    check_rank(inputs.recurrence, 3, 3)
    if batch_first:
        x, hidden, cell_state = (
            v and build.transpose(v, (1, 0, 2))
            for v in (inputs.x, inputs.hidden, inputs.cell_state)
        )
        inputs = inputs._replace(x=x or inputs.x, hidden=hidden, cell_state=cell_state)
    _check_inputs(
        build, kind, inputs, len(cells), attributes["hidden_size"] or inputs.recurrence.shape[2]
    )
    per_direction = [
        _build_direction(build, inputs, direction_index, cell)
        for direction_index, cell in enumerate(cells)
    ]
    states, *last = (
        build.op("Concat", *(build.op("Unsqueeze", part, [-3]) for part in parts), axis=-3)
        for parts in zip(*per_direction, strict=True)
    )
    if batch_first:
        return [
            build.transpose(states, (2, 0, 1, 3)),
            *(build.transpose(v, (1, 0, 2)) for v in last),
        ]
    return [states, *last]


def _check_inputs(
    build: GraphBuilder, kind: str, inputs: _RnnInputs, num_directions: int, hidden_size: Size
) -> None:
    common_dtype([value for value in inputs if value is not inputs.lengths], FLOATS)
    _, batch, input_size = inputs.x.shape
    gates = GATE_COUNTS[kind] * hidden_size
    with build.requirements_for(kind) as context:
        check_shape(context, inputs.weights, num_directions, gates, input_size)
        check_shape(context, inputs.recurrence, num_directions, gates, hidden_size)
        check_shape(context, inputs.bias, num_directions, 2 * gates)
        check_shape(context, inputs.peepholes, num_directions, 3 * hidden_size)
        check_shape(context, inputs.lengths, batch)
        for state in (inputs.hidden, inputs.cell_state):
            check_shape(context, state, num_directions, batch, hidden_size)
    if inputs.lengths:
        common_dtype([inputs.lengths], INDEX_DTYPES)


def _build_direction(
    build: GraphBuilder, inputs: _RnnInputs, direction_index: int, cell: RnnCell
) -> list[Value]:
    """Build the input projection and the Recurrence node of one direction."""

    def select(value: Value) -> Term:
        return Term(build, value).select(direction_index)

    batch = inputs.x.shape[1]
    gate_size, hidden_size = inputs.recurrence.shape[1:]
    gates = Term(build, inputs.x) @ select(inputs.weights).transpose(1, 0)
    extra = select(inputs.peepholes) if inputs.peepholes else None
    if inputs.bias:
        w_bias = select(inputs.bias).slice(0, 0, gate_size)
        r_bias = select(inputs.bias).slice(0, gate_size, 2 * gate_size)
        if cell.kind == "GRU" and cell.is_alternate_form:
            # The reset gate scales the candidate's recurrent bias, so that part stays separate.
            extra = r_bias.slice(0, 2 * hidden_size, gate_size)
            r_bias = r_bias.slice(0, 0, 2 * hidden_size)
            r_bias = r_bias.op("Pad", [0, hidden_size])
        gates += w_bias + r_bias
    zeros = build.full(0, inputs.x.dtype, (batch, hidden_size))
    states = (
        select(v).reshape(batch, hidden_size).value if v else zeros
        for v in (inputs.hidden, inputs.cell_state)
    )
    operands = [gates.value, select(inputs.recurrence).transpose(1, 0).value, *states]
    lengths = inputs.lengths and build.cast(inputs.lengths, I64)
    all_states, *last = build.apply(
        "Recurrence", [*operands, extra.value if extra else None, lengths], {"cell": cell}
    )
    if lengths and (inputs.hidden or inputs.cell_state):
        # As in onnxruntime, an empty sequence ends in zeros, and not in its initial state.
        is_nonempty = (Term(build, lengths).reshape(batch, 1) > 0).value
        last = [build.op("Where", is_nonempty, state, 0.0) for state in last]
    return [all_states, *last]


def _define_layer(kind: str) -> None:
    """Register RNN or GRU. They share a signature; RNN ignores `linear_before_reset`."""

    @composite(kind)
    def layer(
        build: GraphBuilder,
        x: Value,
        weights: Value,
        recurrence: Value,
        bias: Value | None = None,
        sequence_lens: Value | None = None,
        initial_h: Value | None = None,
        *,
        activation_alpha: Floats = None,
        activation_beta: Floats = None,
        activations: Names = None,
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        inputs = _RnnInputs(x, weights, recurrence, bias, sequence_lens, initial_h)
        return _build_layer(
            build, kind, inputs, bool(linear_before_reset), **_common_attributes(locals())
        )[:2]


def _common_attributes(arguments: dict[str, Any]) -> dict[str, Any]:
    """Select the attributes that all three operators share from a function's arguments."""
    names = "activation_alpha activation_beta activations clip direction hidden_size layout"
    return {name: arguments[name] for name in names.split()}


_define_layer("RNN")
_define_layer("GRU")


@composite("LSTM")
def lstm(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    inputs = _RnnInputs(
        x, weights, recurrence, bias, sequence_lens, initial_h, initial_c, peepholes
    )
    return _build_layer(build, "LSTM", inputs, bool(input_forget), **_common_attributes(locals()))
