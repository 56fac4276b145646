"""A graph's nodes as text."""

from emery.ir.graph import Node, Value

_MAX_ELEMENTS_SHOWN = 8


def node_text(node: Node) -> str:
    """One line, such as `'y': f32[batch, 8] = Softmax('x', axis=1)`."""
    defaults = node.op.signature.parameters
    arguments = [_operand_text(value) for value in node.inputs]
    arguments += [
        f"{name}={value!r}"
        for name, value in node.attributes.items()
        if name not in defaults or repr(value) != repr(defaults[name].default)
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
