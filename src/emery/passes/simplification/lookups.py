"""Table lookups: turn one-hot MatMuls into Gathers, and fuse Gathers with what follows them."""

import numpy as np

from emery.base import tuning
from emery.base.dtypes import FLOATS, I64, INTEGERS, NUMBERS
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.terms import Term
from emery.passes.simplification import sparse_features, string_columns

RULES = Rules(sparse_features.RULES)
# These run in the pass after that of `RULES`. See `pipeline`.
LATE_RULES = Rules(string_columns.RULES)

_IS_CLASS = call("Equal", "ids", "classes")
_ONE_HOT_MATMULS = (
    call("MatMul", call("Cast", _IS_CLASS), "table"),
    call("MatMul", call("Where", _IS_CLASS, 1.0, 0.0), "table"),
)
_GATHERED = call("Gather", "table", "sources", name="slices")


@RULES.on("MatMul")
def one_hot_matmul_to_gather(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a MatMul with one-hot rows by a lookup. An id that is out of range gives zeros.

    MatMul(Cast(ids == [0, 1, ...]), table) -> Gather(table, ids)
    """
    found = next(filter(None, (match(p, node.output) for p in _ONE_HOT_MATMULS)), None)
    if not found:
        return None
    ids, classes = sorted((found["ids"], found["classes"]), key=lambda value: value.is_constant)
    table = found["table"].array
    if table is None or classes.array is None or table.ndim != 2 or table.dtype not in FLOATS:
        return None
    count = len(table)
    if ids.dtype not in INTEGERS or ids.shape != (*node.output.shape[:-1], 1):
        return None
    # In the MatMul, a weight that is not finite would put NaN in every row.
    if (
        classes.sizes != [*range(count)]
        or classes.shape[-1:] != (count,)
        or not np.isfinite(table).all()
    ):
        return None
    rows = Term(rewriter, ids).cast(I64).reshape(*ids.shape[:-1])
    with_zeros = rewriter.constant(np.pad(table, [(0, 1), (0, 0)]))
    return rewriter.op(
        "Gather", with_zeros, ((rows >= 0) & (rows < count)).where(rows, count).value
    )


@RULES.on("ScatterElements", "ScatterND")
def scatter_gathered_slices(rewriter: Rewriter, node: Node) -> Value | None:
    """Pass a graph net's messages from node to node, with no tensor that has one for each edge.

    Scatter(x, targets, Gather(table, sources) * factors)
        -> ScatterGathered(x, targets, table, sources, factors)
    """
    x, targets, updates = node.operands
    axis, reduction = node.attributes.get("axis", 0) % max(x.rank, 1), node.attributes["reduction"]
    found = match(_GATHERED, updates) or match(call("Mul", _GATHERED, "factors"), updates)
    if not found or reduction == "mean" or x.dtype not in NUMBERS:
        return None
    slices, sources = found["slices"], found["sources"]
    assert slices.producer
    if sources.rank != 1 or slices.producer.attributes["axis"] % slices.rank != axis:
        return None
    if slices.shape != updates.shape or not all(map(rewriter.has_one_use, (slices, updates))):
        return None
    if node.op.name == "ScatterND":
        if targets.shape[1:] != (1,):
            return None
        column = rewriter.reshape(targets, (targets.shape[0], *[1] * (x.rank - 1)))
        targets = rewriter.op("Expand", column, rewriter.sizes(updates.shape))
    inputs = x, targets, found["table"], sources, found.get("factors")
    return rewriter.op("ScatterGathered", *inputs, axis=axis, reduction=reduction)


@LATE_RULES.on(Trait.ELEMENTWISE)
def fold_elementwise_into_table(rewriter: Rewriter, node: Node) -> Value | None:
    """Apply an elementwise operator to a constant table instead of the gathered rows.

    f(Gather(table, ids), constants) -> Gather(f(table, constants), ids)
    """
    varying = {value for value in node.operands if value.array is None}
    if len(varying) != 1:
        return None
    (rows,) = varying
    gather = rows.producer
    if not gather or gather.op.name != "Gather" or gather.attributes["axis"] != 0:
        return None
    table, ids = gather.operands
    if (
        table.array is None
        or table.rank != 2
        or table.array.size > tuning.MAX_REWRITTEN_TABLE_ELEMENTS
    ):
        return None
    constants = [value for value in node.operands if value is not rows]
    if (
        rows.shape != node.output.shape
        or rows.dtype not in FLOATS
        or not rewriter.has_one_use(rows)
    ):
        return None
    if any(size != 1 for value in constants for size in value.shape[:-1]):
        return None
    inputs = [table if v is rows else v and rewriter.reshape(v, [v.size]) for v in node.inputs]
    return rewriter.op("Gather", rewriter.op(node.op.name, *inputs, **node.attributes), ids)
