"""Patterns over expressions, for rules that recognize a formula spelled in small operators."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from emery.ir.graph import Node, Value

# Exporters round constants such as 1/sqrt(2) to f32 or to six digits.
_CONSTANT_TOLERANCE = 2e-6
_COMMUTATIVE = frozenset({"Add", "Mul"})
# Many nodes may look back along one chain, so each may look only so far.
_FARTHEST_LOOK_BACK = 32

Pattern: TypeAlias = "CallPattern | str | float"
Bindings: TypeAlias = dict[str, Value]


@dataclass(frozen=True)
class CallPattern:
    """Matches the result of an operator.

    Among `operands`, a string captures a value (the same one wherever it is repeated) and a
    number matches a one-element constant. `name` captures the result itself.
    """

    op: str
    operands: tuple[Pattern, ...]
    name: str | None = None


def call(op: str, *operands: Pattern, name: str | None = None) -> CallPattern:
    return CallPattern(op, operands, name)


def match(pattern: Pattern, value: Value) -> Bindings | None:
    return next(_matches(pattern, value, {}), None)


def producer_skipping(value: Value, is_skipped: Callable[[Node], bool]) -> Node | None:
    """The first node back along first operands that is not skipped, unless that is far away."""
    node = value.producer
    for _ in range(_FARTHEST_LOOK_BACK):
        if not node or not is_skipped(node):
            return node
        node = node.operands[0].producer
    return None


def is_close(value: Value, number: float) -> bool:
    scalar = value.scalar
    if scalar is None or float(number).is_integer():
        return scalar == number
    return math.isclose(scalar, number, rel_tol=_CONSTANT_TOLERANCE)


def _matches(pattern: Pattern, value: Value, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value:
            yield {**bound, pattern: value}
    elif not isinstance(pattern, CallPattern):
        if is_close(value, pattern):
            yield bound
    elif (node := value.producer) and node.op.name == pattern.op:
        operands = node.operands
        if len(operands) != len(pattern.operands):
            return
        for named in _matches(pattern.name, value, bound) if pattern.name else [bound]:
            yield from _match_all(pattern.operands, operands, named)
            if pattern.op in _COMMUTATIVE:
                yield from _match_all(pattern.operands, operands[::-1], named)


def _match_all(
    patterns: tuple[Pattern, ...], values: list[Value], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for partial in _matches(patterns[0], values[0], bound):
        yield from _match_all(patterns[1:], values[1:], partial)
