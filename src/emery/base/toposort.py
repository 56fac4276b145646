"""Topological sort, without recursion."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from emery.base.errors import ModelError

Item = TypeVar("Item", bound=Hashable)


def topological_order(
    roots: Iterable[Item], dependencies: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    """List `roots` and all their dependencies, each after its own.

    The order of `roots` is kept where possible.
    """
    placed: dict[Item, None] = {}
    for root in roots:
        path = {root: iter(dependencies(root))}
        while path:
            item, remaining = next(reversed(path.items()))
            dependency = next((other for other in remaining if other not in placed), None)
            if dependency is None:
                placed[item] = None
                path.popitem()
            elif dependency in path:
                raise ModelError(f"the graph has a cycle through {dependency}")
            else:
                path[dependency] = iter(dependencies(dependency))
    return list(placed)
