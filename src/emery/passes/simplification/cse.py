"""Common subexpression elimination (CSE): compute each common subexpression once."""

from collections.abc import Hashable

import numpy as np

from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import Rewriter, rewrite

# Exporters repeat small constants; comparing weights would cost more than it finds.
_MAX_COMPARED_ELEMENTS = 64


def eliminate_common_subexpressions(graph: Graph) -> None:
    """Merge the pure nodes that have the same operator, inputs and attributes."""
    seen: dict[Hashable, Node] = {}

    def reuse_earlier(_: Rewriter, node: Node) -> list[Value] | None:
        # Attributes are compared by repr, which may leave out elements of an array.
        if not node.op.is_pure or any(isinstance(a, np.ndarray) for a in node.attributes.values()):
            return None
        key = (node.op, tuple(map(_value_key, node.inputs)), repr(node.attributes))
        first = seen.setdefault(key, node)
        return None if first is node else list(first.outputs)

    rewrite(graph, [reuse_earlier])


def _value_key(value: Value | None) -> Hashable:
    """A key that compares small constants by content, and other values by identity."""
    if value is None or value.known is None or value.known.size > _MAX_COMPARED_ELEMENTS:
        return value
    # Comparing bytes distinguishes 0.0 from -0.0, and makes NaN equal to itself.
    return value.type, tuple(value.known.flat) if value.array is None else value.array.tobytes()
