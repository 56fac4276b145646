"""Rebuild a graph for chunks, node by node, following the time axis from inputs to outputs."""

from dataclasses import dataclass

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.errors import ModelError, error_context
from emery.base.guards import Relation, Requirement
from emery.executable.model import HistoryBuffer
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import remove_dead_code, rewrite
from emery.ops.checks import shape_with_size
from emery.passes.simplification.constant_folding import fold_known
from emery.passes.streaming.builder import (
    StreamBuilder,
    StreamedTensor,
    not_streamable,
)
from emery.passes.streaming.frame_counter import FrameCounter, FrameSchedule
from emery.passes.streaming.rules import RULES, RuleContext, stream_per_frame
from emery.passes.symbolic_sizes import sizes_in


@dataclass(frozen=True)
class StreamingGraph:
    """The graph of one call of a stream, and what the runtime needs in order to feed it."""

    # Besides the model's inputs and outputs, it has the history buffers and the carried state.
    graph: Graph
    # Its per-call symbols, as expressions in `BEFORE`, `AFTER`, `STARTED` and `FINAL`.
    sizes: dict[str, Size]
    histories: list[HistoryBuffer]
    # The names of recurrent state. Each is both an output, and an input of the next call.
    carried: list[str]
    # The outputs that have a time axis. The others are valid only after the flush.
    streamed_outputs: dict[str, FrameSchedule]
    # What the transformation assumed about the whole signal.
    flush_requirements: list[Requirement]


def to_streaming_graph(original: Graph, symbol: str) -> StreamingGraph:
    """Build the graph of one call, where `symbol` is the signal's length.

    The original graph's nodes are reused, so it must not be used afterwards.
    """
    rewrite(original, [fold_known])
    graph = Graph(original.operators, serial_numbers=original.serial_numbers)
    counter = FrameCounter(symbol)
    names = [*(value.name for value in original.inputs), *original.outputs]
    # With a prefix as long as the model's longest name, the new inputs' names cannot collide.
    builder = StreamBuilder(graph, counter, prefix="_" * max(map(len, names)))
    replacements: dict[Value, StreamedTensor | Value] = {
        value: _stream_input(builder, value) for value in original.inputs
    }
    valid_at_flush: set[Value] = set()  # Values with no time axis that depend on the whole signal.
    for node in original.nodes:
        context = RuleContext(
            node, [value and replacements.get(value, value) for value in node.inputs]
        )
        needs_flush = not valid_at_flush.isdisjoint(node.operands)
        with error_context(node):
            results = _stream_node(builder, context, needs_flush)
        replacements.update(zip(node.outputs, results, strict=True))
        if needs_flush or context.streamed:
            valid_at_flush.update(
                value for value in node.outputs if isinstance(replacements[value], Value)
            )
    streamed_outputs = {}
    for name, value in original.outputs.items():
        result = replacements.get(value, value)
        with error_context(f"the output {name!r}"):
            graph.outputs[name] = _output_value(counter, result)
        if isinstance(result, StreamedTensor):
            streamed_outputs[name] = result.schedule
    graph.requirements = {
        item: None for item in original.requirements if symbol not in item.symbols
    }
    graph.typical_sizes = dict.fromkeys(counter.sizes, tuning.TYPICAL_STREAM_FRAMES)
    remove_dead_code(graph)
    return StreamingGraph(
        graph,
        counter.sizes,
        builder.histories,
        builder.carried,
        streamed_outputs,
        builder.flush_requirements,
    )


def _stream_input(builder: StreamBuilder, value: Value) -> StreamedTensor | Value:
    """Add an input to the new graph, with a chunk's length if it has a time axis."""
    counter = builder.counter
    axes = [axis for axis, size in enumerate(value.shape) if counter.uses_length(size)]
    if not axes:
        builder.graph.inputs.append(value)
        return value
    rate = dim.exact_quotient(value.shape[axes[0]], counter.length)
    if len(axes) > 1 or not isinstance(rate, int) or rate < 1:
        raise ModelError(
            f"input {value.name!r} is {value.type}, but a stream needs one axis of it "
            f"to be {counter.symbol} or a multiple of that"
        )
    count = rate * counter.count(FrameSchedule(counter.length, counter.length))
    chunk = Value(value.name, value.dtype, shape_with_size(value, axes[0], count))
    builder.graph.inputs.append(chunk)
    return StreamedTensor(
        chunk, axes[0], FrameSchedule(rate * counter.length, rate * counter.length), count
    )


def _stream_node(
    builder: StreamBuilder, context: RuleContext, needs_flush: bool
) -> list[StreamedTensor | Value]:
    """Add a node's streamed form. `needs_flush` says that an input is valid only at the end."""
    node, counter = context.node, builder.counter
    if node.op.traits & (Trait.RANDOM | Trait.STATEFUL):
        raise not_streamable("it would compute other values for chunks than for the whole signal")
    if not context.streamed and not any(map(counter.uses_length, sizes_in(node))):
        return list(_keep_node(builder, node, context.values))
    if needs_flush:
        raise not_streamable("it needs a result that is known only when the signal ends")
    if node.new_symbols and node.op.name != "WhileLoop":
        raise not_streamable("the size of its result depends on the data")
    builder.origins, builder.subject = node.origins, repr(node)
    results = RULES[node.op.name](builder, context) if node.op.name in RULES else None
    if results is None and not context.streamed:
        raise not_streamable("it uses the length of the whole signal")
    results = stream_per_frame(builder, context) if results is None else results
    # Windows fit by construction, so AT_LEAST requirements hold. Any other one on a per-call size
    # ties it to a tensor that is not streamed.
    for item in builder.graph.requirements:
        is_per_call = counter.is_per_call(item.left) or counter.is_per_call(item.right)
        if is_per_call and item.relation is not Relation.AT_LEAST:
            raise not_streamable("it needs a signal of a fixed length")
    builder.graph.requirements.clear()
    return list(results)


def _keep_node(builder: StreamBuilder, node: Node, inputs: list[Value | None]) -> list[Value]:
    """Add a node that has no time axis as it is, with its inputs replaced."""
    node.inputs = inputs
    builder.nodes.append(node)
    return node.outputs


def _output_value(counter: FrameCounter, result: StreamedTensor | Value) -> Value:
    if isinstance(result, Value):
        if any(map(counter.uses_length, sizes_in(result))):
            raise not_streamable("it contains the length of the whole signal")
        return result
    if result.outer != 1:
        raise not_streamable("its time axis is merged with an outer axis")
    return result.value
