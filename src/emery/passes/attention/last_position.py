"""Compute an output for the last position alone, as far back as positions are independent."""

from emery.base import dim
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops.independence import mixed_axes

_POSITIONS = 1  # The axis, after the batch's.


def keep_last_position(graph: Graph, output: str) -> None:
    source, path = graph.outputs[output], []
    while source.producer and (earlier := _sole_source(source.producer)):
        path.append(source.producer)
        source = earlier
    build, length = GraphBuilder(graph), source.shape[_POSITIONS]
    with build.requiring("Slice") as context:
        context.require_at_least(length, 1, "the count of positions and the least")
    last = build.op("UncheckedSlice", source, [length - 1, 1], axis=_POSITIONS)
    for node in reversed(path):
        build.origins = node.origins
        inputs = [last if value is source else value for value in node.inputs]
        source, last = node.output, build.node(node.op.name, inputs, node.attributes).output
    graph.outputs[output] = last
    remove_dead_code(graph)


def _sole_source(node: Node) -> Value | None:
    """The one input that has the positions, if they stay apart and on their axis."""
    result = node.output
    symbols = dim.symbols_of([result.shape[_POSITIONS]])
    varying = [at for at, v in enumerate(node.inputs) if v and symbols & dim.symbols_of(v.shape)]
    if len(varying) != 1 or len(node.outputs) != 1:
        return None
    source, mixed = node.inputs[varying[0]], mixed_axes(node, varying[0])
    if not source or mixed is None or _POSITIONS in mixed or node.op.name == "Transpose":
        return None
    return source if source.shape[:-1] == result.shape[:-1] and source.rank > 2 else None
