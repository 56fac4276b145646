"""Trace the body of a control-flow node, and turn the outer values that it reads into inputs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size, Symbolic
from emery.base.errors import LimitError
from emery.base.guards import Relation
from emery.base.types import Boxed, Type, to_partial
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code

# Each loop retraces its body until its types converge, so nested loops multiply the work.
MAX_TRACES = 256

# Adds a body's nodes, given its arguments, and returns its results. It may read outer values.
Subgraph = Callable[[GraphBuilder, Sequence[Value]], list[Value]]


class OpenBody(NamedTuple):
    """A traced body that still reads values of the enclosing graphs directly."""

    graph: Graph
    own_symbols: set[str]  # Bound inside the body, and meaningless outside it.

    @property
    def results(self) -> list[Value]:
        return list(self.graph.outputs.values())

    @property
    def result_types(self) -> list[Boxed]:
        """The results' types as seen from outside, where the body's own symbols are unknown."""
        return [to_partial(value.type, self.own_symbols) for value in self.results]


def trace_body(
    outer: GraphBuilder,
    parameters: Sequence[Type],
    subgraph: Subgraph,
    attempt: int = 1,
    broadcast_results: Mapping[Size, Size] | None = None,
) -> OpenBody:
    """Build a body's graph by calling `subgraph` on new inputs of the types `parameters`.

    Each size that those types leave unknown gets a symbol, which is bound when the body is entered.
    `attempt` counts the traces of this body, which multiply with those of the enclosing bodies.
    """
    enclosing = outer.graph
    if enclosing.trace_count * attempt > MAX_TRACES:
        raise LimitError(f"its loop-carried types do not converge in {MAX_TRACES} traces")
    graph = Graph(
        enclosing.operators,
        guards=enclosing.guards,
        broadcast_results=broadcast_results or enclosing.broadcast_results,
        serial_numbers=enclosing.serial_numbers,
        folding_budget=enclosing.folding_budget,
        trace_count=enclosing.trace_count * attempt,
    )
    builder, context = GraphBuilder(graph), outer.inference_context("")
    builder.origins, builder.is_branch = outer.origins, outer.is_branch or not parameters
    graph.inputs = [Value.of(builder.new_name(), context.resolve(t)) for t in parameters]
    results = subgraph(builder, list(graph.inputs))
    graph.outputs = {str(position): value for position, value in enumerate(results)}
    remove_dead_code(graph)
    defined = {name for node in graph.nodes for name in node.new_symbols}
    return OpenBody(graph, defined.union(context.new_symbols))


def trace_branch(outer: GraphBuilder, subgraph: Subgraph) -> OpenBody:
    """Trace a body without parameters, using what it requires of the sizes that it broadcasts.

    Attention broadcasts its scores with a mask, and then requires the result to be as long as the
    keys. Elsewhere the two lengths are speculated to be equal, which lets the mask fuse. But what
    holds in one branch need not hold for the model's inputs, so the branch is traced again.
    """
    body = trace_body(outer, [], subgraph)
    deciding = {
        requirement: (either, size)
        for requirement in body.graph.requirements
        if requirement.relation is Relation.EQUAL
        and body.own_symbols.isdisjoint(requirement.symbols)
        for either, size in itertools.permutations((requirement.left, requirement.right))
        if isinstance(either, Symbolic)
        and isinstance(size, Symbolic)
        and dim.broadcast(either, size) == either
    }
    # Nested branches would multiply the traces.
    if not deciding or outer.graph.trace_count > 1:
        return body
    body = trace_body(outer, [], subgraph, 2, dict(deciding.values()))
    body.graph.requirements |= dict.fromkeys(deciding)
    return body


def close_over_captures(*graphs: Graph) -> list[Value]:
    """Make the outer values that the graphs read the last inputs of each, and return them.

    Values whose elements are known are copied into the graphs as constants instead.
    """
    outer_values = dict.fromkeys(value for graph in graphs for value in _outer_values(graph))
    captures = [value for value in outer_values if value.known is None]
    for graph in graphs:
        inner = {value: Value.of(value.name, value.type, value.known) for value in outer_values}
        for node in graph.nodes:
            node.inputs = [value and inner.get(value, value) for value in node.inputs]
        graph.outputs = {name: inner.get(value, value) for name, value in graph.outputs.items()}
        graph.inputs += [inner[value] for value in captures]
        taken: set[str] = set()
        for value in graph.inputs:  # A plan finds its inputs by name.
            while value.name in taken:
                value.name += "'"
            taken.add(value.name)
    return captures


def _outer_values(graph: Graph) -> list[Value]:
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    read = [*(value for node in graph.nodes for value in node.operands), *graph.outputs.values()]
    return [value for value in read if value not in own and not value.is_constant]
