"""Inline captured constants into control-flow bodies, so that their weights can be packed."""

from emery.ir.graph import Graph


def inline_constants(graph: Graph) -> None:
    """Turn each constant capture from an input of the bodies into a constant inside them."""
    for node in graph.nodes:
        if not (count := node.attributes["captures"] if node.bodies else 0):
            continue
        # The captures are the last inputs of both the node and its bodies.
        captures = node.operands[-count:]
        for body in node.bodies.values():
            pairs = list(zip(captures, body.inputs[-count:], strict=True))
            for outer, inner in pairs:
                inner.known = outer.known if outer.is_constant else None
                inner.is_derived = outer.is_constant
            body.inputs[-count:] = [inner for outer, inner in pairs if not outer.is_constant]
        varying = [value for value in captures if not value.is_constant]
        node.inputs[-count:] = varying
        node.attributes["captures"] = len(varying)
