"""Control flow: If and Loop.

They are decomposed into internal conditional and loop operators whose bodies are `Graph`s. The
values that a body captures from outer scopes become the last inputs of its node.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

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
from emery.base.memory import check_memory_fits
from emery.base.types import (
    Boxed,
    PartialTensorType,
    TensorType,
    Type,
    UnknownType,
    join,
    runtime_type,
    to_partial,
)
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.operator import Trait
from emery.ir.subgraphs import OpenBody, Subgraph, close_over_captures, trace_body, trace_branch
from emery.ops.checks import check_scalar, common_dtype, known_size
from emery.ops.registry import Function, composite, operator

UNLIMITED_TRIP_COUNT = np.iinfo(I64).max
_BYTES_PER_ARRAY = 200  # The approximate size of a NumPy array object.


class DeferredGraph:
    """A graph attribute that is built at run time, once its arguments' types are known.

    `build_graph` takes the result of `key`.
    """

    def __init__(
        self, build_graph: Callable[[Sequence[Any]], Graph], deferred_positions: Sequence[int]
    ) -> None:
        self.build_graph = build_graph
        self._deferred_positions = deferred_positions

    def key(self, arguments: Sequence[Any]) -> tuple[Boxed, ...]:
        """Return the run-time types of those arguments whose types were incomplete at load time."""
        return tuple(runtime_type(arguments[position]) for position in self._deferred_positions)

    def __repr__(self) -> str:
        return "<graph built at run time>"


def _control_operator(name: str) -> Callable[[Function], Function]:
    """Register an internal control flow operator. Its attribute `types` gives its output types."""
    return operator(name, lambda *_, types, **__: list(types), Trait.CONTROL | Trait.INTERNAL)


@_control_operator("IfThenElse")
def _if_then_else(
    condition: ndarray, *inputs: Any, then_branch: Any, else_branch: Any, captures: int, types: Any
) -> list[Any]:
    """Run one of two bodies. The inputs after the condition are the captured values."""
    return (then_branch if condition.item() else else_branch)(*inputs)


@_control_operator("Fail")
def _fail(*, error: Any, types: Any) -> NoReturn:
    """Raise the error that a branch gave at load time, now that the branch is taken."""
    raise type(error)(str(error))


@_control_operator("DeferredSubgraph")
def _deferred_subgraph(*arguments: Any, body: Any, types: Any) -> list[Any]:
    """Run a `DeferredGraph`."""
    return body(*arguments)


@_control_operator("WhileLoop")
def _while_loop(
    max_trip_count: ndarray,
    condition: ndarray,
    *inputs: Any,
    body: Any,
    captures: int,
    types: Any,
    appended: Sequence[int] = (),
) -> list[Any]:
    """Run a loop. `inputs` are the loop-carried values, followed by the captured ones.

    The body takes the iteration number and those values. It returns the next condition, the next
    loop-carried values, and one element of each scan output. If there is no iteration, the
    body's `empty_scan_output` gives the scan outputs.

    `appended` has the positions of the loop-carried values of which the body returns only what it
    appends, so that no iteration copies the rest. It is given such a sequence empty.
    """
    carried = len(inputs) - captures
    state, captured = list(inputs[:carried]), inputs[carried:]
    growing = {position: _Growing(state[position]) for position in appended}
    scan_outputs: list[list[ndarray]] = [[] for _ in types[carried:]]
    collected_bytes = 0
    for iteration in range(max_trip_count.item()):
        if not condition.item():
            break
        for position, so_far in growing.items():
            state[position] = [] if isinstance(state[position], list) else so_far.contents
        condition, *results = body(np.array(iteration, I64), *state, *captured)
        state = results[:carried]
        for position, so_far in growing.items():
            so_far.extend(state[position])
        for scan_output, row in zip(scan_outputs, results[carried:], strict=True):
            scan_output.append(row)
        # The rows may be views of one array, which would grow only when they are joined.
        collected_bytes += sum(_BYTES_PER_ARRAY + row.nbytes for row in results[carried:])
        check_memory_fits(collected_bytes)
    for position, so_far in growing.items():
        state[position] = so_far.contents
    numbered = enumerate(scan_outputs, 1 + carried)  # By position among the body's results.
    return [
        *state,
        *(np.stack(rows) if rows else body.empty_scan_output(i) for i, rows in numbered),
    ]


class _Growing:
    """A sequence, or the first axis of a tensor, that grows in amortized constant time."""

    def __init__(self, initial: list[Any] | ndarray) -> None:
        self.contents = list(initial) if isinstance(initial, list) else initial
        self._room: Any = initial  # For a tensor. It is full, so the first rows replace it.
        self._listed_bytes = 0

    def extend(self, added: Any) -> None:
        if isinstance(self.contents, list):
            self._listed_bytes += sum(_BYTES_PER_ARRAY + getattr(x, "nbytes", 0) for x in added)
            check_memory_fits(self._listed_bytes)
            self.contents += added
        elif len(added):
            start, end = len(self.contents), len(self.contents) + len(added)
            if end > len(self._room):
                check_memory_fits(added[:1].nbytes * (end + start))
                self._room = np.empty((end + start, *added.shape[1:]), added.dtype)
                self._room[:start] = self.contents
            self._room[start:end] = added
            self.contents = self._room[:end]


def defer_subgraph(
    build: GraphBuilder, subgraph: Subgraph, arguments: Sequence[Value], count: int
) -> list[Value]:
    """Add a node that builds and runs `subgraph` at run time, and return its `count` results.

    This is for arguments whose rank or dtype is unknown at load time.
    """
    # Symbolic sizes are passed although they are known, so that passes see their symbols in use.
    runtime_inputs = [value for value in arguments if value.array is None]
    # The copies have no producers, so that they keep nothing of this graph alive.
    copies = [Value.of(value.name, value.type, value.known) for value in arguments]
    empty_builder = GraphBuilder(
        Graph(build.graph.operators, serial_numbers=build.graph.serial_numbers)
    )
    empty_builder.origins = build.origins
    deferred_positions = [
        i
        for i, value in enumerate(runtime_inputs)
        if isinstance(value.boxed, UnknownType | PartialTensorType)
    ]

    def with_constants(builder: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        given = dict(zip((v for v in copies if v.array is None), parameters, strict=True))
        return subgraph(builder, [given[v] if v.known is None else v for v in copies])

    def build_graph(key: Sequence[Boxed]) -> Graph:
        types = [value.type for value in copies if value.array is None]
        for position, type_ in zip(deferred_positions, key, strict=True):
            types[position] = type_
        return trace_body(empty_builder, types, with_constants).graph

    attributes = {
        "body": DeferredGraph(build_graph, deferred_positions),
        "types": [UnknownType()] * count,
    }
    return build.apply("DeferredSubgraph", runtime_inputs, attributes)


def add_with_bodies(
    build: GraphBuilder, name: str, inputs: list[Value], types: Sequence[Type], **attributes: Any
) -> list[Value]:
    """Add a control flow node, passing the values that its bodies capture as extra inputs."""
    captures = close_over_captures(*(x for x in attributes.values() if isinstance(x, Graph)))
    attributes |= {"captures": len(captures), "types": types}
    return build.apply(name, [*inputs, *captures], attributes)


def _check_condition(build: GraphBuilder, condition: Value) -> Value:
    """Check that `condition` is a single Boolean, unless it is boxed, and return it."""
    if not condition.boxed:
        common_dtype([condition], BOOLEANS)
        with build.requirements_for("If") as context:
            check_scalar(context, condition)
    return condition


@composite("If", Trait.CONTROL)
def if_(
    build: GraphBuilder, condition: Value, *, then_branch: Any, else_branch: Any
) -> list[Value]:
    """Inline the branch that a constant condition selects, or else trace both branches."""
    if _check_condition(build, condition).scalar is not None:
        return (then_branch if condition.scalar else else_branch)(build, [])
    outcomes = [_try_trace(build, branch) for branch in (then_branch, else_branch)]
    traced = [outcome for outcome in outcomes if isinstance(outcome, OpenBody)]
    if not traced:
        raise next(outcome for outcome in outcomes if isinstance(outcome, Error))
    first, last = traced[0].result_types, traced[-1].result_types
    if len(first) != len(last):
        raise ModelError(f"its branches have {len(first)} and {len(last)} outputs")
    types = list(map(join, first, last))

    def trace_failure(error: Error) -> OpenBody:
        attributes = {"error": error.with_traceback(None), "types": types}
        return trace_body(build, [], lambda inner, _: inner.apply("Fail", [], attributes))

    graphs = [
        (item if isinstance(item, OpenBody) else trace_failure(item)).graph for item in outcomes
    ]
    return add_with_bodies(
        build, "IfThenElse", [condition], types, then_branch=graphs[0], else_branch=graphs[1]
    )


def _try_trace(build: GraphBuilder, branch: Subgraph) -> OpenBody | Error:
    """Trace a branch, and return its error instead of raising it.

    A branch may be meant for other input sizes, which is an error only if it is taken.
    """
    try:
        return trace_branch(build, branch)
    except (UnsupportedOperatorError, LimitError):
        raise
    except Error as error:
        return error


@composite("Loop", Trait.CONTROL)
def loop(
    build: GraphBuilder,
    max_trip_count: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    body: Any,
) -> list[Value]:
    """Trace the body until its loop-carried types are stable, and add a WhileLoop."""
    if None in initial:
        raise ModelError("an initial value is missing")

    def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, *state = parameters
        # The body runs only while the condition holds.
        results = body(inner, [iteration, inner.constant(True), *state])
        if len(results) <= len(state):
            raise ModelError(f"its body has {len(results)} outputs, but {len(state)} are carried")
        _check_condition(inner, results[0])
        return results

    # Widen the loop-carried types to a fixed point: a size that the body changes becomes unknown.
    carried = [to_partial(value.type) for value in initial]
    for attempt in itertools.count(1):
        trace = trace_body(build, [TensorType(I64, ()), *carried], iterate, attempt)
        widened = list(map(join, carried, trace.result_types[1:]))
        if widened == carried:
            break
        carried = widened
    condition = _check_condition(build, condition or build.constant(True))
    with build.requirements_for("Loop") as context:
        trip_count = max_trip_count and known_size(context, max_trip_count)
    runs_to_limit = trip_count is not None and condition.scalar and trace.results[0].scalar
    count = dim.maximum(trip_count, 0) if runs_to_limit and trip_count is not None else None
    types = [
        *carried,
        *(_scan_output_type(item, count) for item in trace.result_types[1 + len(carried) :]),
    ]
    max_trip_count = max_trip_count or build.constant(UNLIMITED_TRIP_COUNT, I64)
    return add_with_bodies(
        build, "WhileLoop", [max_trip_count, condition, *initial], types, body=trace.graph
    )


def _scan_output_type(element: Boxed, count: Size | None) -> Type:
    """Return the type of a scan output of `count` elements. None means an unknown count."""
    if isinstance(element, PartialTensorType):
        return (
            element
            if element.axes is None
            else PartialTensorType(element.element, (count, *element.axes))
        )
    if isinstance(element, UnknownType):
        return element
    raise DtypeMismatchError(f"a scan output is a {element}, but must be a tensor")


def counted_loop(
    build: GraphBuilder, count: Value, initial: Sequence[Value], iterate: Subgraph
) -> list[Value]:
    """Build a Loop with a trip count and no condition.

    `iterate` takes the iteration number and the loop-carried values.
    """

    def body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, condition, *state = parameters
        return [condition, *iterate(inner, [iteration, *state])]

    return loop(build, count, None, *initial, body=body)


def while_loop(
    build: GraphBuilder, test: Subgraph, initial: Sequence[Value], iterate: Subgraph
) -> list[Value]:
    """Build a Loop with a condition and no trip count.

    `test` and `iterate` both take the loop-carried values.
    """

    def body(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        results = iterate(inner, parameters[2:])
        return [test(inner, results[: len(initial)])[0], *results]

    return loop(build, None, test(build, initial)[0], *initial, body=body)
