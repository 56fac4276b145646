"""List the sizes that a value, a node or a graph depends on."""

from collections.abc import Iterator

from emery.base.dim import Size
from emery.ir.graph import Graph, Node, Value


def sizes_in(item: Graph | Node | Value) -> Iterator[Size]:
    """Yield the sizes in shapes, symbolic constants and requirements, including in bodies."""
    if isinstance(item, Value):
        yield from item.shape
        if item.array is None:
            yield from item.sizes or ()
    elif isinstance(item, Node):
        yield from _sizes_in_all(*item.operands, *item.outputs, *item.bodies.values())
    else:
        yield from _sizes_in_all(*item.nodes, *item.outputs.values())
        for requirement in item.requirements:
            yield from (requirement.left, requirement.right)


def _sizes_in_all(*items: Graph | Node | Value) -> Iterator[Size]:
    for item in items:
        yield from sizes_in(item)
