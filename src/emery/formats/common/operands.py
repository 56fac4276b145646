"""Operands that say how an operator works, and so must be known early."""

from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ops.checks import known_integers
from emery.ops.terms import Term


def integers(term: Term) -> list[int]:
    listed = known_integers(term.value)
    if listed is None:
        raise UnsupportedOperatorError(f"{term.value.name!r} must be known when the model loads")
    return listed


def sizes(term: Term, count: int | None = None) -> list[Size]:
    listed = term.cast(I64).value.sizes
    if listed is None:
        raise UnsupportedOperatorError(f"{term.value.name!r} must not depend on the inputs' data")
    if count is not None and len(listed) != count:
        raise ModelError(f"{term.value.name!r} has {len(listed)} elements, not {count}")
    return listed
