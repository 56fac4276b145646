"""Compute an attention mask where it is applied, if it derives from row and column vectors.

The mask's nodes then fuse with those on the scores, so a causal mask needs no memory that grows
with the square of the sequence length.
"""

from collections.abc import Callable

from emery.base import tuning
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules

RULES = Rules()

# These bound each search back from a node, so that loading stays linear in the graph's size.
_MAX_MASK_VIEWS = 40
_MAX_SCORE_DEPTH = 6


def _is_elementwise(node: Node) -> bool:
    return Trait.ELEMENTWISE in node.op.traits


def _is_matrix(value: Value) -> bool:
    """Whether the value extends along both of its last axes, unlike a row or column vector."""
    return value.rank >= 2 and 1 not in value.shape[-2:]


def _is_mask_view(node: Node) -> bool:
    """Whether the node is an Expand, or a Reshape that leaves the last two axes alone."""
    keeps_matrix = (
        node.op.name == "Reshape" and node.operands[0].shape[-2:] == node.output.shape[-2:]
    )
    return keeps_matrix or node.op.name == "Expand"


def _count_mask_nodes(mask: Value) -> int | None:
    """Count the elementwise nodes that compute the mask from row and column vectors.

    Returns None if it is computed in another way, or by too many nodes.
    """
    worklist, count, views = [mask], 0, 0
    while worklist:
        value = worklist.pop()
        node = value.producer
        if not _is_matrix(value):
            continue
        if not node or not (_is_mask_view(node) or _is_elementwise(node)):
            return None
        if count > tuning.MAX_INLINED_MASK_NODES or views > _MAX_MASK_VIEWS:
            return None
        count += _is_elementwise(node)
        views += not _is_elementwise(node)
        worklist += node.operands if _is_elementwise(node) else node.operands[:1]
    return count


def _rebuild_mask(rewriter: Rewriter, value: Value, broadcast: Callable[[Value], Value]) -> Value:
    """Rebuild `broadcast(value)` with all the views first, and the elementwise nodes last."""
    node = value.producer
    if not node or not _is_matrix(value):
        return broadcast(value)
    view = node.op.name if _is_mask_view(node) else "Expand"

    def view_and_broadcast(part: Value) -> Value:
        if view == "Reshape":
            return broadcast(rewriter.reshape(part, value.shape))
        return broadcast(rewriter.op("Expand", part, [*value.shape]))

    if _is_mask_view(node):
        return _rebuild_mask(rewriter, node.operands[0], view_and_broadcast)
    inputs = (
        v if not v or v.size == 1 else _rebuild_mask(rewriter, v, view_and_broadcast)
        for v in node.inputs
    )
    return rewriter.op(node.op.name, *inputs, **node.attributes)


def _is_scores(value: Value) -> bool:
    """Whether a few elementwise nodes lead back to a MatMul of two computed tensors."""
    values = {value}
    for _ in range(_MAX_SCORE_DEPTH):
        nodes = [v.producer for v in values if v.producer]
        if any(node.op.name == "MatMul" and node.operands[1].array is None for node in nodes):
            return True
        operands = (v for node in nodes if _is_elementwise(node) for v in node.operands)
        values = {v for v in operands if v.shape == value.shape}
    return False


@RULES.on(Trait.ELEMENTWISE)
def inline_mask(rewriter: Rewriter, node: Node) -> Value | None:
    """Recompute a mask at the shape of the attention scores, for this one consumer.

    f(scores, g(rows, columns)) -> f(scores, g(Expand(rows), Expand(columns)))
    """
    if not _is_matrix(node.output) or not _is_scores(node.output):
        return None
    shape = node.output.shape
    masks = [
        value
        for value in node.operands
        if _count_mask_nodes(value) and not _is_inlined(rewriter, value, node)
    ]
    if not masks:
        return None

    def broadcast(part: Value) -> Value:
        return rewriter.op("Expand", part, [*shape])

    inputs = (_rebuild_mask(rewriter, v, broadcast) if v in masks else v for v in node.inputs)
    return rewriter.op(node.op.name, *inputs, **node.attributes)


def _is_inlined(rewriter: Rewriter, mask: Value, consumer: Node) -> bool:
    """Whether the mask can already be fused with its consumer."""
    is_exclusive = mask.shape == consumer.output.shape and rewriter.has_one_use(mask)
    return is_exclusive and mask.producer is not None and _is_elementwise(mask.producer)
