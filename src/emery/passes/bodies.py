"""Show control flow's bodies the constants that they capture, so that weights get packed."""

from emery.ir.graph import Graph


def inline_constants(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.bodies:
            continue
        # The inputs of a node and of its bodies end alike, in the captures.
        for position in range(-node.attributes["captures"], 0):
            outer = node.operands[position]
            if outer.is_constant:
                del node.inputs[position]
                node.attributes["captures"] -= 1
                for body in node.bodies.values():
                    body.inputs.pop(position).known = outer.known
