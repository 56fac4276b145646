"""What operators require of symbolic sizes. It is checked once the symbols have values."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.errors import DimensionMismatchError
from emery.base.size_program import compile_sizes
from emery.ir.types import Outline, TensorType, Type


class Relation(Enum):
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
    relation: Relation
    left: Size
    right: Size
    subject: str = field(compare=False)

    @property
    def symbols(self) -> set[str]:
        return dim.symbols_of((self.left, self.right))

    def verdict(self) -> bool | None:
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
        """The error to raise. `sources` says where each symbol got its value."""

        def show(size: Size) -> str:
            return str(size) if isinstance(size, int) else f"{size.evaluate(sizes)} ({size})"

        message = f"{self.subject} are {show(self.left)} and {show(self.right)}"
        message += f", but {self.relation.value}"
        for name in sorted(self.symbols & sources.keys()):
            message += f"; {name} = {sizes[name]} {sources[name]}"
        return DimensionMismatchError(message)


class Hopes:
    """What is nearly always true of `symbols`, and lets sizes be simpler.

    Whoever runs the graph checks these, and where one fails, makes another graph without any.
    """

    def __init__(self, symbols: Iterable[str]) -> None:
        self._symbols = frozenset(symbols)
        self.taken: dict[Requirement, None] = {}

    def at_least(self, size: Size, least: int) -> bool:
        """Take it for granted, if it can be checked before the graph runs."""
        hope = Requirement(Relation.AT_LEAST, size, least, "")
        lowest, highest = dim.bounds(size)
        holds_when_large = highest >= least and (highest == math.inf or lowest > -math.inf)
        if hope.symbols and hope.symbols <= self._symbols and holds_when_large:
            self.taken[hope] = None
        return hope in self.taken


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


class Constraints:
    """What a shape rule uses to state its requirements and to name sizes it cannot know."""

    def __init__(self, node: str, new_symbol: Callable[[], str]) -> None:
        self._node = node
        self._new_symbol = new_symbol
        self.requirements: list[Requirement] = []
        self.new_symbols: list[str] = []

    def equal(self, left: Size, right: Size, what: str) -> Size:
        """Require two sizes to be equal, and return the one that says more."""
        self._require(Relation.EQUAL, left, right, what)
        return right if isinstance(right, int) else left

    def at_least(self, size: Size, least: Size, what: str) -> None:
        self._require(Relation.AT_LEAST, size, least, what)

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        result: list[Size] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1 and size != result[axis]:
                    what = f"the operands' sizes on axis {axis}"
                    self._require(Relation.BROADCAST, result[axis], size, what)
                    result[axis] = dim.broadcast(result[axis], size)
        return tuple(result)

    def broadcast_to(self, shape: Shape, target: Shape, what: str) -> None:
        """Require `shape` to stretch to `target` without changing it."""
        pairs = zip(reversed(shape), reversed(target), strict=False)
        clashes = (isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs)
        if len(shape) > len(target) or any(clashes):
            raise DimensionMismatchError(
                f"{what} has shape {dim.shape_text(shape)}, "
                f"which does not broadcast to {dim.shape_text(target)}"
            )
        for size, wanted in zip(self.broadcast(target, shape), target, strict=True):
            self.equal(size, wanted, f"the sizes of {what} and of the data")

    def unknown(self, rank: int) -> Shape:
        """Sizes that depend on data."""
        names = [self._new_symbol() for _ in range(rank)]
        self.new_symbols += names
        return tuple(map(dim.symbol, names))

    def sizes(self, sizes: Iterable[Size | None]) -> Shape:
        """With a new symbol for each that depends on data."""
        return tuple(self.unknown(1)[0] if size is None else size for size in sizes)

    def settle(self, type_: Type) -> Type:
        """An outline of known rank as a tensor's type."""
        if isinstance(type_, Outline) and type_.axes is not None:
            return TensorType(type_.element, self.sizes(type_.axes))
        return type_

    def _require(self, relation: Relation, left: Size, right: Size, what: str) -> None:
        verdict = Requirement(relation, left, right, what).verdict()
        if verdict is None:
            self.requirements.append(Requirement(relation, left, right, f"{self._node}: {what}"))
        elif not verdict:
            raise Requirement(relation, left, right, what).violation({}, {})
