"""Constant folding: replace results that do not depend on the inputs' data by constants."""

from emery.base.errors import ExecutionError, error_context
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter

# A constant that would grow past this is cheaper to compute on each run than to store.
MAX_FOLDED_BYTES = 2**28
# Unpacking yields at most this many elements for each one read: the bits of a byte.
_MAX_UNPACKING_RATIO = 8


def fold_known(_: Rewriter, node: Node) -> list[Value] | None:
    """Replace results that inference has already evaluated (shape arithmetic) by constants."""
    for value in node.outputs:
        if value.known is None:
            return None
    return [Value(value.name, value.dtype, value.shape, value.known) for value in node.outputs]


def fold_constants(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Evaluate a node whose inputs are constants, if the folding budget allows."""
    if not node.is_foldable or _grows_too_much(node):
        return None
    if not rewriter.graph.folding_budget.try_spend(node.folding_cost):
        return None
    with error_context(node, ExecutionError):
        results = node.evaluate_constants()
    return [rewriter.constant(r, name=v.name) for r, v in zip(results, node.outputs, strict=True)]


def _grows_too_much(node: Node) -> bool:
    """Whether the results are too large to store. Merely unpacked or widened weights never are."""
    read = sum(value.array.size for value in node.operands if value.array is not None)
    written = sum(value.size for value in node.outputs)
    if not isinstance(written, int):
        return True
    return written > _MAX_UNPACKING_RATIO * read and (
        written * node.output.dtype.itemsize > MAX_FOLDED_BYTES
    )


RULES = (fold_known, fold_constants)
