"""Requirements on symbolic sizes, and shape guards."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from emery.base import dim
from emery.base.dim import Size


class Relation(Enum):
    """How the two sizes of a requirement must relate. Each value is a phrase for error messages."""

    EQUAL = "must be equal"
    AT_LEAST = "the first must be at least the second"
    BROADCAST = "must be equal, or one of them 1"


_TESTS: dict[Relation, Callable[[int, int], bool]] = {
    Relation.EQUAL: lambda left, right: left == right,
    Relation.AT_LEAST: lambda left, right: left >= right,
    Relation.BROADCAST: lambda left, right: left == right or left == 1 or right == 1,
}


@dataclass(frozen=True)
class Requirement:
    """A relation that must hold between two sizes. `subject` names them in the error message."""

    relation: Relation
    left: Size
    right: Size
    subject: str = field(compare=False)

    @property
    def symbols(self) -> set[str]:
        return dim.symbols_of((self.left, self.right))

    def static_truth(self) -> bool | None:
        """Whether this holds for all values of the symbols or for none; None if it depends."""
        left, right = self.left, self.right
        if isinstance(left, int) and isinstance(right, int):
            return _TESTS[self.relation](left, right)
        if left == right or (self.relation is Relation.BROADCAST and 1 in (left, right)):
            return True
        if self.relation is Relation.AT_LEAST and dim.always_at_most(right, left):
            return True
        return None

    def message(self, sources: Mapping[str, str]) -> list[str | Size]:
        """The parts of the error for a failed check, in which a size stands for its value.

        `sources` says where each symbol got its value.
        """
        left, right = (
            [size] if isinstance(size, int) else [size, f" ({size})"]
            for size in (self.left, self.right)
        )
        parts = [f"{self.subject} are ", *left, " and ", *right, f", but {self.relation.value}"]
        return parts + describe_sources(self.symbols, sources)


def describe_sources(symbols: Iterable[str], sources: Mapping[str, str]) -> list[str | Size]:
    """The parts of a message that say what value each symbol has, and where it came from."""
    parts: list[str | Size] = []
    for name in sorted(sources.keys() & set(symbols)):
        parts += f"; {name} = ", dim.symbol(name), f" {sources[name]}"
    return parts


class ShapeGuards:
    """Shape guards: conditions on `symbols` that nearly always hold, assumed to simplify sizes.

    The caller checks them before it runs the graph. If one fails, it builds another graph without
    speculation.
    """

    def __init__(self, symbols: Iterable[str]) -> None:
        self._symbols = frozenset(symbols)
        self.requirements: dict[Requirement, None] = {}

    def speculate_at_least(self, size: Size, minimum: int) -> bool:
        """Add the shape guard `size >= minimum` if possible, and return whether it is in force.

        It must be checkable before the graph runs, and plausible for large values of the symbols.
        """
        guard = Requirement(Relation.AT_LEAST, size, minimum, "")
        lowest, highest = dim.bounds(size)
        holds_when_large = highest >= minimum and (highest == math.inf or lowest > -math.inf)
        if guard.symbols and guard.symbols <= self._symbols and holds_when_large:
            self.requirements[guard] = None
        return guard in self.requirements

    def speculate_equal(self, left: Size, right: Size) -> bool:
        """Add the shape guard `left == right` if possible, and return whether it is in force."""
        guard = Requirement(Relation.EQUAL, left, right, "")
        if guard.symbols and guard.symbols <= self._symbols:
            self.requirements[guard] = None
        return guard in self.requirements

    def speculate_not_huge(self, limits: Iterable[tuple[Size, int]]) -> bool:
        """Add the guards `size <= limit`, for limits that only enormous inputs would exceed.

        Return whether all are in force. Otherwise none is added.
        """
        guards = [Requirement(Relation.AT_LEAST, limit, size, "") for size, limit in limits]
        needed = [guard for guard in guards if not guard.static_truth()]
        if not all(guard.symbols and guard.symbols <= self._symbols for guard in needed):
            return False
        self.requirements |= dict.fromkeys(needed)
        return True


class EqualityGuards(ShapeGuards):
    """Shape guards that speculate only that sizes are equal."""

    def speculate_at_least(self, size: Size, minimum: int) -> bool:
        return False

    def speculate_not_huge(self, limits: Iterable[tuple[Size, int]]) -> bool:
        return False
