"""Pattern matching on the graph, for rules that recognize an expression of small operators."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from emery.ir.graph import Node, Value

# Exporters round constants such as 1/sqrt(2) to f32 or to six digits.
_CONSTANT_TOLERANCE = 2e-6
_COMMUTATIVE = frozenset({"Add", "Mul"})
# Many nodes may search back along one chain, which would take quadratic time without a limit.
_MAX_LOOKBACK = 32

Pattern: TypeAlias = "CallPattern | str | float"
Bindings: TypeAlias = dict[str, Value]


class CallPattern(NamedTuple):
    """Matches the result of an operator.

    Among `operands`, a string captures a value (the same one wherever it is repeated) and a
    number matches a one-element constant. `name` captures the result itself.
    """

    op: str
    operands: tuple[Pattern, ...]
    name: str | None = None


def call(op: str, *operands: Pattern, name: str | None = None) -> CallPattern:
    """Make the pattern of an operator applied to operands."""
    return CallPattern(op, operands, name)


def match(pattern: Pattern, value: Value) -> Bindings | None:
    """Match the expression that computes `value`, and return the captured values by name.

    The operands of Add and Mul match in either order.
    """
    return next(_matches(pattern, value, {}), None) if _may_match(pattern, value) else None


def producer_skipping(value: Value, is_skipped: Callable[[Node], bool]) -> Node | None:
    """Follow first operands back from `value` to the first node that is not skipped.

    Returns None at a graph input or a constant, or if the search gets too long.
    """
    node = value.producer
    for _ in range(_MAX_LOOKBACK):
        if not node or not is_skipped(node):
            return node
        node = node.operands[0].producer
    return None


def is_close(value: Value, number: float) -> bool:
    """Whether `value` is the one-element constant `number`. Integers must match exactly."""
    scalar = value.scalar
    if scalar is None or float(number).is_integer():
        return scalar == number
    return math.isclose(scalar, number, rel_tol=_CONSTANT_TOLERANCE)


def _may_match(pattern: Pattern, value: Value) -> bool:
    """Whether the root and its operands have the right operators. Most attempts fail on that."""
    if not isinstance(pattern, CallPattern):
        return True
    if not (node := value.producer) or node.op.name != pattern.op:
        return False
    names = [operand.producer.op.name for operand in node.operands if operand.producer]
    return all(part.op in names for part in pattern.operands if isinstance(part, CallPattern))


def _matches(pattern: Pattern, value: Value, bindings: Bindings) -> Iterator[Bindings]:
    """Yield each way to extend the bindings so that the pattern matches."""
    if isinstance(pattern, str):
        if bindings.get(pattern, value) is value:
            yield {**bindings, pattern: value}
    elif not isinstance(pattern, CallPattern):
        if is_close(value, pattern):
            yield bindings
    elif (node := value.producer) and node.op.name == pattern.op:
        operands = node.operands
        if len(operands) != len(pattern.operands):
            return
        for with_name in _matches(pattern.name, value, bindings) if pattern.name else [bindings]:
            yield from _match_all(pattern.operands, operands, with_name)
            if pattern.op in _COMMUTATIVE:
                yield from _match_all(pattern.operands, operands[::-1], with_name)


def _match_all(
    patterns: tuple[Pattern, ...], values: list[Value], bindings: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bindings
        return
    for partial in _matches(patterns[0], values[0], bindings):
        yield from _match_all(patterns[1:], values[1:], partial)
