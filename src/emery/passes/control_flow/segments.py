"""Fold into a SegmentReduce the lookup and the weighting of its rows, so that none is stored."""

from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, Rules

RULES = Rules()


def _is_all_ones(value: Value) -> bool:
    node = producer_skipping(value, lambda each: Trait.RESHAPE in each.op.traits)
    source = node.operands[0] if node and node.op.name == "Expand" else value
    return source.array is not None and bool((source.array == 1).all())


@RULES.on("SegmentReduce")
def absorb_rows(rewriter: Rewriter, node: Node) -> Value | None:
    """SegmentReduce(Gather(table, indices) * weights) -> SegmentReduce(table, indices, weights)."""
    table, starts, ends = node.operands[:3]
    indices, weights, mask = map(node.optional_input, (3, 4, 5))
    if indices or not (source := table.producer):
        return None
    if source.op.name == "Mul" and not weights:
        rows, factors = (
            source.operands if source.operands[0].shape == table.shape else source.operands[::-1]
        )
        if rows.shape != table.shape or factors.shape != (table.shape[0], 1):
            return None
        table = rows
        weights = None if _is_all_ones(factors) else rewriter.reshape(factors, factors.shape[:1])
    elif source.op.name == "Gather" and source.attributes["axis"] == 0:
        table, indices = source.operands
        if indices.rank != 1:
            return None
        # The Gather checked even the indices that are in no segment.
        size, message = table.shape[0], "index {} is outside an axis of size {}"
        indices = rewriter.op("CheckRange", indices, [-size, size - 1, size], message=message)
    else:
        return None
    operands = table, starts, ends, indices, weights, mask
    return rewriter.op("SegmentReduce", *operands, **node.attributes)
