"""The syntax tree of an NNEF document.

An expression is a `Name`, an `Invocation`, a literal, or a list or tuple of expressions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emery.base.errors import LimitError

MAX_DEPTH = 100


@dataclass(frozen=True)
class Name:
    """An identifier, as opposed to a string literal."""

    text: str


@dataclass(frozen=True)
class Invocation:
    """A call of an operation or a fragment."""

    operator: str
    positional: Sequence[Any] = ()
    named: Mapping[str, Any] = field(default_factory=dict)
    type_name: str | None = None  # As in `external<integer>`.


class Assignment(NamedTuple):
    """A statement. `targets` is a `Name`, or a list or tuple of targets."""

    targets: Any
    value: Any


class Fragment(NamedTuple):
    """A fragment definition (NNEF's function), or the main graph."""

    parameters: list[str]
    defaults: dict[str, Any]
    results: list[str]
    assignments: list[Assignment]


class Document(NamedTuple):
    """A parsed graph.nnef, with the entries of graph.quant by tensor name."""

    graph: Fragment
    fragments: dict[str, Fragment]
    quantizations: dict[str, dict[str, Any]]  # A float variable without an entry has {}.


def children(expression: Any) -> Sequence[Any]:
    if isinstance(expression, Invocation):
        return [*expression.positional, *expression.named.values()]
    return expression if isinstance(expression, list | tuple) else ()


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"an expression is nested over {MAX_DEPTH} deep")


def check_size(expression: Any, max_items: float = math.inf) -> None:
    """Check an expression's depth and width without recursion, so that recursion is then safe."""
    level, depth = [expression], 0
    while level:
        check_depth(depth)
        inner = list(map(children, level))
        if sum(map(len, inner)) > max_items:
            raise LimitError(f"a list of lists has over {max_items:,} items")
        level, depth = [part for parts in inner for part in parts], depth + 1


def walk(expression: Any) -> Iterator[Any]:
    """Yield an expression and all its subexpressions."""
    yield expression
    for part in children(expression):
        yield from walk(part)


def names_in(expression: Any) -> list[str]:
    return [part.text for part in walk(expression) if isinstance(part, Name)]
