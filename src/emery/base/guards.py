"""Requirements on symbolic sizes, shape guards, and the run-time check of both."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import DimensionMismatchError
from emery.base.size_evaluator import compile_sizes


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

    def violation(
        self, sizes: Mapping[str, int], sources: Mapping[str, str]
    ) -> DimensionMismatchError:
        """Build the error for a failed check. `sources` says where each symbol got its value."""

        def show(size: Size) -> str:
            return str(size) if isinstance(size, int) else f"{size.evaluate(sizes)} ({size})"

        message = f"{self.subject} are {show(self.left)} and {show(self.right)}"
        message += f", but {self.relation.value}"
        for name in sorted(self.symbols & sources.keys()):
            message += f"; {name} = {sizes[name]} {sources[name]}"
        return DimensionMismatchError(message)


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


class RequirementCheck:
    """Checks a list of requirements against the symbols' values."""

    def __init__(self, requirements: Iterable[Requirement], sources: Mapping[str, str]) -> None:
        self.requirements = list(requirements)
        self._sources = sources
        self._tests = [_TESTS[item.relation] for item in self.requirements]
        self._sides = compile_sizes(
            side for item in self.requirements for side in (item.left, item.right)
        )

    def __call__(self, sizes: Mapping[str, int]) -> None:
        sides = self._sides(sizes)
        for index, test in enumerate(self._tests):
            if not test(sides[2 * index], sides[2 * index + 1]):
                raise self.requirements[index].violation(sizes, self._sources)
