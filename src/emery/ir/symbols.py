"""Find the symbols that values, nodes and graphs mention."""

from collections.abc import Iterable

from emery.base import dim
from emery.base.types import OptionalOf, PartialTensorType, SequenceOf, TensorType, Type
from emery.ir.graph import Graph, Node, Value


def symbols_in_values(values: Iterable[Value]) -> set[str]:
    """The symbols in the values' types and known elements."""
    names: set[str] = set()
    for value in values:
        names |= _symbols_in_type(value.type)
        if value.known is not None and value.array is None:
            names |= dim.symbols_of(value.known.flat)
    return names


def symbols_in_node(node: Node) -> set[str]:
    """The symbols in a node's operands, results and bodies."""
    names = symbols_in_values([*node.operands, *node.outputs])
    return names.union(*map(_symbols_in_graph, node.bodies.values()))


def symbols_in_results(graph: Graph) -> set[str]:
    """The symbols in a graph's outputs and requirements."""
    required = (item.symbols for item in graph.requirements)
    return symbols_in_values(graph.outputs.values()).union(*required)


def _symbols_in_graph(graph: Graph) -> set[str]:
    return symbols_in_results(graph).union(*map(symbols_in_node, graph.nodes))


def _symbols_in_type(type_: Type) -> set[str]:
    match type_:
        case TensorType(_, axes) | PartialTensorType(_, tuple(axes)):
            return dim.symbols_of(size for size in axes if size is not None)
        case SequenceOf(content, _) | OptionalOf(content):
            return _symbols_in_type(content)
    return set()
