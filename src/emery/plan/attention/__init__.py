"""Attention, planned so that no head's scores are ever all stored."""

from collections.abc import Sequence

from emery.passes.fusion import Group
from emery.plan.attention import few_queries, many_queries
from emery.plan.attention.chains import chained
from emery.plan.attention.parts import Attention
from emery.plan.steps import Steps

__all__ = ["chained", "lower"]


def lower(steps: Steps, chain: Sequence[Group]) -> None:
    """Where the count of queries is symbolic both ways are planned, and one gets no work."""
    attention = Attention.of(steps, chain)
    few = few_queries.count(attention)
    if few != 0:
        few_queries.lower(steps, attention, few)
    if (many := attention.query.shape[-2] - few) != 0:
        many_queries.lower(steps, attention, many)
