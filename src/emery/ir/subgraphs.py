"""Make the body of a control-flow node, closed over what it reads from outside."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from emery.base.errors import LimitError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Boxed, Type, to_partial

MAX_TRACES = 256

# Adds nodes that compute results from arguments. It may read any value of the graphs around it.
Subgraph = Callable[[GraphBuilder, Sequence[Value]], list[Value]]


class OpenBody(NamedTuple):
    """A body that still reads outside values directly."""

    graph: Graph
    own_symbols: set[str]

    @property
    def results(self) -> list[Value]:
        return list(self.graph.outputs.values())

    @property
    def result_types(self) -> list[Boxed]:
        """As they are seen from outside."""
        return [to_partial(value.type, self.own_symbols) for value in self.results]


def trace_body(
    outer: GraphBuilder, parameters: Sequence[Type], subgraph: Subgraph, number: int = 1
) -> OpenBody:
    """Each size that `parameters` leave unknown gets a symbol, bound when the body is entered.

    `number` counts the drafts of one body, which multiply with those of the bodies around it.
    """
    around = outer.graph
    if around.trace_count * number > MAX_TRACES:
        raise LimitError(f"the types that its loops carry do not settle in {MAX_TRACES} passes")
    graph = Graph(
        around.operators,
        guards=around.guards,
        serial_numbers=around.serial_numbers,
        folding_budget=around.folding_budget,
        trace_count=around.trace_count * number,
    )
    builder, context = GraphBuilder(graph), outer.inference_context("")
    builder.origins = outer.origins
    graph.inputs = [Value.of(builder.new_name(), context.resolve(t)) for t in parameters]
    results = subgraph(builder, list(graph.inputs))
    graph.outputs = {str(position): value for position, value in enumerate(results)}
    remove_dead_code(graph)
    defined = {name for node in graph.nodes for name in node.new_symbols}
    return OpenBody(graph, defined.union(context.new_symbols))


def close_over_captures(*graphs: Graph) -> list[Value]:
    """Make what the graphs read from outside the last inputs of each, and return those values."""
    outside = dict.fromkeys(value for graph in graphs for value in _outside_values(graph))
    captures = [value for value in outside if value.known is None]
    for graph in graphs:
        inner = {value: Value.of(value.name, value.type, value.known) for value in outside}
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


def _outside_values(graph: Graph) -> list[Value]:
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    read = [*(value for node in graph.nodes for value in node.operands), *graph.outputs.values()]
    return [value for value in read if value not in own and not value.is_constant]
