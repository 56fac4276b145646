"""LSTM, RNN and SVDF. Each keeps its state in inputs that it overwrites.

The cells are loops, since the IR's LSTM has no projection, normalization or cell clipping.
Integer layers compute in f32, and round the states at each time step as their tensors would.
Like LiteRT, they copy integers to the state and to the output even if the qparams of those differ.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
_EPSILON = 1e-8  # Of layer normalization.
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


class _LstmInputs(NamedTuple):
    """One direction's inputs. Each list has the input, forget, candidate and output gates'.

    With coupled gates (CIFG) the input gate has none, and is one minus the forget gate.
    """

    weights: Sequence[Any]
    recurrent_weights: Sequence[Any]
    auxiliary_weights: Sequence[Any]
    peepholes: Sequence[Any]
    gains: Sequence[Any]  # Those of layer normalization.
    biases: Sequence[Any]
    projection: Term | None
    projection_bias: Term | None
    state_index: int  # The position of the hidden state among the inputs. The cell state follows.

    @property
    def first_gate(self) -> int:
        return int(self.weights[0] is None)

    def join(self, per_gate: Sequence[Any]) -> Term:
        present = per_gate[self.first_gate :]
        if not all(present):
            raise ModelError("an input of one of its gates is missing")
        return present[0].op_on("Concat", *present, axis=0)


def _lstm_inputs(operands: Sequence[Any], is_bidirectional: bool, direction: int) -> _LstmInputs:
    """Pick a direction's inputs from an operator's: 17 for each direction, and then the rest."""
    own, absent = operands[1 + 17 * direction :], [None] * 4
    return _LstmInputs(
        weights=own[:4],
        recurrent_weights=own[4:8],
        auxiliary_weights=operands[40 + 4 * direction :][:4] if is_bidirectional else absent,
        peepholes=(own[8], own[9], None, own[10]),
        gains=absent if is_bidirectional else operands[20:24] or absent,
        biases=own[11:15],
        projection=own[15],
        projection_bias=own[16],
        state_index=35 + 2 * direction if is_bidirectional else 18,
    )


def _lstm_step(operator: TfliteOperator, lstm: _LstmInputs) -> Callable[..., list[Term]]:
    """Make the function from one time step's projected input and the states to the new states."""
    options, gate_count = operator.options, 4 - lstm.first_gate
    hidden_tensor, cell_tensor = operator.inputs[lstm.state_index :][:2]
    recurrent = lstm.join(lstm.recurrent_weights)
    is_diagonal = recurrent.value.rank == 1
    recurrent = recurrent if is_diagonal else recurrent.transpose(1, 0)
    projection = lstm.projection and lstm.projection.transpose(1, 0)
    is_integer = bool(operator.outputs[0].quantization)
    if is_integer and len(operator.intermediates) != _INTEGER_LSTM_INTERMEDIATES:
        raise UnsupportedOperatorError("its gates are computed in 8 bits")
    unprojected_tensor = operator.intermediates[-1] if is_integer else None

    def activate(x: Term) -> Term:
        return x.op("Tanh") if is_integer else apply_activation(operator, x)

    def step(row: Term, hidden: Term, cell: Term) -> list[Term]:
        row += hidden.op("Tile", [1, gate_count]) * recurrent if is_diagonal else hidden @ recurrent
        sums = dict(enumerate(split_evenly(row, 1, gate_count), lstm.first_gate))

        def gate(number: int, cell: Term) -> Term:
            peephole, gain, bias = (x[number] for x in (lstm.peepholes, lstm.gains, lstm.biases))
            total = sums[number].add_optional(peephole and cell * peephole)
            return total.op("LayerNormalization", gain, bias, epsilon=_EPSILON) if gain else total

        forget_gate = gate(1, cell).op("Sigmoid")
        input_gate = 1 - forget_gate if lstm.first_gate else gate(0, cell).op("Sigmoid")
        cell = forget_gate * cell + input_gate * activate(gate(2, cell))
        cell = round_like(_limit(cell, options["cell_clip"], cell_tensor), cell_tensor)
        hidden = gate(3, cell).op("Sigmoid") * activate(cell)
        if not projection:
            return [round_like(hidden, unprojected_tensor, read_as=hidden_tensor), cell]
        hidden = round_like(hidden, unprojected_tensor) @ projection
        hidden = _limit(
            hidden.add_optional(lstm.projection_bias), options["proj_clip"], hidden_tensor
        )
        return [round_like(hidden, hidden_tensor), cell]

    return step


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

    def run(x: Term, auxiliary: Term | None, direction: int) -> tuple[Term, list[NewState]]:
        lstm = _lstm_inputs(operands, operator.opcode.startswith("BI"), direction)
        if not all(states := operands[lstm.state_index :][:2]):
            raise ModelError("a state is missing")
        weights, bias = lstm.join(lstm.weights), lstm.join(lstm.biases)
        auxiliary_weights, gains = (
            lstm.join(optional) if any(optional) else None
            for optional in (lstm.auxiliary_weights, lstm.gains)
        )
        inputs = _project_inputs(x, auxiliary, weights, auxiliary_weights, direction)
        inputs = inputs if gains else inputs + bias  # Normalization adds the bias afterward.
        *last, sequence = _run_cell(inputs, states, _lstm_step(operator, lstm), direction)
        sequence = round_like(sequence, operator.inputs[lstm.state_index], operator.outputs[0])
        return sequence, [NewState(*pair) for pair in enumerate(last, lstm.state_index)]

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
