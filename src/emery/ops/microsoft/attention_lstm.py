"""AttnLSTM: TensorFlow's LSTM cell with Bahdanau attention, decomposed into a loop."""

import math
from collections.abc import Sequence
from typing import Any

from emery.base.dim import Size
from emery.base.errors import ModelError
from emery.base.rnn_cell import RnnCell
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.checks import check_rank, check_shape
from emery.ops.control_flow import counted_loop
from emery.ops.recurrent import Floats, Names, make_cells
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


@composite("microsoft:AttnLSTM")
def attention_lstm(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    query_weights: Value | None = None,
    memory_weights: Value | None = None,
    score_weights: Value | None = None,
    memory: Value | None = None,
    memory_seq_lens: Value | None = None,
    attention_weights: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Value]:
    """Each time step's input is followed by what the previous hidden state found in the memory."""
    if not (query_weights and memory_weights and score_weights and memory):
        raise ModelError(
            "it needs a memory, and weights for the queries, the memory and the scores"
        )
    cells = make_cells(
        "LSTM",
        bool(input_forget),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
    )
    for value in (x, recurrence, memory):
        check_rank(value, 3, 3)
    length, batch, _ = x.shape
    zeros = build.full(0, x.dtype, [len(cells), batch, hidden_size or recurrence.shape[2]])
    layer = [weights, recurrence, bias, initial_h or zeros, initial_c or zeros, peepholes]
    attention = [query_weights, memory_weights, score_weights, attention_weights]
    with build.requirements_for("microsoft:AttnLSTM") as context:
        check_shape(context, memory, batch, *memory.shape[1:])
        check_shape(context, sequence_lens, batch)
        check_shape(context, memory_seq_lens, batch)
        for value in filter(None, [*layer, *attention]):
            check_shape(context, value, len(cells), *value.shape[1:])
    lengths = _checked_lengths(build, sequence_lens, 0, length, batch)
    memory_lengths = _checked_lengths(build, memory_seq_lens, 1, memory.shape[1], batch)
    in_memory = arange(build, memory.shape[1]) < memory_lengths.op("Unsqueeze", [1])
    per_direction = [
        _build_direction(
            Term(build, x),
            lengths,
            cell,
            [value and build.slice(value, 0, index, index + 1) for value in layer],
            _Attention(memory, in_memory, *(v and Term(build, v).select(index) for v in attention)),
        )
        for index, cell in enumerate(cells)
    ]
    return [build.op("Concat", *parts, axis=-3) for parts in zip(*per_direction, strict=True)]


def _checked_lengths(
    build: GraphBuilder, lengths: Value | None, shortest: int, longest: Size, batch: Size
) -> Term:
    """Return the length of each sequence, which by default is the longest."""
    if not lengths:
        return Term(build, build.size(longest)).op("Expand", [batch])
    message = f"a sequence's length is {{}}, outside {shortest} to {{}}"
    return Term(build, check_range(build, lengths, shortest, longest, message, longest))


class _Attention:
    """One direction's attention to a memory. What no time step changes is computed once."""

    def __init__(self, memory: Value, in_memory: Term, *weights: Any) -> None:
        self._query, keys, self._score, self._output = (term and term.value for term in weights)
        values = in_memory.op("Unsqueeze", [2]).where(memory, 0)
        self._values, self._keys = values.value, (values @ keys).value
        self._in_memory = in_memory.op("Unsqueeze", [1]).value
        self.size = (self._output or memory).shape[-1]

    def attend(self, hidden: Term) -> Term:
        """Return what a hidden state finds, in the same layout: [1][batch][features]."""
        rows = hidden.transpose(1, 0, 2)
        scores = (rows @ self._query + self._keys).op("Tanh") @ self._score
        scores = hidden.op_on("Where", self._in_memory, scores.op("Unsqueeze", [1]), -math.inf)
        found = (scores.op("Softmax") @ self._values).transpose(1, 0, 2)
        return hidden.op("Concat", found, axis=2) @ self._output if self._output else found


def _build_direction(
    x: Term, lengths: Term, cell: RnnCell, layer: Sequence[Any], attention: _Attention
) -> list[Value]:
    """Build one direction's loop, and return its parts of Y, Y_h and Y_c."""
    build = x.build
    weights, recurrence, bias, initial_h, initial_c, peepholes = layer
    parameters = [pair for activation in cell.activations for pair in activation.attributes]
    attributes = {
        "activations": [activation.name for activation in cell.activations],
        "activation_alpha": [number for name, number in parameters if name == "alpha"],
        "activation_beta": [number for name, number in parameters if name == "beta"],
        "clip": cell.clip,
        "input_forget": cell.is_alternate_form,
    }

    def in_order(frames: Term) -> Term:
        return frames.op("ReverseSequence", lengths) if cell.is_reverse else frames

    frames = in_order(x).op("Unsqueeze", [1]).value

    def step(inner: GraphBuilder, state: Sequence[Value]) -> list[Value]:
        time, *last, found = state
        joined = Term(inner, frames).op("Gather", time).op("Concat", found, axis=2)
        _, *new = joined.op_outputs(
            "LSTM", weights, recurrence, bias, None, *last, peepholes, **attributes
        )
        is_active = (Term(inner, time) < lengths.value).op("Unsqueeze", [1])
        hidden, cell_state = map(is_active.where, new, last)
        output = is_active.where(hidden.select(0), 0)
        return [term.value for term in (hidden, cell_state, attention.attend(hidden), output)]

    length, batch, _ = x.shape
    initial = [initial_h, initial_c, build.full(0, x.value.dtype, [1, batch, attention.size])]
    hidden, cell_state, _, outputs = counted_loop(build, build.size(length), initial, step)
    outputs = build.reshape(outputs, [length, *hidden.shape[1:]])
    return [in_order(Term(build, outputs)).op("Unsqueeze", [1]).value, hidden, cell_state]
