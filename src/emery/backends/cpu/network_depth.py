"""Measure how far each node is from the end of its network, which bounds Winograd's error."""

from emery.ir.graph import Graph, Node


def count_later_convolutions(graph: Graph) -> dict[Node, int]:
    """For each node, the largest number of convolutions on any path from its result."""
    counts = dict.fromkeys(graph.nodes, 0)
    for node in reversed(graph.nodes):
        through = counts[node] + node.op.name.startswith("Conv")
        for producer in filter(None, (value.producer for value in node.operands)):
            counts[producer] = max(counts.get(producer, 0), through)
    return counts
