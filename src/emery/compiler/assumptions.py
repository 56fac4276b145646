"""Assertions on symbols: what they let inference simplify, and the checks that enforce them."""

import math
from collections.abc import Iterable

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import LimitError, ModelError
from emery.base.guards import Relation, Requirement
from emery.base.size_parser import parse_comparisons

MAX_COMPARISONS = 1000


class Assumptions:
    """A limit on one symbol, or a symbol's equality to something, simplifies. All are checked."""

    def __init__(self, texts: str | Iterable[str]) -> None:
        if not isinstance(texts, Iterable):
            raise ModelError(f"assertions are given as text, not as {type(texts).__name__}")
        stated = [r for text in ([texts] if isinstance(texts, str) else texts) for r in _read(text)]
        if len(stated) > MAX_COMPARISONS:
            raise LimitError(f"the assumptions make over {MAX_COMPARISONS:,} comparisons")
        self.symbols = {name for item in stated for name in item.symbols}
        self._equal_to: dict[str, Size] = {}
        for item in stated:
            if item.relation is Relation.EQUAL:
                self._eliminate(self._reduced(item.left), self._reduced(item.right))
        # Checks are written in symbols without limits, or they would simplify to nothing.
        self.requirements = [
            Requirement(
                item.relation, self._reduced(item.left), self._reduced(item.right), item.subject
            )
            for item in stated
        ]
        self._limits: dict[str, dim.Bounds] = {}
        for item in self.requirements:
            if item.static_truth() is False or not self._narrow(item):
                raise ModelError(f"{item.subject.partition(': its sides')[0]} can never hold")

    def apply(self, size: Size) -> Size:
        limited = {name: dim.symbol(name, limits) for name, limits in self._limits.items()}
        return dim.substitute(self._reduced(size), limited)

    def _reduced(self, size: Size) -> Size:
        return dim.substitute(size, self._equal_to)

    def _eliminate(self, left: Size, right: Size) -> None:
        for side, other in ((left, right), (right, left)):
            name = dim.symbol_name(side)
            if name and name not in dim.symbols_of([other]) and dim.bounds(other)[0] >= 0:
                replaced = {
                    key: dim.substitute(v, {name: other}) for key, v in self._equal_to.items()
                }
                self._equal_to = {**replaced, name: other}
                return

    def _narrow(self, item: Requirement) -> bool:
        """Use `factor*symbol + offset >= 0`, if that is its form. False if nothing is left."""
        terms = dict(dim.terms_of(item.left - item.right))
        offset = terms.pop((), 0)
        if item.relation is not Relation.AT_LEAST or len(terms) != 1:
            return True
        (((atom, *others), factor),) = terms.items()
        if others or atom.kind != "symbol":
            return True
        low, high = self._limits.get(atom.text, (0, math.inf))
        if factor > 0:
            low = max(low, -(offset // factor))
        else:
            high = min(high, offset // -factor)
        self._limits[atom.text] = low, high
        return low <= high


def _read(text: str) -> list[Requirement]:
    subject, found = f"the assumption {text!r}: its sides", []
    for left, relation, right in parse_comparisons(text):
        if relation.startswith("<"):
            left, right = right, left
        if relation in ("<", ">"):
            right += 1
        kind = Relation.EQUAL if relation == "==" else Relation.AT_LEAST
        found.append(Requirement(kind, left, right, subject))
    return found
