"""The user's assumptions about symbols, which simplify sizes and are checked on every run."""

import math
from collections.abc import Iterable

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import LimitError, ModelError
from emery.base.guards import Relation, Requirement
from emery.base.size_parser import parse_comparisons

MAX_COMPARISONS = 1000
# A requirement's message goes on from its subject with "are ... and ...".
_SUBJECT_SUFFIX = ": its sides"


class Assumptions:
    """Parsed assumptions, such as `1 <= S <= 512`.

    Two kinds simplify sizes: a bound on one symbol, and a symbol's equality to another size. All
    kinds are checked, through `requirements`.
    """

    def __init__(self, texts: str | Iterable[str]) -> None:
        if not isinstance(texts, Iterable):
            raise ModelError(f"assumptions must be text, not {type(texts).__name__}")
        parsed = [
            r
            for text in ([texts] if isinstance(texts, str) else texts)
            for r in _parse_assumption(text)
        ]
        if len(parsed) > MAX_COMPARISONS:
            raise LimitError(f"the assumptions make over {MAX_COMPARISONS:,} comparisons")
        self.symbols = {name for requirement in parsed for name in requirement.symbols}
        self._equal_to: dict[str, Size] = {}
        for requirement in parsed:
            if requirement.relation is Relation.EQUAL:
                self._eliminate(
                    self._substitute_equalities(requirement.left),
                    self._substitute_equalities(requirement.right),
                )
        # These leave out the assumed bounds, with which they would simplify to true.
        self.requirements = [
            Requirement(
                requirement.relation,
                self._substitute_equalities(requirement.left),
                self._substitute_equalities(requirement.right),
                requirement.subject,
            )
            for requirement in parsed
        ]
        self._bounds: dict[str, dim.Bounds] = {}
        for requirement in self.requirements:
            if requirement.static_truth() is False or not self._tighten_bounds(requirement):
                assumption = requirement.subject.removesuffix(_SUBJECT_SUFFIX)
                raise ModelError(f"{assumption} can never hold")

    def apply(self, size: Size) -> Size:
        """Simplify a size with the assumed equalities and bounds."""
        bounded = {name: dim.symbol(name, bounds) for name, bounds in self._bounds.items()}
        return dim.substitute(self._substitute_equalities(size), bounded)

    def _substitute_equalities(self, size: Size) -> Size:
        return dim.substitute(size, self._equal_to)

    def _eliminate(self, left: Size, right: Size) -> None:
        """Record an equality as a substitution, if one of its sides is a bare symbol."""
        for side, other in ((left, right), (right, left)):
            name = dim.symbol_name(side)
            if name and name not in dim.symbols_of([other]) and dim.bounds(other)[0] >= 0:
                replaced = {
                    key: dim.substitute(v, {name: other}) for key, v in self._equal_to.items()
                }
                self._equal_to = {**replaced, name: other}
                return

    def _tighten_bounds(self, requirement: Requirement) -> bool:
        """Tighten a symbol's bounds by a requirement of the form `factor*symbol + offset >= 0`.

        Returns False if no value is left. Other forms are ignored.
        """
        terms = dict(dim.terms_of(requirement.left - requirement.right))
        offset = terms.pop((), 0)
        if requirement.relation is not Relation.AT_LEAST or len(terms) != 1:
            return True
        (atom, *others), factor = terms.popitem()
        if others or atom.kind != "symbol":
            return True
        low, high = self._bounds.get(atom.text, (0, math.inf))
        if factor > 0:
            low = max(low, -(offset // factor))
        else:
            high = min(high, offset // -factor)
        self._bounds[atom.text] = low, high
        return low <= high


def _parse_assumption(text: str) -> list[Requirement]:
    """Parse a chain of comparisons into one requirement each."""
    subject = f"the assumption {text!r}{_SUBJECT_SUFFIX}"
    requirements = []
    for left, relation, right in parse_comparisons(text):
        if relation.startswith("<"):
            left, right = right, left
        if relation in ("<", ">"):
            right += 1  # For integers, a > b is a >= b + 1.
        kind = Relation.EQUAL if relation == "==" else Relation.AT_LEAST
        requirements.append(Requirement(kind, left, right, subject))
    return requirements
