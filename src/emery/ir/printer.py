"""Print a graph as text."""

from emery.ir.graph import Graph, Node, Value

_MAX_ELEMENTS_SHOWN = 8
_MAX_ATTRIBUTE_LENGTH = 200


def graph_text(graph: Graph) -> list[str]:
    """Format a line for each node, with the bodies of control flow indented under their node."""
    lines = []
    for node in graph.nodes:
        lines.append(node_text(node))
        for name, body in node.bodies.items():
            lines.append(f"  {name}({', '.join(map(repr, body.inputs))}):")
            lines += (f"    {line}" for line in graph_text(body))
    return lines


def node_text(node: Node) -> str:
    """Format a node as one line, such as `'y': f32[batch, 8] = Softmax('x', axis=1)`."""
    parameters = node.op.signature.parameters
    arguments = [_operand_text(value) for value in node.inputs]
    arguments += [
        f"{name}={value!r:.{_MAX_ATTRIBUTE_LENGTH}}"
        for name, value in node.attributes.items()
        if name not in parameters or repr(value) != repr(parameters[name].default)
    ]
    results = ", ".join(map(repr, node.outputs))
    return f"{results} = {node.op.name}({', '.join(arguments)})"


def _operand_text(value: Value | None) -> str:
    if value is None:
        return "_"
    if value.known is None or not value.is_constant:
        return repr(value.name)
    if value.known.size <= _MAX_ELEMENTS_SHOWN:
        return str(value.known.tolist())
    return f"constant {value.type}"
