"""Find attention among a graph's groups: a product, a Softmax and a product."""

from collections.abc import Iterator, Sequence

from emery.base.dtypes import F32
from emery.ir.graph import Graph, Node, Value
from emery.passes.fusion import FusionGroup


def group_attention(graph: Graph, groups: Sequence[FusionGroup]) -> Iterator[list[FusionGroup]]:
    """Each group alone, but those of one attention together, where the last of them stood."""
    users, outputs = graph.users(), set(graph.outputs.values())
    group_of = {node: group for group in groups for node in group.nodes}

    def feeding(group: FusionGroup | None, value: Value) -> FusionGroup | None:
        """The other group that makes `value`, if `group` alone reads it."""
        is_private = value not in outputs and all(group_of[u] is group for u in users[value])
        maker = group_of[value.producer] if value.producer and is_private else None
        return maker if maker is not group and value.dtype == F32 else None

    def ending_in(last: FusionGroup) -> list[FusionGroup] | None:
        if not last.anchor or not _is_attention_matmul(last.anchor):
            return None
        shares = last.anchor.operands[0]
        if len(users[shares]) > 1 or shares is last.anchor.operands[1]:
            return None
        chain, before = [last], feeding(last, shares)
        if before and not before.anchor:  # Some exporters clear rows that are wholly masked.
            chain.append(before)
            made = (feeding(before, v) for node in before.nodes for v in node.operands)
            before = next((g for g in made if g and g.anchor and _is_softmax(g.anchor)), None)
        if not before or not before.anchor or not _is_softmax(before.anchor):
            return None
        first = feeding(before, before.anchor.operands[0])
        if not first or not first.anchor or not _is_attention_matmul(first.anchor):
            return None
        fits = first.anchor.output.shape == shares.shape
        fits &= shares.shape[:-1] == last.anchor.output.shape[:-1]
        return [first, before, *reversed(chain)] if fits and shares.size != 0 else None

    chains: dict[FusionGroup, list[FusionGroup]] = {}
    for group in groups:
        if (chain := ending_in(group)) and not chains.get(chain[0]):
            chains |= {member: [] for member in chain} | {group: chain}
    return filter(None, (chains.get(group, [group]) for group in groups))


def _is_attention_matmul(node: Node) -> bool:
    if node.op.name != "MatMul" or node.output.dtype != F32 or node.output.size == 0:
        return False
    return min(value.rank for value in node.operands) >= 2 and node.operands[1].array is None


def _is_softmax(node: Node) -> bool:
    return node.op.name == "Softmax" and node.attributes["axis"] in (-1, node.output.rank - 1)
