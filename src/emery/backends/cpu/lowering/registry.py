"""The registry of lowerings, by operator name."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from emery.base.dtypes import COMPLEX, F32, STRINGS
from emery.ir.graph import Node

Lower = TypeVar("Lower", bound=Callable[..., None])


class Lowering(NamedTuple):
    """How to lower an operator, and to which of its nodes that applies.

    It is called as `lower(builder, node)`, with the group's `Epilogue` too if it `takes_epilogue`.
    Only one that `binds_symbols` is given nodes whose results' sizes depend on data.
    """

    lower: Callable[..., None]
    applies: Callable[[Node], bool]
    takes_epilogue: bool
    binds_symbols: bool


LOWERINGS: dict[str, list[Lowering]] = {}  # The first of an operator's that applies is used.


def lowers(
    *names: str,
    when: Callable[[Node], bool] = lambda _: True,
    epilogue: bool = False,
    binds_symbols: bool = False,
) -> Callable[[Lower], Lower]:
    """Register a function as the lowering of some operators, for nodes that satisfy `when`."""

    def register(lower: Lower) -> Lower:
        for name in names:
            LOWERINGS.setdefault(name, []).append(Lowering(lower, when, epilogue, binds_symbols))
        return lower

    return register


def is_f32(node: Node) -> bool:
    return node.output.dtype == F32


def applicable(node: Node) -> Lowering | None:
    """The first lowering that applies to a node, among those that are registered so far."""
    lowerings = LOWERINGS.get(node.op.name)
    # Only NumPy can hold Python objects or complex numbers.
    if not lowerings or node.output.boxed or node.output.dtype in STRINGS | COMPLEX:
        return None
    capable = (item for item in lowerings if item.binds_symbols or not node.new_symbols)
    return next((item for item in capable if item.applies(node)), None)
