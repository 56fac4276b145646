"""Read operands that act as attributes, and so must be known at compile time."""

from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ops.checks import known_integers
from emery.ops.terms import Term


def constant_integers(term: Term) -> list[int]:
    """Return the elements of an operand that must be constant."""
    elements = known_integers(term.value)
    if elements is None:
        raise UnsupportedOperatorError(f"{term.value.name!r} must be known when the model loads")
    return elements


def static_sizes(term: Term, count: int | None = None) -> list[Size]:
    """Return the elements of an operand that may depend on input shapes, but not on input data."""
    elements = term.cast(I64).value.sizes
    if elements is None:
        raise UnsupportedOperatorError(f"{term.value.name!r} must not depend on the inputs' data")
    if count is not None and len(elements) != count:
        raise ModelError(f"{term.value.name!r} has {len(elements)} elements, not {count}")
    return elements
