"""tract's scan and its recurrent cells."""

import re
from collections.abc import Sequence
from typing import Any

from emery.base.dtypes import FLOATS
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.base.rnn_cell import Activation, RnnCell
from emery.formats.common.movement import reverse, split_evenly
from emery.formats.nnef.operators.registry import as_tensor, converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_positive, check_rank, common_dtype
from emery.ops.control_flow import counted_loop
from emery.ops.terms import Term


def _find_identifier(name: str, known: Sequence[str]) -> str:
    """Find a tensor among a fragment's identifiers. tract sanitizes those, but not `name`."""
    sanitized = re.sub(r"\W", "_", name, flags=re.ASCII)
    for candidate in (name, sanitized, f"_{sanitized}"):
        if candidate in known:
            return candidate
    raise ModelError(f"its body has no {name!r}")


def _apply_direction(x: Term, axis: int, chunk: int) -> Term:
    """Reverse the axis for a backward scan, which has a negative `chunk`."""
    if abs(chunk) != 1:
        raise UnsupportedOperatorError(f"it scans {chunk} positions at a time")
    return x if chunk > 0 else reverse(x, [axis])


@converts("tract_core_scan")
def _scan(
    body: str,
    scan: Any,
    full: Any,
    state: Any,
    output: Any,
    skip: int = 0,
    reset_every_turn: bool = False,
    external_state: bool = False,
    *,
    build: GraphBuilder,
    scope: Any,
) -> Any:
    """Convert a scan. Each run starts from the initial state.

    Each of the four lists has tuples that begin with a name in the fragment `body`:
    `scan` (name, tensor, axis, chunk), `full` (name, tensor), `state` (name, initial value,
    result's name) and `output` (name, kind, axis, chunk).
    """
    if skip or not scan:
        raise UnsupportedOperatorError("it skips iterations, or scans nothing")
    fragment = scope.fragments[body]
    scanned = [
        (name, _apply_direction(as_tensor(build, x), axis, n), axis) for name, x, axis, n in scan
    ]
    carried = [_find_identifier(result, fragment.results) for _, _, result in state]
    emitted = [_find_identifier(name, fragment.results) for name, *_ in output]

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        time, *values = (Term(inner, value) for value in parameters)
        arguments = [(name, x) for name, x in full]
        arguments += ((name, x) for (name, *_), x in zip(state, values, strict=True))
        arguments += (
            (name, time.op_on("Gather", x, time.reshape(1), axis=axis)) for name, x, axis in scanned
        )
        named = {_find_identifier(name, fragment.parameters): x for name, x in arguments}
        results = scope.call(body, inner, [], named)
        return [as_tensor(inner, results[name]).value for name in (*carried, *emitted)]

    _, first, scan_axis = scanned[0]
    initial = [as_tensor(build, x).value for _, x, _ in state]
    stacks = counted_loop(build, build.size(first.shape[scan_axis]), initial, step)[len(state) :]
    results = [
        _scan_output(Term(build, stack), *attributes)
        for stack, (_, *attributes) in zip(stacks, output, strict=True)
    ]
    return results[0] if len(results) == 1 else results


def _scan_output(stack: Term, kind: str, axis: int = 0, chunk: int = 1) -> Term:
    """Make a scan output from the stacked iterations: the last one, or all along `axis`."""
    if kind == "last":
        return stack.op("Gather", stack.build.size(-1))
    rows = _apply_direction(stack, 0, chunk)
    permuted = rows.transpose(*range(1, axis + 1), 0, *range(axis + 1, rows.value.rank))
    return permuted.op("Squeeze", [axis + 1])


@converts("tract_core_lstm_epilogue")
def _lstm_cell(preact: Term, c_prev: Term, hidden: int) -> list[Term]:
    input_gate, output_gate, forget_gate, candidate = split_evenly(preact, -1, 4)
    cell = forget_gate.op("Sigmoid") * c_prev + input_gate.op("Sigmoid") * candidate.op("Tanh")
    return [
        term.reshape(*c_prev.shape) for term in (output_gate.op("Sigmoid") * cell.op("Tanh"), cell)
    ]


@converts("tract_core_gru_epilogue")
def _gru_cell(xh: Term, rh: Term, h_prev: Term, hidden: int) -> Term:
    projected, recurrent = split_evenly(xh, -1, 3), split_evenly(rh, -1, 3)
    update, reset = ((projected[i] + recurrent[i]).op("Sigmoid") for i in (0, 1))
    candidate = (projected[2] + reset * recurrent[2]).op("Tanh")
    return ((1 - update) * candidate + update * h_prev).reshape(*h_prev.shape)


@converts("tract_core_gru_seq")
def _gru(
    x: Term,
    w: Term | None = None,
    r: Term | None = None,
    b: Term | None = None,
    initial_h: Term | None = None,
    *,
    hidden: int,
    chunk: int,
    has_bias: int = 0,
    reset_every_turn: int = 0,
    emit_y: int = 1,
    projected: int = 0,
) -> list[Term]:
    """Convert a GRU. If it is `projected`, `x` already has the input's weights and bias applied."""
    if not (r and initial_h and (w or projected)):
        raise ModelError("it lacks its weights or its initial state")
    check_rank(x.value, 3, 3)
    check_positive(hidden=hidden)
    (batch, length), gates = x.shape[:2], x.transpose(1, 0, 2)
    biases = b.reshape(2, 3 * hidden) if b and has_bias else None
    if w and not projected:
        gates = (gates @ w.transpose(1, 0)).add_optional(biases and biases.select(0))
    gates, candidate_bias = gates.reshape(length, batch, 3 * hidden), None
    if biases:  # The reset gate scales the candidate's recurrent bias, so that stays separate.
        gates += biases.select(1).slice(0, 0, 2 * hidden).op("Pad", [0, hidden])
        candidate_bias = biases.select(1).slice(0, 2 * hidden, 3 * hidden)
    weights, state = r.reshape(3 * hidden, hidden).transpose(1, 0), initial_h.reshape(batch, hidden)
    common_dtype([gates.value, weights.value, state.value], FLOATS)
    activations = Activation("Sigmoid", ()), Activation("Tanh", ())
    cell = RnnCell("GRU", activations, None, is_alternate_form=True, is_reverse=chunk < 0)
    states, last, _ = gates.op_outputs(
        "Recurrence", weights, state, state, candidate_bias, cell=cell
    )
    return [states.transpose(1, 0, 2), last.op("Unsqueeze", [1])]
