"""tract's loops and recurrent cells."""

import re
from collections.abc import Sequence
from typing import Any

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common.movement import reversed_along, split_evenly
from emery.formats.nnef.operators.registry import as_tensor, converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.control import repeat
from emery.ops.terms import Term


def _identifier(name: str, known: Sequence[str]) -> str:
    """A scan has its tensors' names as they were before tract made identifiers of them."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    for spelling in (name, plain, f"_{plain}"):
        if spelling in known:
            return spelling
    raise ModelError(f"its body has no {name!r}")


def _in_order(x: Term, axis: int, chunk: int) -> Term:
    if abs(chunk) != 1:
        raise UnsupportedOperatorError(f"it takes {chunk} positions at a time")
    return x if chunk > 0 else reversed_along(x, [axis])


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
    """Each run starts from the initial state."""
    if skip or not scan:
        raise UnsupportedOperatorError("it skips steps, or scans nothing")
    fragment = scope.fragments[body]
    scanned = [(name, _in_order(as_tensor(build, x), axis, n), axis) for name, x, axis, n in scan]
    carried = [_identifier(result, fragment.results) for _, _, result in state]
    shown = [_identifier(name, fragment.results) for name, *_ in output]

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        time, *values = (Term(inner, value) for value in parameters)
        given = [(name, x) for name, x in full]
        given += ((name, x) for (name, *_), x in zip(state, values, strict=True))
        given += (
            (name, time.op_on("Gather", x, time.reshape(1), axis=axis)) for name, x, axis in scanned
        )
        named = {_identifier(name, fragment.parameters): x for name, x in given}
        results = scope.call(body, inner, [], named)
        return [as_tensor(inner, results[name]).value for name in (*carried, *shown)]

    _, first, along = scanned[0]
    initial = [as_tensor(build, x).value for _, x, _ in state]
    stacks = repeat(build, build.size(first.shape[along]), initial, step)[len(state) :]
    results = [
        _collected(Term(build, stack), *how)
        for stack, (_, *how) in zip(stacks, output, strict=True)
    ]
    return results[0] if len(results) == 1 else results


def _collected(stack: Term, kind: str, axis: int = 0, chunk: int = 1) -> Term:
    if kind == "last":
        return stack.op("Gather", stack.build.size(-1))
    rows = _in_order(stack, 0, chunk)
    moved = rows.transpose(*range(1, axis + 1), 0, *range(axis + 1, rows.value.rank))
    return moved.op("Squeeze", [axis + 1])


@converts("tract_core_lstm_epilogue")
def _lstm_cell(preact: Term, c_prev: Term, hidden: int) -> list[Term]:
    enter, show, keep, new = split_evenly(preact, -1, 4)
    memory = keep.op("Sigmoid") * c_prev + enter.op("Sigmoid") * new.op("Tanh")
    return [
        term.reshape(*c_prev.shape) for term in (show.op("Sigmoid") * memory.op("Tanh"), memory)
    ]


@converts("tract_core_gru_epilogue")
def _gru_cell(xh: Term, rh: Term, h_prev: Term, hidden: int) -> Term:
    given, recalled = split_evenly(xh, -1, 3), split_evenly(rh, -1, 3)
    update, reset = ((given[at] + recalled[at]).op("Sigmoid") for at in (0, 1))
    new = (given[2] + reset * recalled[2]).op("Tanh")
    return ((1 - update) * new + update * h_prev).reshape(*h_prev.shape)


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
    how = {
        "layout": 1,
        "linear_before_reset": 1,
        "direction": "forward" if chunk > 0 else "reverse",
    }
    states, last = x.op_outputs(
        "GRU", *weights, bias, None, initial_h.reshape(-1, 1, hidden), **how
    )
    return [states.op("Squeeze", [2]), last]
