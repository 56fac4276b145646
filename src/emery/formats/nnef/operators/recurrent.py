"""tract's scan and its recurrent cells."""

import re
from collections.abc import Sequence
from typing import Any

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common.movement import reverse, split_evenly
from emery.formats.nnef.operators.registry import as_tensor, converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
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
    w: Term,
    r: Term,
    initial_h: Term,
    hidden: int,
    chunk: int,
    b: Term | None = None,
    has_bias: int = 0,
    reset_every_turn: int = 0,
    emit_y: int = 1,
    projected: int = 0,
) -> list[Term]:
    if projected:
        raise UnsupportedOperatorError("its input is already projected")
    weights = (m.op("Unsqueeze", [0]) for m in (w, r))
    bias = b.reshape(1, -1) if b and has_bias else None
    attributes = {
        "layout": 1,
        "linear_before_reset": 1,
        "direction": "forward" if chunk > 0 else "reverse",
    }
    states, last = x.op_outputs(
        "GRU", *weights, bias, None, initial_h.reshape(-1, 1, hidden), **attributes
    )
    return [states.op("Squeeze", [2]), last]
