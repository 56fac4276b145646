"""A GraphDef, which does not say what its inputs and outputs are."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from emery.base.errors import ModelError
from emery.formats.files import MappedFiles
from emery.formats.source import Declaration
from emery.formats.tensorflow.dataflow import is_a
from emery.formats.tensorflow.graphs import Definition, Node, Nodes, Port
from emery.formats.tensorflow.reader import GraphFile
from emery.formats.tensorflow.schema import GraphDef, parse
from emery.formats.tensorflow.source import Ends, Interface, TensorflowSource

_NEVER_OUTPUTS = ("NoOp", "Assert", "Placeholder", "Switch", "Save", "SaveV2", "PrintV2")
_DTYPE_ATTRIBUTES = ("dtype", "DstT", "out_type", "T")
_FIRST_WITH_SCALAR_SHAPES = 22  # Before this version an empty shape was an unknown one.


def read_frozen_graph(
    contents: memoryview, files: MappedFiles, fed: Collection[str]
) -> TensorflowSource:
    """Any tensor that is `fed` becomes an input, in place of what it is computed from."""
    graph = parse(GraphDef, contents, "TensorFlow graph")
    file = GraphFile(graph, len(contents))
    nodes, has_scalars = file.nodes, not 0 < graph.versions.producer < _FIRST_WITH_SCALAR_SHAPES
    cuts = [port for port in map(Port.parse, map(str, fed)) if port.node in nodes]
    feedable = [
        Port(name)
        for name, node in nodes.items()
        if node.kind.startswith("Placeholder")
        and isinstance(node.attributes.get("dtype"), np.dtype)
    ]
    placeholders = [port for port in feedable if nodes[port.node].kind == "Placeholder"]
    outputs = _last_results(file, [*placeholders, *cuts])
    if not outputs:
        raise ModelError("the TensorFlow graph has no outputs")

    def read(given: list[Port]) -> set[Port]:
        return {port for node in Definition(nodes, given, outputs).reach() for port in node.inputs}

    def ends(ports: Collection[Port]) -> Ends:
        return {str(port): (port, _declared(nodes[port.node], has_scalars)) for port in ports}

    is_read = {port for node in nodes.values() for port in node.inputs} - (read([]) - read(cuts))
    inputs = [port for port in placeholders if port in is_read] + cuts
    taken = set(inputs)
    optional = [port for port in feedable if port not in taken]
    interface = Interface(ends(inputs), ends(optional), ends(outputs))
    return TensorflowSource(file, interface, files, {}, nodes.values())


def _declared(node: Node, has_scalars: bool) -> Declaration:
    given = (node.attributes.get(name) for name in _DTYPE_ATTRIBUTES)
    dtype = next((item for item in given if isinstance(item, np.dtype)), None)
    if not node.kind.startswith("Placeholder"):
        return Declaration(dtype, None)
    axes = node.attributes.get("shape")
    return Declaration(dtype, axes if isinstance(axes, tuple) and (axes or has_scalars) else None)


def _last_results(file: GraphFile, inputs: list[Port]) -> list[Port]:
    """Of the nodes that nothing reads, those that depend on an input, if any does."""
    nodes = file.nodes
    readers = defaultdict(list)
    for node in nodes.values():
        for port in node.inputs:
            readers[port.node].append(node.name)
    ordering = {name for node in nodes.values() for name in node.after}
    last = [n for n in nodes.values() if n.name not in readers and _may_be_output(nodes, n)]
    last = [node for node in last if not any(file.writes.by(nodes, [node])) or node.functions]
    dependent = [port.node for port in inputs]
    for name in dependent:
        dependent += readers.pop(name, ())
    reached = set(dependent)
    preferred = (
        [node for node in last if node.name in reached and node.name not in ordering]
        or [node for node in last if node.name not in ordering]
        or last
    )
    return [Port(node.name) for node in preferred]


def _may_be_output(nodes: Nodes, node: Node) -> bool:
    """A branch has an Identity of a Switch, for its constants to wait on."""
    source = nodes.get(node.inputs[0].node) if node.kind == "Identity" and node.inputs else None
    return not (
        is_a(node, *_NEVER_OUTPUTS)
        or node.kind.endswith("Summary")
        or (source and is_a(source, "Switch"))
    )
