"""Make the body of a control-flow node, closed over what it reads from outside."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from emery.base.errors import LimitError
from emery.ir.builder import Builder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Boxed, Type, outline

MAX_DRAFTS = 256

# Adds nodes that compute results from arguments. It may read any value of the graphs around it.
Subgraph = Callable[[Builder, Sequence[Value]], list[Value]]


class Draft(NamedTuple):
    """A body that still reads outside values directly."""

    graph: Graph
    own_symbols: set[str]

    @property
    def results(self) -> list[Value]:
        return list(self.graph.outputs.values())

    @property
    def result_types(self) -> list[Boxed]:
        """As they are seen from outside."""
        return [outline(value.type, self.own_symbols) for value in self.results]


def draft(outer: Builder, parameters: Sequence[Type], subgraph: Subgraph, number: int = 1) -> Draft:
    """Each size that `parameters` leave unknown gets a symbol, bound when the body is entered.

    `number` counts the drafts of one body, which multiply with those of the bodies around it.
    """
    around = outer.graph
    if around.drafts * number > MAX_DRAFTS:
        raise LimitError(f"the types that its loops carry do not settle in {MAX_DRAFTS} passes")
    graph = Graph(
        around.operators,
        hopes=around.hopes,
        serial_numbers=around.serial_numbers,
        allowance=around.allowance,
        drafts=around.drafts * number,
    )
    builder, constraints = Builder(graph), outer.constraints("")
    builder.origins = outer.origins
    graph.inputs = [Value.of(builder.new_name(), constraints.settle(t)) for t in parameters]
    results = subgraph(builder, list(graph.inputs))
    graph.outputs = {str(position): value for position, value in enumerate(results)}
    remove_dead_code(graph)
    defined = {name for node in graph.nodes for name in node.defines}
    return Draft(graph, defined.union(constraints.new_symbols))


def close(*graphs: Graph) -> list[Value]:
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
