"""Work out an attention mask where it is applied, if it follows from a row and a column.

A causal mask then needs no memory that grows with the square of the length.
"""

from collections.abc import Callable

from emery.base import tuning
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules

RULES = Rules()

_MOST_MASK_VIEWS = 40
_MOST_SCORE_NODES = 6


def _is_elementwise(node: Node) -> bool:
    return Trait.ELEMENTWISE in node.op.traits


def _is_grid(value: Value) -> bool:
    return value.rank >= 2 and 1 not in value.shape[-2:]


def _keeps_rows(node: Node) -> bool:
    keeps_grid = node.op.name == "Reshape" and node.operands[0].shape[-2:] == node.output.shape[-2:]
    return keeps_grid or node.op.name == "Expand"


def _work_to_make(mask: Value) -> int | None:
    """How many elementwise nodes make it from rows and columns, if a few do."""
    waiting, work, views = [mask], 0, 0
    while waiting:
        value = waiting.pop()
        node = value.producer
        if not _is_grid(value):
            continue
        if not node or not (_keeps_rows(node) or _is_elementwise(node)):
            return None
        if work > tuning.MAX_INLINED_MASK_NODES or views > _MOST_MASK_VIEWS:
            return None
        work += _is_elementwise(node)
        views += not _is_elementwise(node)
        waiting += node.operands if _is_elementwise(node) else node.operands[:1]
    return work


def _remade(rewriter: Rewriter, value: Value, spread: Callable[[Value], Value]) -> Value:
    """`spread(value)`, with the views that `spread` stands for applied before any work."""
    node = value.producer
    if not node or not _is_grid(value):
        return spread(value)
    view = node.op.name if _keeps_rows(node) else "Expand"

    def further(part: Value) -> Value:
        if view == "Reshape":
            return spread(rewriter.reshape(part, value.shape))
        return spread(rewriter.op("Expand", part, [*value.shape]))

    if _keeps_rows(node):
        return _remade(rewriter, node.operands[0], further)
    inputs = (v if not v or v.size == 1 else _remade(rewriter, v, further) for v in node.inputs)
    return rewriter.op(node.op.name, *inputs, **node.attributes)


def _is_scores(value: Value) -> bool:
    """Whether a few elementwise nodes lead back to a product of two computed tensors."""
    values = {value}
    for _ in range(_MOST_SCORE_NODES):
        nodes = [v.producer for v in values if v.producer]
        if any(node.op.name == "MatMul" and node.operands[1].array is None for node in nodes):
            return True
        operands = (v for node in nodes if _is_elementwise(node) for v in node.operands)
        values = {v for v in operands if v.shape == value.shape}
    return False


@RULES.on(Trait.ELEMENTWISE)
def mask_in_place(rewriter: Rewriter, node: Node) -> Value | None:
    if not _is_grid(node.output) or not _is_scores(node.output):
        return None
    shape = node.output.shape
    masks = [
        value
        for value in node.operands
        if _work_to_make(value) and not _is_in_place(rewriter, value, node)
    ]
    if not masks:
        return None

    def spread(part: Value) -> Value:
        return rewriter.op("Expand", part, [*shape])

    inputs = (_remade(rewriter, v, spread) if v in masks else v for v in node.inputs)
    return rewriter.op(node.op.name, *inputs, **node.attributes)


def _is_in_place(rewriter: Rewriter, mask: Value, user: Node) -> bool:
    is_own = mask.shape == user.output.shape and rewriter.has_one_use(mask)
    return is_own and mask.producer is not None and _is_elementwise(mask.producer)
