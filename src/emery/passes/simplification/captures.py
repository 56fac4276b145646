"""Show control flow's bodies the constants that they capture, so that weights get packed."""

from emery.ir.graph import Graph


def inline_constants(graph: Graph) -> None:
    for node in graph.nodes:
        if not (count := node.attributes["captures"] if node.bodies else 0):
            continue
        # The inputs of a node and of its bodies end alike, in the captures.
        captures = node.operands[-count:]
        for body in node.bodies.values():
            pairs = list(zip(captures, body.inputs[-count:], strict=True))
            for outer, inner in pairs:
                inner.known = outer.known if outer.is_constant else None
            body.inputs[-count:] = [inner for outer, inner in pairs if not outer.is_constant]
        node.inputs[-count:] = varying = [value for value in captures if not value.is_constant]
        node.attributes["captures"] = len(varying)
