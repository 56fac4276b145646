"""Show oneDNN the graph, and replace each partition that it supports by one node."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import emery.onednn as onednn
from emery.backends.onednn.runner import PartitionRunner, prepare_library
from emery.backends.onednn.translate import translate_all
from emery.base.errors import UnsupportedOperatorError, list_names
from emery.base.toposort import topological_order
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait
from emery.ops.spatial import NHWC_SUFFIX

# The library's caches know tensors and ops by id, so no two models may share one.
_ids = itertools.count()


def offload_to_onednn(graph: Graph, threads: int, exclusively: bool) -> None:
    """With `exclusively`, a node that oneDNN does not take, unless it is a view, is an error."""
    prepare_library()
    users, outputs, nodes = graph.users(), set(graph.outputs.values()), []
    for run in _between_new_symbols(graph.nodes):
        inside, made = set(run), (value for node in run for value in node.outputs)
        leaving = {v for v in made if v in outputs or not inside.issuperset(users.get(v, ()))}
        nodes += _offloaded(run, leaving, threads)
    graph.nodes = nodes
    left = [n for n in nodes if n.op.executor != "onednn" and Trait.VIEW not in n.op.traits]
    if exclusively and left:
        raise UnsupportedOperatorError(
            f"oneDNN does not run {list_names(map(repr, left))}; add the backend type 'generic'"
        )


def _between_new_symbols(nodes: list[Node]) -> Iterator[list[Node]]:
    """No node may move past one that binds a symbol, so each of those stands alone."""
    return (list(run) for _, run in itertools.groupby(nodes, lambda node: node.new_symbols))


def _offloaded(nodes: list[Node], leaving: set[Value], threads: int) -> list[Node]:
    ids: dict[Value | Node, int] = defaultdict(_ids.__next__)
    partitions = _describe(nodes, leaving, ids).finalize().get_partitions()
    by_id = {number: item for item, number in ids.items()}
    position = {node: index for index, node in enumerate(nodes)}
    replacements: dict[Node, Node] = {}
    for partition in filter(onednn.Partition.is_supported, partitions):
        found = (by_id.get(number) for number in partition.get_ops())
        members = sorted(
            (item for item in found if isinstance(item, Node)), key=position.__getitem__
        )
        if members:
            merged = _merged(partition, members, by_id, ids, threads)
            replacements |= dict.fromkeys(members, merged)
    order = dict.fromkeys(replacements.get(node, node) for node in nodes)
    return topological_order(
        order, lambda node: (v.producer for v in node.operands if v.producer in order)
    )


def _describe(nodes: list[Node], leaving: set[Value], ids: dict[Value | Node, int]) -> onednn.Graph:
    """Nodes without a translation are wildcards, which keep partitions from forming cycles."""
    translations = translate_all(nodes)
    touched = {v for node, found in translations.items() for v in (*found.inputs, node.output)}

    def described(value: Value) -> onednn.LogicalTensor:
        known = value.shape or (1,) if value in touched else (1,)
        dims = [size if isinstance(size, int) else None for size in known]
        kind = "constant" if value.array is not None else "variable"
        return onednn.LogicalTensor.new_with_dims(ids[value], "float32", dims, "strided", kind)

    graph = onednn.Graph()
    for node in nodes:
        kind, inputs, attributes = translations.get(node) or ("wildcard", node.operands, {})
        ports = map(described, inputs), map(described, node.outputs)
        graph.add_op(onednn.Op(ids[node], kind, *ports, **attributes))
        for value in leaving.intersection(node.outputs):
            graph.add_op(onednn.Op(next(_ids), "end", [described(value)]))
    return graph


def _merged(
    partition: onednn.Partition,
    members: list[Node],
    by_id: Mapping[int, Value | Node],
    ids: dict[Value | Node, int],
    threads: int,
) -> Node:
    def values(ports: list[onednn.LogicalTensor]) -> list[Value]:
        found = dict.fromkeys(by_id[port.id] for port in ports)
        return [item for item in found if isinstance(item, Value)]

    inputs, outputs = values(partition.get_input_ports()), values(partition.get_output_ports())
    runner = PartitionRunner(partition, members, inputs, outputs, ids, threads)
    name = "+".join(node.op.name.removesuffix(NHWC_SUFFIX) for node in members)
    types = [value.type for value in outputs]
    # The brackets keep the planner from taking this for the operator of the same name.
    op = Operator(f"[{name}]", runner.run, lambda *_: types, Trait.INTERNAL, executor="onednn")
    origins = tuple(dict.fromkeys(origin for node in members for origin in node.origins))
    merged = Node(op, [*inputs], {}, origins, outputs)
    for value in outputs:
        value.producer = merged
    return merged
