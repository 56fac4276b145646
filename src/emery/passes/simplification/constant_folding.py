"""Replace what does not depend on the inputs' contents by constants."""

from emery.base.errors import ExecutionError, error_context
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter

# A constant that would grow past this is cheaper to compute on each run than to store.
MAX_FOLDED_BYTES = 2**28
_MOST_FIELDS_IN_A_BYTE = 8


def fold_known(_: Rewriter, node: Node) -> list[Value] | None:
    """Shape arithmetic, whose results inference has already worked out."""
    if any(value.known is None for value in node.outputs):
        return None
    return [Value(value.name, value.dtype, value.shape, value.known) for value in node.outputs]


def fold_constants(rewriter: Rewriter, node: Node) -> list[Value] | None:
    if not node.is_foldable or _grows_too_far(node):
        return None
    if not rewriter.graph.folding_budget.try_spend(node.folding_cost):
        return None
    with error_context(node, ExecutionError):
        results = node.evaluate_constants()
    return [rewriter.constant(r, name=v.name) for r, v in zip(results, node.outputs, strict=True)]


def _grows_too_far(node: Node) -> bool:
    """Weights that are only unpacked or widened never do."""
    read = sum(value.array.size for value in node.operands if value.array is not None)
    written = sum(value.size for value in node.outputs)
    if not isinstance(written, int):
        return True
    return written > _MOST_FIELDS_IN_A_BYTE * read and (
        written * node.output.dtype.itemsize > MAX_FOLDED_BYTES
    )


RULES = (fold_known, fold_constants)
