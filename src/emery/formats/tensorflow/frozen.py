"""Read a frozen GraphDef, whose inputs and outputs must be inferred."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from emery.base.errors import ModelError
from emery.formats.files import MappedFiles
from emery.formats.source import Declaration
from emery.formats.tensorflow.dataflow import is_op
from emery.formats.tensorflow.graphs import FunctionDefinition, NodesByName, Port, TfNode
from emery.formats.tensorflow.reader import ParsedGraphDef
from emery.formats.tensorflow.schema import GraphDef, parse
from emery.formats.tensorflow.source import Endpoints, Interface, TensorflowSource

_NEVER_OUTPUTS = ("NoOp", "Assert", "Placeholder", "Switch", "Save", "SaveV2", "PrintV2")
_DTYPE_ATTRIBUTES = ("dtype", "DstT", "out_type", "T")
_SCALAR_SHAPES_VERSION = 22  # Before this GraphDef version, an empty shape meant unknown.


def read_frozen_graph(
    contents: memoryview, files: MappedFiles, fed: Collection[str]
) -> TensorflowSource:
    """Parse a GraphDef. Each tensor named in `fed` becomes an input, replacing its producer."""
    graph, payloads = parse(GraphDef, contents, "TensorFlow graph")
    file = ParsedGraphDef(graph, payloads, len(contents))
    nodes = file.nodes
    has_scalar_shapes = not 0 < graph.versions.producer < _SCALAR_SHAPES_VERSION
    fed_ports = [port for port in map(Port.parse, map(str, fed)) if port.node in nodes]
    feedable = [
        Port(name)
        for name, node in nodes.items()
        if node.op_type.startswith("Placeholder")
        and isinstance(node.attributes.get("dtype"), np.dtype)
    ]
    placeholders = [port for port in feedable if nodes[port.node].op_type == "Placeholder"]
    outputs = _infer_outputs(file, [*placeholders, *fed_ports])
    if not outputs:
        raise ModelError("the TensorFlow graph has no outputs")

    def consumed_ports(parameters: list[Port]) -> set[Port]:
        return {
            port
            for node in FunctionDefinition(nodes, parameters, outputs).reachable_nodes()
            for port in node.inputs
        }

    def endpoints(ports: Collection[Port]) -> Endpoints:
        return {
            str(port): (port, _declaration(nodes[port.node], has_scalar_shapes)) for port in ports
        }

    bypassed = consumed_ports([]) - consumed_ports(fed_ports)  # Needed only to compute `fed`.
    used = {port for node in nodes.values() for port in node.inputs} - bypassed
    inputs = [port for port in placeholders if port in used] + fed_ports
    required = set(inputs)
    optional = [port for port in feedable if port not in required]
    interface = Interface(endpoints(inputs), endpoints(optional), endpoints(outputs))
    return TensorflowSource(file, interface, files, {}, nodes.values())


def _declaration(node: TfNode, has_scalar_shapes: bool) -> Declaration:
    candidates = (node.attributes.get(name) for name in _DTYPE_ATTRIBUTES)
    dtype = next((item for item in candidates if isinstance(item, np.dtype)), None)
    if not node.op_type.startswith("Placeholder"):
        return Declaration(dtype, None)
    axes = node.attributes.get("shape")
    return Declaration(
        dtype, axes if isinstance(axes, tuple) and (axes or has_scalar_shapes) else None
    )


def _infer_outputs(file: ParsedGraphDef, inputs: list[Port]) -> list[Port]:
    """Return the nodes without consumers, preferring those that depend on an input."""
    nodes = file.nodes
    consumers = defaultdict(list)
    for node in nodes.values():
        for port in node.inputs:
            consumers[port.node].append(node.name)
    control_inputs = {name for node in nodes.values() for name in node.control_inputs}
    sinks = [n for n in nodes.values() if n.name not in consumers and _may_be_output(nodes, n)]
    sinks = [
        node for node in sinks if not any(file.writes.writes_of(nodes, [node])) or node.functions
    ]
    dependent = [port.node for port in inputs]
    for name in dependent:  # A breadth-first search: the list grows as it is traversed.
        dependent += consumers.pop(name, ())
    reached = set(dependent)
    preferred = (
        [node for node in sinks if node.name in reached and node.name not in control_inputs]
        or [node for node in sinks if node.name not in control_inputs]
        or sinks
    )
    return [Port(node.name) for node in preferred]


def _may_be_output(nodes: NodesByName, node: TfNode) -> bool:
    """Rule out the ops that are never outputs, and a branch's pivot.

    The pivot is an Identity of a Switch, which the branch's constants have as a control input.
    """
    source = nodes.get(node.inputs[0].node) if node.op_type == "Identity" and node.inputs else None
    return not (
        is_op(node, *_NEVER_OUTPUTS)
        or node.op_type.endswith("Summary")
        or (source and is_op(source, "Switch"))
    )
