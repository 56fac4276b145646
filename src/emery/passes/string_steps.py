"""Gather the steps on strings and maps at the two ends of a graph, with the kernels in between.

Each NumPy step costs a microsecond or two, and so does each segment that one splits off. For one
row of a table, that is most of the time.
"""

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value


def arrange_string_steps(graph: Graph) -> None:
    """Merge the lookups in the inputs, and reorder the nodes."""
    if any(map(_uses_objects, graph.nodes)):
        _merge_lookups(graph)
        _reorder(graph)


def _uses_objects(node: Node) -> bool:
    """Whether a node is a ZipMap, or a pure one that reads or writes a tensor of strings."""
    values = (*node.operands, *node.outputs)
    has_strings = any(value.dtype.hasobject and not value.boxed for value in values)
    return node.op.name == "ml:ZipMap" or (has_strings and node.op.is_pure)


def _merge_lookups(graph: Graph) -> None:
    """Replace the lookups in the graph's inputs by one, and a Split of its result."""
    inputs = set(graph.inputs)
    lookups = [n for n in graph.nodes if n.op.name == "LookupColumns" and inputs >= {*n.operands}]
    if len(lookups) < 2:
        return
    tables: list[Value] = []
    columns = []
    for node in lookups:
        columns += [(len(tables) + table, *rest) for table, *rest in node.attributes["columns"]]
        tables += node.operands
    # The new step has no origins, since its errors name the node of the column that they are in.
    build, merged = GraphBuilder(graph), set(lookups)
    build.nodes = []
    found = build.op("LookupColumns", *tables, columns=columns)
    lengths = build.sizes([node.output.size for node in lookups])
    build.origins = tuple(origin for node in lookups for origin in node.origins)
    split = build.node("Split", [found, lengths], {"axis": 0})
    split.outputs = [node.output for node in lookups]
    for value in split.outputs:
        value.producer = split
    graph.nodes = [*build.nodes, *(node for node in graph.nodes if node not in merged)]


def _reorder(graph: Graph) -> None:
    """Move nodes on objects to the start if they need no other, or to the end if none uses them."""
    first: dict[Node, None] = {}
    ready = set(graph.inputs)
    for node in filter(_uses_objects, graph.nodes):
        if all(value in ready or value.array is not None for value in node.operands):
            first[node] = None
            ready.update(node.outputs)
    last: dict[Node, None] = {}
    users = graph.users()
    for node in filter(_uses_objects, reversed(graph.nodes)):
        consumers = (user for value in node.outputs for user in users.get(value, ()))
        if node not in first and not node.new_symbols and all(user in last for user in consumers):
            last[node] = None
    middle = [node for node in graph.nodes if node not in first and node not in last]
    graph.nodes = [*first, *middle, *reversed(last)]
