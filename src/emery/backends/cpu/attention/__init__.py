"""Attention, planned so that no head's scores are ever all stored."""

from collections.abc import Sequence

from emery.backends.cpu.attention import decode, prefill
from emery.backends.cpu.attention.matching import group_attention
from emery.backends.cpu.attention.operands import Attention
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.passes.fusion import FusionGroup

__all__ = ["group_attention", "lower"]


def lower(builder: PlanBuilder, chain: Sequence[FusionGroup]) -> None:
    """Where the count of queries is symbolic both ways are planned, and one gets no work."""
    attention = Attention.from_groups(builder, chain)
    few = decode.query_count(attention)
    if few != 0:
        decode.lower(builder, attention, few)
    if (many := attention.query.shape[-2] - few) != 0:
        prefill.lower(builder, attention, many)
