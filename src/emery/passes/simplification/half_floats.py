"""Compute f16 and bf16 in f32, where the kernels are.

Results stay in f32 from one operator to the next, and are rounded where they leave: at an output,
a Cast, a comparison or an operator that needs the bits themselves.
"""

from emery.base.dtypes import F32, HALF_FLOATS
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, rewrite
from emery.ops.registry import is_custom

_MOVES = ("Gather", "GatherElements", "GatherND", "Concat", "Pad", "Tile")
_READ_BITS = ("Cast", "BitCast", "Shape", "Size", "Range")


def widen(graph: Graph) -> None:
    if not any(
        v.dtype in HALF_FLOATS for node in graph.nodes for v in (*node.operands, *node.outputs)
    ):
        return
    unrounded: dict[Value, Value] = {}

    def widen_node(build: Rewriter, node: Node) -> list[Value] | None:
        halves = [value for value in node.operands if value.dtype in HALF_FLOATS]
        if not halves or not _computes_alike_in_f32(node):
            return None
        moves = Trait.VIEW in node.op.traits or node.op.name in _MOVES
        if moves and not any(value in unrounded for value in halves):
            return None
        stays_half = any(value.dtype in HALF_FLOATS for value in node.outputs)
        if node.op.name == "AppendInPlace":
            # A tape holds rounded values in f32, or all of it would be widened in each call.
            node.operands[0].dtype, stays_half = F32, False
        wide = {v: (stays_half and unrounded.get(v)) or build.cast(v, F32) for v in halves}
        inputs = [value and wide.get(value, value) for value in node.inputs]
        results = build.node(node.op.name, inputs, node.attributes).outputs
        narrow = [
            build.cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)
        ]
        unrounded.update((half, full) for half, full in zip(narrow, results, strict=True))
        return narrow

    rewrite(graph, [widen_node])


def _computes_alike_in_f32(node: Node) -> bool:
    op = node.op
    if op.traits & (Trait.CONTROL | Trait.RANDOM) or is_custom(op.name) or op.name in _READ_BITS:
        return False
    return not any(value.boxed for value in (*node.operands, *node.outputs))
