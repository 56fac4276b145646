"""Operator fusion: group elementwise chains into one kernel, alone or as an anchor's epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, field

from emery.base import tuning
from emery.base.dtypes import U8
from emery.ir.graph import Graph, Node
from emery.ir.operator import Trait

_VIEWS = Trait.VIEW | Trait.RESHAPE


@dataclass(eq=False)
class FusionGroup:
    """Nodes that run as one kernel, in order. Only the last one's results are used outside.

    `anchor` is the one node that is not an inlined elementwise operator, if there is one.
    """

    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    decline_reason: str = ""  # Why an elementwise consumer of the result is not in this group.


def _is_quantized_boundary(node: Node, users: list[Node]) -> bool:
    """Whether the node quantizes to u8 and its consumers only cast the result again.

    Fusion stops there, since a quantized tensor is the cheapest thing to pass between kernels.
    """
    is_quantized = node.op.name == "Cast" and node.output.dtype == U8 and node.output.size != 1
    return is_quantized and all(user.op.name == "Cast" for user in users)


def fuse(
    graph: Graph, can_inline: Callable[[Node], bool], takes_epilogue: Callable[[Node], bool]
) -> list[FusionGroup]:
    """Partition the graph's nodes into fusion groups, in topological order.

    The backend says which elementwise nodes it can inline in a formula, and which other nodes have
    a kernel that takes an epilogue.
    """
    users, outputs = graph.users(), set(graph.outputs.values())
    group_of: dict[Node, FusionGroup] = {}  # For inlined nodes, which their producers may join.
    groups: list[FusionGroup] = []

    def group_to_join(node: Node, is_inlined: bool) -> FusionGroup | str:
        """The only group that consumes the node's result elementwise, or else why not to fuse.

        The reason is empty if there is nothing worth reporting.
        """
        consumers = users.get(node.output, [])
        if not any(Trait.ELEMENTWISE in consumer.op.traits for consumer in consumers):
            return ""
        if not is_inlined and not takes_epilogue(node):
            return "" if node.op.traits & _VIEWS else "its kernel takes no epilogue"
        if node.output in outputs:
            return "its result is also an output"
        if len(found := {group_of.get(consumer, consumer) for consumer in consumers}) > 1:
            return f"its result is read by {len(found)} steps"
        if not isinstance(group := found.pop(), FusionGroup):
            return f"{group.op.name} has no kernel for these types"
        if len(group.nodes) >= tuning.MAX_FUSED_NODES:
            return f"the next step already has {tuning.MAX_FUSED_NODES} nodes"
        if _is_quantized_boundary(node, consumers):
            return "its u8 result is the cheapest thing to pass on"
        if node.output.shape != group.nodes[0].output.shape:
            return "its result is broadcast, and would be computed many times"
        if group.anchor and not is_inlined:
            return f"its consumer is already fused with {group.anchor!r}"
        return group

    # Groups grow from consumers to producers, so until the end each lists its last node first.
    for node in reversed(graph.nodes):
        is_inlined = Trait.ELEMENTWISE in node.op.traits and can_inline(node)
        group = group_to_join(node, is_inlined)
        if isinstance(group, str):
            group = FusionGroup(decline_reason=group)
            groups.append(group)
        group.nodes.append(node)
        if is_inlined:
            group_of[node] = group
        else:
            group.anchor = node
    for group in groups:
        group.nodes.reverse()
    return groups[::-1]
