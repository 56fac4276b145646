"""Decide which nodes run as one kernel: elementwise chains, alone or as a producer's epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, field

from emery.base import tuning
from emery.base.dtypes import U8
from emery.ir.graph import Graph, Node
from emery.ir.operator import Trait

_VIEWS = Trait.VIEW | Trait.RESHAPE


@dataclass(eq=False)
class FusionGroup:
    """Nodes in running order, of which only the last has results that others read.

    `anchor` is the one node that is not elementwise, if there is one. If an elementwise node reads
    the result, `declined` says why that is not in this group.
    """

    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    declined: str = ""


def _is_widened_again(node: Node, users: list[Node]) -> bool:
    """Levels are the cheapest thing to pass from one kernel to the next."""
    is_levels = node.op.name == "Cast" and node.output.dtype == U8 and node.output.size != 1
    return is_levels and all(user.op.name == "Cast" for user in users)


def fuse(
    graph: Graph, can_inline: Callable[[Node], bool], takes_epilogue: Callable[[Node], bool]
) -> list[FusionGroup]:
    """The graph's nodes in groups, in an order in which the groups can run."""
    users, outputs = graph.users(), set(graph.outputs.values())
    open_groups: dict[Node, FusionGroup] = {}
    groups: list[FusionGroup] = []

    def group_to_join(node: Node, inlines: bool) -> FusionGroup | str:
        """The one that alone reads `node`'s result, element for element, or else why not."""
        readers = users.get(node.output, [])
        if not any(Trait.ELEMENTWISE in reader.op.traits for reader in readers):
            return ""
        if not inlines and not takes_epilogue(node):
            return "" if node.op.traits & _VIEWS else "its kernel takes in no further work"
        if node.output in outputs:
            return "its result is also an output"
        if len(found := {open_groups.get(reader, reader) for reader in readers}) > 1:
            return f"its result is read by {len(found)} steps"
        if not isinstance(group := found.pop(), FusionGroup):
            return f"{group.op.name} has no kernel for these types"
        if len(group.nodes) >= tuning.MAX_FUSED_NODES:
            return f"the next step already has {tuning.MAX_FUSED_NODES} nodes"
        if _is_widened_again(node, readers):
            return "its bytes are the cheapest thing to pass on"
        if node.output.shape != group.nodes[0].output.shape:
            return "its result is broadcast, and would be computed many times"
        if group.anchor and not inlines:
            return f"its reader is already fused with {group.anchor!r}"
        return group

    for node in reversed(graph.nodes):
        inlines = Trait.ELEMENTWISE in node.op.traits and can_inline(node)
        if isinstance(group := group_to_join(node, inlines), str):
            groups.append(group := FusionGroup(declined=group))
        group.nodes.append(node)
        if inlines:
            open_groups[node] = group
        else:
            group.anchor = node
    for group in groups:
        group.nodes.reverse()
    return groups[::-1]
