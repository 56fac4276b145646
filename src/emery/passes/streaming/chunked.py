"""Rebuild a graph node by node, following the axis of time from the inputs to the outputs."""

from dataclasses import dataclass

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.errors import ModelError, error_context
from emery.base.guards import Relation, Requirement
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import remove_dead_code, rewrite
from emery.ops.checks import with_size
from emery.passes.simplification.constant_folding import fold_known
from emery.passes.streaming.clock import Clock, Pace
from emery.passes.streaming.flows import Flow, Flows, HistoryBuffer, refusal
from emery.passes.streaming.mentions import sizes_in
from emery.passes.streaming.rules import RULES, Call, per_frame


@dataclass(frozen=True)
class StreamingGraph:
    """Beside the model's own inputs and outputs, `graph` has `tapes` and `carried` values.

    `sizes` gives its symbols in the clock's counters. `flowing` holds the outputs that have an axis
    of time; the others are right after the last call. `at_flush` is what the rebuilding took for
    granted of the whole signal.
    """

    graph: Graph
    sizes: dict[str, Size]
    histories: list[HistoryBuffer]
    carried: list[str]
    streamed_outputs: dict[str, Pace]
    flush_requirements: list[Requirement]


def to_streaming_graph(whole: Graph, symbol: str) -> StreamingGraph:
    """`whole` is used up."""
    rewrite(whole, [fold_known])
    graph, clock = Graph(whole.operators, serial_numbers=whole.serial_numbers), Clock(symbol)
    names = [*(value.name for value in whole.inputs), *whole.outputs]
    build = Flows(graph, clock, prefix="_" * max(map(len, names)))
    rebuilt: dict[Value, Flow | Value] = {value: _input(build, value) for value in whole.inputs}
    at_end: set[Value] = set()
    for node in whole.nodes:
        call = Call(node, [value and rebuilt.get(value, value) for value in node.inputs])
        waits = not at_end.isdisjoint(node.operands)
        with error_context(node):
            results = _rebuild(build, call, waits)
        rebuilt.update(zip(node.outputs, results, strict=True))
        if waits or call.flows:
            at_end.update(value for value in node.outputs if isinstance(rebuilt[value], Value))
    flowing = {}
    for name, value in whole.outputs.items():
        result = rebuilt.get(value, value)
        with error_context(f"the output {name!r}"):
            graph.outputs[name] = _output(clock, result)
        if isinstance(result, Flow):
            flowing[name] = result.pace
    graph.requirements = {item: None for item in whole.requirements if symbol not in item.symbols}
    graph.typical_sizes = dict.fromkeys(clock.sizes, tuning.TYPICAL_STREAM_FRAMES)
    remove_dead_code(graph)
    return StreamingGraph(graph, clock.sizes, build.tapes, build.carried, flowing, build.at_flush)


def _input(build: Flows, value: Value) -> Flow | Value:
    clock = build.clock
    axes = [axis for axis, size in enumerate(value.shape) if clock.is_timed(size)]
    if not axes:
        build.graph.inputs.append(value)
        return value
    rate = dim.exact_quotient(value.shape[axes[0]], clock.time)
    if len(axes) > 1 or not isinstance(rate, int) or rate < 1:
        raise ModelError(
            f"input {value.name!r} is {value.type}, but a stream needs one axis of it "
            f"to be {clock.symbol} or a multiple of that"
        )
    count = rate * clock.count(Pace(clock.time, clock.time))
    build.graph.inputs.append(
        chunk := Value(value.name, value.dtype, with_size(value, axes[0], count))
    )
    return Flow(chunk, axes[0], Pace(rate * clock.time, rate * clock.time), count)


def _rebuild(build: Flows, call: Call, waits: bool) -> list[Flow | Value]:
    node, clock = call.node, build.clock
    if node.op.traits & (Trait.RANDOM | Trait.STATEFUL):
        raise refusal("it would give each chunk other values than it gives a whole signal")
    if not call.flows and not any(map(clock.is_timed, sizes_in(node))):
        return list(_kept(build, node, call.values))
    if waits:
        raise refusal("it needs a result that is known only when the signal ends")
    if node.new_symbols and node.op.name != "Repeat":
        raise refusal("the size of its result depends on the data")
    build.origins, build.subject = node.origins, repr(node)
    results = RULES[node.op.name](build, call) if node.op.name in RULES else None
    if results is None and not call.flows:
        raise refusal("it uses the length of the whole signal")
    results = per_frame(build, call) if results is None else results
    # That windows fit holds by construction. Equalities are with something that does not flow.
    for item in build.graph.requirements:
        is_counted = clock.is_counted(item.left) or clock.is_counted(item.right)
        if is_counted and item.relation is not Relation.AT_LEAST:
            raise refusal("it needs a signal of one certain length")
    build.graph.requirements.clear()
    return list(results)


def _kept(build: Flows, node: Node, inputs: list[Value | None]) -> list[Value]:
    node.inputs = inputs
    build.nodes.append(node)
    return node.outputs


def _output(clock: Clock, result: Flow | Value) -> Value:
    if isinstance(result, Value):
        if any(map(clock.is_timed, sizes_in(result))):
            raise refusal("it holds the length of the whole signal")
        return result
    if result.outer != 1:
        raise refusal("it holds several signals on one axis, one after another")
    return result.value
