"""An NNEF document. An expression is a `Name`, a `Call`, a literal, or a list or tuple of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emery.base.errors import LimitError

MAX_DEPTH = 100


@dataclass(frozen=True)
class Name:
    text: str


@dataclass(frozen=True)
class Call:
    operator: str
    positional: Sequence[Any] = ()
    named: Mapping[str, Any] = field(default_factory=dict)
    element: str | None = None  # As in `external<integer>`.


class Assignment(NamedTuple):
    targets: Any
    value: Any


class Fragment(NamedTuple):
    parameters: list[str]
    defaults: dict[str, Any]
    results: list[str]
    assignments: list[Assignment]


class Document(NamedTuple):
    graph: Fragment
    fragments: dict[str, Fragment]
    quantizations: dict[str, dict[str, Any]]  # Empty for a variable of floats that has none.


def inner_parts(expression: Any) -> Sequence[Any]:
    if isinstance(expression, Call):
        return [*expression.positional, *expression.named.values()]
    return expression if isinstance(expression, list | tuple) else ()


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"an expression is nested over {MAX_DEPTH} deep")


def check_extent(expression: Any, most_parts: float = math.inf) -> None:
    """Without recursion, so that what passes may be walked with it."""
    level, depth = [expression], 0
    while level:
        check_depth(depth)
        inner = list(map(inner_parts, level))
        if sum(map(len, inner)) > most_parts:
            raise LimitError(f"a list of lists has over {most_parts:,} items")
        level, depth = [part for parts in inner for part in parts], depth + 1


def parts_of(expression: Any) -> Iterator[Any]:
    yield expression
    for part in inner_parts(expression):
        yield from parts_of(part)


def names_in(expression: Any) -> list[str]:
    return [part.text for part in parts_of(expression) if isinstance(part, Name)]
