"""Control flow. If, Loop and Scan become the nodes Branch and Repeat, whose bodies are graphs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOLEANS, I64
from emery.base.errors import (
    DtypeMismatchError,
    Error,
    LimitError,
    ModelError,
    UnsupportedOperatorError,
)
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.operator import Trait
from emery.ir.subgraphs import OpenBody, Subgraph, close_over_captures, trace_body
from emery.ir.types import (
    Boxed,
    PartialTensorType,
    TensorType,
    Type,
    UnknownType,
    join,
    runtime_type,
    to_partial,
)
from emery.ops.checks import check_rank, check_scalar, common_dtype, known_size, resolve_axis
from emery.ops.registry import Function, composite, operator
from emery.ops.windows import Integers


class Body(Protocol):
    """What an attribute that holds a graph is when its node runs."""

    def __call__(self, *arguments: Any) -> list[Any]: ...

    def no_rows(self, position: int) -> ndarray:
        """A stack of none of the results at `position`."""


class DeferredGraph:
    """An attribute for a graph that can be made only when its arguments' types are known."""

    def __init__(self, make: Callable[[Sequence[Any]], Graph], pending: Sequence[int]) -> None:
        self.make, self._pending = make, pending

    def key(self, arguments: Sequence[Any]) -> tuple[Boxed, ...]:
        return tuple(runtime_type(arguments[position]) for position in self._pending)

    def __repr__(self) -> str:
        return "<graph made when run>"


def _runs_graphs(name: str) -> Callable[[Function], Function]:
    """Whoever makes such a node has worked out its results' types, and states them."""
    return operator(name, lambda *_, types, **__: list(types), Trait.CONTROL | Trait.INTERNAL)


@_runs_graphs("Branch")
def _branch(
    condition: ndarray, *inputs: Any, then_branch: Any, else_branch: Any, captures: int, types: Any
) -> list[Any]:
    return (then_branch if condition.item() else else_branch)(*inputs)


@_runs_graphs("Fail")
def _fail(*, error: Any, types: Any) -> NoReturn:
    raise type(error)(str(error))


@_runs_graphs("Deferred")
def _deferred(*arguments: Any, body: Any, types: Any) -> list[Any]:
    return body(*arguments)


@_runs_graphs("Repeat")
def _repeat(
    most: ndarray, condition: ndarray, *inputs: Any, body: Any, captures: int, types: Any
) -> list[Any]:
    carried = len(inputs) - captures
    state, captured = inputs[:carried], inputs[carried:]
    stacks: list[list[ndarray]] = [[] for _ in types[carried:]]
    for iteration in range(most.item()):
        if not condition.item():
            break
        condition, *results = body(np.array(iteration, I64), *state, *captured)
        state = tuple(results[:carried])
        for stack, row in zip(stacks, results[carried:], strict=True):
            stack.append(row)
    numbered = enumerate(stacks, 1 + carried)
    return [*state, *(np.stack(rows) if rows else body.no_rows(at) for at, rows in numbered)]


def defer(
    build: GraphBuilder, subgraph: Subgraph, arguments: Sequence[Value], count: int
) -> list[Value]:
    """The `count` results of `subgraph`, which is added to no graph until its arguments exist."""
    fed = [value for value in arguments if value.known is None]
    # The copies have no producers, so that they keep nothing of this graph alive.
    held = [Value.of(value.name, value.type, value.known) for value in arguments]
    empty = GraphBuilder(Graph(build.graph.operators, serial_numbers=build.graph.serial_numbers))
    empty.origins = build.origins
    pending = [
        at
        for at, value in enumerate(fed)
        if isinstance(value.boxed, UnknownType | PartialTensorType)
    ]

    def with_constants(builder: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        rest = iter(parameters)
        return subgraph(builder, [next(rest) if v.known is None else v for v in held])

    def make(key: Sequence[Boxed]) -> Graph:
        types = [value.type for value in held if value.known is None]
        for position, type_ in zip(pending, key, strict=True):
            types[position] = type_
        return trace_body(empty, types, with_constants).graph

    attributes = {"body": DeferredGraph(make, pending), "types": [UnknownType()] * count}
    return build.apply("Deferred", fed, attributes)


def _with_bodies(
    build: GraphBuilder, name: str, inputs: list[Value], types: Sequence[Type], **bodies: Graph
) -> list[Value]:
    captures = close_over_captures(*bodies.values())
    attributes = {**bodies, "captures": len(captures), "types": types}
    return build.apply(name, [*inputs, *captures], attributes)


def _checked_condition(build: GraphBuilder, condition: Value) -> Value:
    if not condition.boxed:
        common_dtype([condition], BOOLEANS)
        with build.requiring("If") as context:
            check_scalar(context, condition)
    return condition


@composite("If", Trait.CONTROL)
def choose(
    build: GraphBuilder, condition: Value, *, then_branch: Any, else_branch: Any
) -> list[Value]:
    if _checked_condition(build, condition).scalar is not None:
        return (then_branch if condition.scalar else else_branch)(build, [])
    outcomes = [_attempt(build, branch) for branch in (then_branch, else_branch)]
    sound = [outcome for outcome in outcomes if isinstance(outcome, OpenBody)]
    if not sound:
        raise next(outcome for outcome in outcomes if isinstance(outcome, Error))
    first, last = sound[0].result_types, sound[-1].result_types
    if len(first) != len(last):
        raise ModelError(f"its branches have {len(first)} and {len(last)} outputs")
    types = list(map(join, first, last))

    def failing(error: Error) -> OpenBody:
        attributes = {"error": error.with_traceback(None), "types": types}
        return trace_body(build, [], lambda inner, _: inner.apply("Fail", [], attributes))

    graphs = [(item if isinstance(item, OpenBody) else failing(item)).graph for item in outcomes]
    return _with_bodies(
        build, "Branch", [condition], types, then_branch=graphs[0], else_branch=graphs[1]
    )


def _attempt(build: GraphBuilder, branch: Subgraph) -> OpenBody | Error:
    """A branch may be meant for other sizes than these. That is an error only if it is taken."""
    try:
        return trace_body(build, [], branch)
    except (UnsupportedOperatorError, LimitError):
        raise
    except Error as error:
        return error


@composite("Loop", Trait.CONTROL)
def loop(
    build: GraphBuilder,
    most: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    body: Any,
) -> list[Value]:
    if None in initial:
        raise ModelError("an initial value is missing")

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, *state = parameters
        # The body runs only while the condition holds.
        results = body(inner, [iteration, inner.constant(True), *state])
        if len(results) <= len(state):
            raise ModelError(f"its body has {len(results)} outputs, but {len(state)} are carried")
        _checked_condition(inner, results[0])
        return results

    # A size that one pass changes becomes unknown, until the body gives back what it is given.
    carried = [to_partial(value.type) for value in initial]
    for number in itertools.count(1):
        attempt = trace_body(build, [TensorType(I64, ()), *carried], step, number)
        widened = list(map(join, carried, attempt.result_types[1:]))
        if widened == carried:
            break
        carried = widened
    condition = _checked_condition(build, condition or build.constant(True))
    with build.requiring("Loop") as context:
        limit = most and known_size(context, most)
    runs_out = limit is not None and condition.scalar and attempt.results[0].scalar
    count = dim.maximum(limit, 0) if runs_out and limit is not None else None
    types = [*carried, *(_stacked(row, count) for row in attempt.result_types[1 + len(carried) :])]
    most = most or build.constant(np.iinfo(I64).max, I64)
    return _with_bodies(build, "Repeat", [most, condition, *initial], types, body=attempt.graph)


def _stacked(row: Boxed, count: Size | None) -> Type:
    if isinstance(row, PartialTensorType):
        return row if row.axes is None else PartialTensorType(row.element, (count, *row.axes))
    if isinstance(row, UnknownType):
        return row
    raise DtypeMismatchError(f"a scan output is a {row}, but must be a tensor")


def repeat(
    build: GraphBuilder, count: Value, initial: Sequence[Value], step: Subgraph
) -> list[Value]:
    """A Loop without a condition. `step` takes the iteration's number and the carried values."""

    def body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, holds, *state = parameters
        return [holds, *step(inner, [iteration, *state])]

    return loop(build, count, None, *initial, body=body)


def repeat_while(
    build: GraphBuilder, test: Subgraph, initial: Sequence[Value], step: Subgraph
) -> list[Value]:
    """A Loop without a count. `test` and `step` take the carried values."""

    def body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        results = step(inner, parameters[2:])
        return [test(inner, results[: len(initial)])[0], *results]

    return loop(build, None, test(build, initial)[0], *initial, body=body)


def _reversed(build: GraphBuilder, x: Value) -> Value:
    return build.op("Slice", x, [-1], [np.iinfo(I64).min], [0], [-1])


def _moved(build: GraphBuilder, x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    moving = order.pop(resolve_axis(source, x.rank))
    order.insert(resolve_axis(destination, x.rank), moving)
    return build.transpose(x, order)


@composite("Scan", Trait.CONTROL)
def scan(
    build: GraphBuilder,
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Integers = None,
    scan_input_directions: Integers = None,
    scan_output_axes: Integers = None,
    scan_output_directions: Integers = None,
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    initial, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for at, (axis, backwards) in _each(scanned, scan_input_axes, scan_input_directions):
        rows = _moved(build, scanned[at], axis, 0)
        scanned[at] = _reversed(build, rows) if backwards else rows
        with build.requiring("Scan") as context:
            context.require_equal(rows.shape[0], scanned[0].shape[0], "the scanned lengths")

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, *state = parameters
        return body(inner, [*state, *(inner.op("Gather", x, iteration) for x in scanned)])

    results = repeat(build, build.size(scanned[0].shape[0]), initial, step)
    final, stacks = results[: len(initial)], results[len(initial) :]
    for at, (axis, backwards) in _each(stacks, scan_output_axes, scan_output_directions):
        if axis or backwards:
            stacks[at] = _when_ranked(build, stacks[at], axis, backwards)
    return [*final, *stacks]


def _when_ranked(build: GraphBuilder, stack: Value, axis: int, backwards: int) -> Value:
    def arrange(inner: GraphBuilder, rows: Sequence[Value]) -> list[Value]:
        return [_moved(inner, _reversed(inner, *rows) if backwards else rows[0], 0, axis)]

    return (defer(build, arrange, [stack], 1) if stack.boxed else arrange(build, [stack]))[0]


def _each(values: Sequence[Value], *settings: Integers) -> list[tuple[int, tuple[int, ...]]]:
    filled = [[0] * len(values) if given is None else given for given in settings]
    if any(len(given) != len(values) for given in filled):
        raise ModelError(f"it needs an axis and a direction for each of {len(values)} tensors")
    return list(enumerate(zip(*filled, strict=True)))


def scan_batches(
    build: GraphBuilder, lengths: Value | None, inputs: Sequence[Value], **attributes: Any
) -> list[Value]:
    """Scan as opset 8 had it: over a batch of sequences, each of which may end early."""
    states = len(inputs) - attributes["num_scan_inputs"]
    check_rank(inputs[-1], 2)
    batch, longest = inputs[-1].shape[:2]

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        items = [inner.op("Gather", x, parameters[0]) for x in inputs]
        if lengths is None:
            return inner.apply("Scan", items, attributes)
        length = inner.reshape(inner.op("Gather", lengths, parameters[0]), [1])
        items[states:] = (inner.op("Slice", x, [0], length, [0]) for x in items[states:])
        results = inner.apply("Scan", items, attributes)
        padded = (
            inner.op("Pad", x, [0, longest - x.shape[0]], None, [0]) for x in results[states:]
        )
        return [*results[:states], *padded]

    return repeat(build, build.size(batch), [], step)
