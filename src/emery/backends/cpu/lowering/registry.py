"""The registry of lowerings, by operator name."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from emery.base.dtypes import COMPLEX, F32, STRINGS
from emery.ir.graph import Node

Lower = TypeVar("Lower", bound=Callable[..., None])


class Lowering(NamedTuple):
    """How to lower an operator, and to which of its nodes that applies.

    It is called as `lower(builder, node)`, with the group's `Epilogue` too if it `takes_epilogue`.
    """

    lower: Callable[..., None]
    applies: Callable[[Node], bool]
    takes_epilogue: bool


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *names: str, when: Callable[[Node], bool] = lambda _: True, epilogue: bool = False
) -> Callable[[Lower], Lower]:
    """Register a function as the lowering of some operators, for nodes that satisfy `when`."""

    def register(lower: Lower) -> Lower:
        LOWERINGS.update(dict.fromkeys(names, Lowering(lower, when, epilogue)))
        return lower

    return register


def is_f32(node: Node) -> bool:
    return node.output.dtype == F32


def lowering_of(node: Node) -> Lowering | None:
    """The lowering that applies to a node, or None if the node must run in NumPy."""
    lowering = LOWERINGS.get(node.op.name)
    # Only NumPy can find sizes that depend on data, or hold Python objects or complex numbers.
    if (
        not lowering
        or node.new_symbols
        or node.output.boxed
        or node.output.dtype in STRINGS | COMPLEX
    ):
        return None
    return lowering if lowering.applies(node) else None
