"""LSTM, RNN and SVDF. Each keeps its state in inputs that it overwrites.

The cells are loops, since the IR's LSTM has no projection, normalization or cell clipping.
Integer layers compute in f32, and round the states at each time step as their tensors would.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common.movement import split_evenly
from emery.formats.tflite.graphs import TfliteOperator, TfliteTensor
from emery.formats.tflite.operators.quantization import round_like
from emery.formats.tflite.operators.registry import NewState, apply_activation, converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_positive, check_rank
from emery.ops.terms import Term

# Takes a time-major input, any auxiliary one, and a direction's number. See `_run_cell`.
_Direction = Callable[[Term, Term | None, int], tuple[Term, list[NewState]]]

_BASIC_KERNEL = 1  # Of the schema's `LSTMKernelType`.
_NORMALIZATION_EPSILON = 1e-8
_INTEGER_LSTM_INTERMEDIATES = 5  # One for each gate, and then the input of the projection.


def _run_cell(
    inputs: Term, states: Sequence[Term], step: Callable[..., list[Term]], direction: int
) -> list[Term]:
    """Call `step(input, *states)` along the first axis, backward if `direction` is 1.

    Return the last states, and then the first state at every time step.
    """

    def body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        *previous, row = (Term(inner, value) for value in parameters)
        new = step(row, *previous)
        return [state.value for state in (*new, new[0])]

    initial = [state.reshape(inputs.shape[1], -1) for state in states]
    directions = dict.fromkeys(("scan_input_directions", "scan_output_directions"), (direction,))
    *last, sequence = initial[0].op_outputs(
        "Scan", *initial[1:], inputs, body=body, num_scan_inputs=1, **directions
    )
    return [*(new.reshape(*old.shape) for new, old in zip(last, states, strict=True)), sequence]


def _sequence_layer(
    operator: TfliteOperator, run: _Direction, x: Term, auxiliary: Term | None = None
) -> list[Term | NewState]:
    """Run a layer of one time step, of one direction or of two. Return its outputs and states."""
    if "SEQUENCE" not in operator.opcode:
        check_rank(x.value, 2, 2)
        sequence, states = run(x.op("Unsqueeze", [0]), None, 0)
        return [sequence.select(0), *states]
    check_rank(x.value, 3, 3)
    order = (0, 1, 2) if operator.options["time_major"] else (1, 0, 2)
    x, auxiliary = x.transpose(*order), auxiliary and auxiliary.transpose(*order)
    directions = [run(x, auxiliary, n) for n in range(1 + operator.opcode.startswith("BI"))]
    outputs = [sequence.transpose(*order) for sequence, _ in directions]
    if operator.options["merge_outputs"]:
        outputs = [x.op_on("Concat", *outputs, axis=2)]
    return [*outputs, *(state for _, states in directions for state in states)]


def _project_inputs(
    x: Term, auxiliary: Term | None, weights: Term, auxiliary_weights: Term | None, direction: int
) -> Term:
    """Multiply the inputs of all time steps by their weights.

    An auxiliary input that has no weights is the backward direction's input.
    """
    if auxiliary and auxiliary_weights:
        return x @ weights.transpose(1, 0) + auxiliary @ auxiliary_weights.transpose(1, 0)
    if auxiliary_weights:
        raise ModelError("its auxiliary input is missing")
    return (auxiliary if auxiliary and direction else x) @ weights.transpose(1, 0)


def _join_gates(parts: Sequence[Any], what: str) -> Term:
    if not all(parts):
        raise ModelError(f"one gate's input of {what} is missing")
    return parts[0].op_on("Concat", *parts, axis=0)


def _lstm_direction(
    operator: TfliteOperator,
    operands: Sequence[Any],
    x: Term,
    auxiliary: Term | None,
    direction: int,
) -> tuple[Term, list[NewState]]:
    """Run one direction of an LSTM. `operands` are all of the operator's inputs.

    The gates are in the order input, forget, candidate, output. Without an input gate (CIFG), its
    value is one minus the forget gate's.
    """
    is_bidirectional, options = operator.opcode.startswith("BI"), operator.options
    own = operands[1 + 17 * direction :]
    first_gate = int(own[0] is None)
    weights, recurrent, biases = (own[start : start + 4][first_gate:] for start in (0, 4, 11))
    peepholes, (projection, projection_bias) = (own[8], own[9], None, own[10]), own[15:17]
    state_at = 35 + 2 * direction if is_bidirectional else 18
    absent = [None] * 4
    gains = absent if is_bidirectional else operands[20:24] or absent
    auxiliary_weights = (operands[40 + 4 * direction :][:4] or absent)[first_gate:]
    if not all(states := operands[state_at : state_at + 2]):
        raise ModelError("a state is missing")
    hidden_tensor, cell_tensor = operator.inputs[state_at : state_at + 2]

    bias, recurrent_weights = _join_gates(biases, "biases"), _join_gates(recurrent, "weights")
    inputs = _project_inputs(
        x,
        auxiliary,
        _join_gates(weights, "weights"),
        _join_gates(auxiliary_weights, "weights") if any(auxiliary_weights) else None,
        direction,
    )
    if is_normalized := any(gains):
        _join_gates(gains[first_gate:], "normalization weights")
    else:
        inputs += bias
    is_diagonal = recurrent_weights.value.rank == 1
    recurrent_weights = recurrent_weights if is_diagonal else recurrent_weights.transpose(1, 0)
    projection = projection and projection.transpose(1, 0)
    is_integer = bool(operator.outputs[0].quantization)
    if is_integer and len(operator.intermediates) != _INTEGER_LSTM_INTERMEDIATES:
        raise UnsupportedOperatorError("its gates are computed in 8 bits")
    # LiteRT copies integers from here to the state and the output, even if their qparams differ.
    unprojected_tensor = operator.intermediates[-1] if is_integer else None

    def activate(x: Term) -> Term:
        return x.op("Tanh") if is_integer else apply_activation(operator, x)

    def step(row: Term, hidden: Term, cell: Term) -> list[Term]:
        if is_diagonal:
            row += hidden.op("Tile", [1, len(recurrent)]) * recurrent_weights
        else:
            row += hidden @ recurrent_weights
        sums = dict(enumerate(split_evenly(row, 1, len(recurrent)), first_gate))

        def gate(number: int, cell: Term) -> Term:
            total = sums[number].add_optional(peepholes[number] and cell * peepholes[number])
            if not is_normalized:
                return total
            affine = gains[number], biases[number - first_gate]
            return total.op("LayerNormalization", *affine, epsilon=_NORMALIZATION_EPSILON)

        forget_gate = gate(1, cell).op("Sigmoid")
        input_gate = 1 - forget_gate if first_gate else gate(0, cell).op("Sigmoid")
        cell = forget_gate * cell + input_gate * activate(gate(2, cell))
        cell = round_like(_limit(cell, options["cell_clip"], cell_tensor), cell_tensor)
        hidden = gate(3, cell).op("Sigmoid") * activate(cell)
        if not projection:
            return [round_like(hidden, unprojected_tensor, hidden_tensor), cell]
        hidden = (round_like(hidden, unprojected_tensor) @ projection).add_optional(projection_bias)
        return [
            round_like(_limit(hidden, options["proj_clip"], hidden_tensor), hidden_tensor),
            cell,
        ]

    *last, sequence = _run_cell(inputs, states, step, direction)
    sequence = round_like(sequence, hidden_tensor, operator.outputs[0])
    return sequence, [NewState(*pair) for pair in enumerate(last, state_at)]


def _limit(x: Term, limit: float, state: TfliteTensor | None) -> Term:
    """Clip a state if `limit` is positive. LiteRT clips a quantized one around the integer 0."""
    if not 0 < limit < math.inf:
        return x
    center = 0.0
    if state and state.quantization:
        scale, zero_point = state.quantization.scale.item(), state.quantization.zero_point.item()
        center, limit = -zero_point * scale, float(np.trunc(np.float32(limit / scale))) * scale
    return x.op("Clip", center - limit, center + limit)


def _basic_lstm(
    x: Term, hidden: Term, weights: Term, bias: Term, cell: Term
) -> list[Term | NewState]:
    """Run one step of the LSTM whose weights are one matrix. It also returns two temporaries."""
    joined = x.op("Concat", hidden, axis=-1)
    sums = joined @ weights.transpose(1, 0) + bias
    input_gate, candidate, forget_gate, output_gate = split_evenly(sums, -1, 4)
    cell = forget_gate.op("Sigmoid") * cell + input_gate.op("Sigmoid") * candidate.op("Tanh")
    hidden = output_gate.op("Sigmoid") * cell.op("Tanh")
    return [hidden, cell, joined, sums, NewState(1, hidden), NewState(4, cell)]


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(operator: TfliteOperator, x: Term, *others: Any) -> list[Term | NewState]:
    operands, is_basic = (x, *others), operator.options["kernel_type"] == _BASIC_KERNEL
    counts = (5,) if is_basic else (48,) if operator.opcode.startswith("BI") else (20, 24)
    if len(operands) not in counts:
        raise ModelError(f"it has {len(operands)} inputs, but needs {counts[-1]}")
    if is_basic:
        if not all(operands):
            raise ModelError("an input is missing")
        return _basic_lstm(*operands)
    run = functools.partial(_lstm_direction, operator, operands)
    return _sequence_layer(operator, run, x, *operands[39:40])


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(operator: TfliteOperator, x: Term, *others: Any) -> list[Term | NewState]:
    count = 12 if operator.opcode.startswith("BI") else 5
    if len(others) + 1 != count:
        raise ModelError(f"it has {len(others) + 1} inputs, but needs {count}")
    if not all(others[:8]):
        raise ModelError("an input is missing")

    def run(x: Term, auxiliary: Term | None, direction: int) -> tuple[Term, list[NewState]]:
        weights, recurrent, bias, state = others[4 * direction :][:4]
        auxiliary_weights = others[9 + direction] if others[8:] else None
        inputs = _project_inputs(x, auxiliary, weights, auxiliary_weights, direction) + bias
        recurrent = recurrent.transpose(1, 0)

        def step(row: Term, hidden: Term) -> list[Term]:
            return [apply_activation(operator, row + hidden @ recurrent)]

        last, sequence = _run_cell(inputs, [state], step, direction)
        return sequence, [NewState(4 + 4 * direction, last)]

    return _sequence_layer(operator, run, x, *others[8:9])


@converts("SVDF")
def _svdf(
    operator: TfliteOperator,
    x: Term,
    feature_weights: Term,
    time_weights: Term,
    bias: Term | None,
    state: Term,
) -> list[Term | NewState]:
    """Filter each feature over its latest values, which the state holds, and sum `rank` filters."""
    check_positive(rank=(rank := operator.options["rank"]))
    check_rank(time_weights.value, 2, 2)
    batch, (filters, memory) = x.shape[0], time_weights.shape
    features = round_like(x @ feature_weights.transpose(1, 0), operator.inputs[4])
    older = state.reshape(batch, filters, memory).slice(2, 1, memory)
    history = older.op("Concat", features.op("Unsqueeze", [2]), axis=2)
    products = (history * time_weights).reshape(batch, filters // rank, rank * memory)
    y = products.op("ReduceSum", [2], keepdims=0).add_optional(bias)
    # The integer kernel demands a ReLU, but leaves it to the range of its output.
    y = y if operator.outputs[0].quantization else apply_activation(operator, y)
    return [y, NewState(4, history.reshape(*state.shape))]
