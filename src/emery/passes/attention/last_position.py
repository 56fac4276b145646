"""Compute an output, such as a decoder's logits, for the last position of the sequence only."""

from emery.base import dim
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops.axis_mixing import mixed_axes

_SEQUENCE_AXIS = 1


def keep_last_position(graph: Graph, output: str) -> None:
    """Slice an output to its last position, as early as the positions are independent.

    f(x)[:, -1:] -> f(x[:, -1:])
    """
    source, path = graph.outputs[output], []
    while source.producer and (earlier := _positionwise_input(source.producer)):
        path.append(source.producer)
        source = earlier
    builder, length = GraphBuilder(graph), source.shape[_SEQUENCE_AXIS]
    with builder.requirements_for("Slice") as context:
        context.require_at_least(length, 1, "the sequence length and its minimum")
    last = builder.op("UncheckedSlice", source, [length - 1, 1], axis=_SEQUENCE_AXIS)
    for node in reversed(path):
        builder.origins = node.origins
        inputs = [last if value is source else value for value in node.inputs]
        source, last = node.output, builder.node(node.op.name, inputs, node.attributes).output
    graph.outputs[output] = last
    remove_dead_code(graph)


def _positionwise_input(node: Node) -> Value | None:
    """The one input that has the sequence axis, if the node neither mixes nor moves that axis."""
    result = node.output
    symbols = dim.symbols_of([result.shape[_SEQUENCE_AXIS]])
    varying = [
        index for index, v in enumerate(node.inputs) if v and symbols & dim.symbols_of(v.shape)
    ]
    if len(varying) != 1 or len(node.outputs) != 1:
        return None
    source, mixed = node.inputs[varying[0]], mixed_axes(node, varying[0])
    if not source or mixed is None or _SEQUENCE_AXIS in mixed or node.op.name == "Transpose":
        return None
    return source if source.shape[:-1] == result.shape[:-1] and source.rank > 2 else None
