"""Give the graph to oneDNN, and replace each partition that it supports by one node."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import emery.onednn as onednn
from emery.backends.onednn.runner import PartitionRunner, prepare_library
from emery.backends.onednn.translate import translate_all
from emery.base.dtypes import F32
from emery.base.errors import UnsupportedOperatorError, list_names
from emery.base.toposort import topological_order
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait
from emery.ops.conv_pool import NHWC_SUFFIX

# The library's caches identify tensors and ops by id, so no two models may share an id.
_ids = itertools.count()


def offload_to_onednn(graph: Graph, threads: int, exclusively: bool) -> None:
    """Replace the subgraphs that oneDNN can run by nodes that call it.

    With `exclusively`, it is an error if any other node remains, apart from views.
    """
    prepare_library()
    users, outputs = graph.users(), set(graph.outputs.values())
    nodes = []
    for group in _split_at_new_symbols(graph.nodes):
        inside = set(group)
        produced = (value for node in group for value in node.outputs)
        live_out = {v for v in produced if v in outputs or not inside.issuperset(users.get(v, ()))}
        nodes += _offload_group(group, live_out, threads)
    graph.nodes = nodes
    remaining = [n for n in nodes if n.op.executor != "onednn" and Trait.VIEW not in n.op.traits]
    if exclusively and remaining:
        raise UnsupportedOperatorError(
            f"oneDNN does not run {list_names(map(repr, remaining))}; "
            "add the backend type 'generic'"
        )


def _split_at_new_symbols(nodes: list[Node]) -> Iterator[list[Node]]:
    """Split the nodes into consecutive groups, which are partitioned separately.

    A node that binds a data-dependent size is a group by itself, so that no node moves across it.
    """
    return (list(group) for _, group in itertools.groupby(nodes, lambda node: node.new_symbols))


def _offload_group(nodes: list[Node], live_out: set[Value], threads: int) -> list[Node]:
    """The nodes with each supported partition merged into one, in topological order.

    `live_out` holds the values that are used outside these nodes.
    """
    ids: dict[Value | Node, int] = defaultdict(_ids.__next__)
    partitions = _build_onednn_graph(nodes, live_out, ids).finalize().get_partitions()
    by_id = {number: item for item, number in ids.items()}
    position = {node: index for index, node in enumerate(nodes)}
    replacements: dict[Node, Node] = {}
    for partition in filter(onednn.Partition.is_supported, partitions):
        found = (by_id.get(number) for number in partition.get_ops())
        members = sorted(
            (item for item in found if isinstance(item, Node)), key=position.__getitem__
        )
        if members:
            merged = _merge_partition(partition, members, by_id, ids, threads)
            replacements |= dict.fromkeys(members, merged)
    order = dict.fromkeys(replacements.get(node, node) for node in nodes)
    return topological_order(
        order, lambda node: (v.producer for v in node.operands if v.producer in order)
    )


def _build_onednn_graph(
    nodes: list[Node], live_out: set[Value], ids: dict[Value | Node, int]
) -> onednn.Graph:
    """Describe the nodes to oneDNN.

    Nodes without a translation become wildcards, which keep partitions from forming cycles.
    """
    translations = translate_all(nodes)
    translated_values = {
        v for node, found in translations.items() for v in (*found.inputs, node.output)
    }

    def logical_tensor(value: Value) -> onednn.LogicalTensor:
        # A scalar becomes a vector of one, and so does a value that only wildcards touch.
        shape = value.shape if value.shape and value in translated_values else (1,)
        dims = [size if isinstance(size, int) else None for size in shape]
        kind = "constant" if value.array is not None else "variable"
        return onednn.LogicalTensor.new_with_dims(ids[value], F32, dims, "strided", kind)

    graph = onednn.Graph()
    for node in nodes:
        kind, inputs, attributes = translations.get(node) or ("wildcard", node.operands, {})
        ports = map(logical_tensor, inputs), map(logical_tensor, node.outputs)
        graph.add_op(onednn.Op(ids[node], kind, *ports, **attributes))
        # An End op makes a value an output of its partition, so that no fusion hides it.
        for value in live_out.intersection(node.outputs):
            graph.add_op(onednn.Op(next(_ids), "end", [logical_tensor(value)]))
    return graph


def _merge_partition(
    partition: onednn.Partition,
    members: list[Node],
    by_id: Mapping[int, Value | Node],
    ids: dict[Value | Node, int],
    threads: int,
) -> Node:
    """Make the node that runs a partition, and make it the producer of the partition's outputs."""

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
