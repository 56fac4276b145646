"""Check that a graph is well formed. A failure here is a bug in a pass, not in the model."""

from emery.ir.graph import Graph, Value


def verify(graph: Graph) -> None:
    """Assert that each value has one producer and is defined before its uses, in bodies too."""
    available: set[Value] = set(graph.inputs)

    def check_available(value: Value, consumer: object) -> None:
        if value not in available and not value.is_constant:
            raise AssertionError(f"{consumer} reads {value!r}, which nothing before it produces")

    for node in graph.nodes:
        for value in node.operands:
            check_available(value, node)
        for value in node.outputs:
            if value in available or value.producer is not node:
                raise AssertionError(f"{value!r} has more than one producer")
            available.add(value)
        for body in node.bodies.values():
            verify(body)
    for name, value in graph.outputs.items():
        check_available(value, f"output {name!r}")
