"""Follow sizes through floats, as exporters write `int(ceil(float(height) / 32))`.

A float is followed only while IEEE arithmetic gives exactly the rational result, which a shape
guard on its magnitude ensures.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, I32, I64, OBJECT
from emery.ir.builder import MAX_TRACKED_ELEMENTS, GraphBuilder
from emery.ir.graph import Node, Value

_EXACT_BITS = {F32: 24, F64: 53}
# With larger constants, such as the numerator of 0.1, ordinary sizes would fail the guard.
_MAX_COEFFICIENT = 2**10
_MAX_NODES = 64  # That are visited for one value.
_MOVES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Gather", "Slice", "Concat")


class _NotExact(Exception):
    """A float is not a ratio of sizes."""


@dataclass(frozen=True)
class _Ratio:
    """A float's value. Unless the denominator is a power of two, the float is that value rounded.

    Rounding such a quotient to an integer still gives the exact result, but nothing else does.
    """

    numerator: Size
    denominator: int = 1

    @property
    def exact(self) -> "_Ratio":
        if self.denominator.bit_count() != 1:
            raise _NotExact
        return self

    def floor(self) -> "_Ratio":
        return _Ratio(self.numerator // self.denominator)

    def ceil(self) -> "_Ratio":
        return _Ratio(dim.ceil_divide(self.numerator, self.denominator))

    def negate(self) -> "_Ratio":
        return _Ratio(-self.numerator, self.denominator)


def _on_numerators(combine: Callable[[Any, Any], Size]) -> Callable[[_Ratio, _Ratio], _Ratio]:
    """Make an operation that combines the numerators over a common denominator."""

    def apply(a: _Ratio, b: _Ratio) -> _Ratio:
        common = max(a.exact.denominator, b.exact.denominator)
        return _Ratio(combine(*(x.numerator * (common // x.denominator) for x in (a, b))), common)

    return apply


def _multiply(a: _Ratio, b: _Ratio) -> _Ratio:
    return _Ratio(a.exact.numerator * b.exact.numerator, a.denominator * b.denominator)


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(divisor := b.exact.numerator, int) or divisor <= 0:
        raise _NotExact
    return _Ratio(a.exact.numerator * b.denominator, a.denominator * divisor)


_ARITHMETIC: dict[tuple[str, int], Callable[..., _Ratio]] = {
    ("Floor", 1): _Ratio.floor,
    ("Ceil", 1): _Ratio.ceil,
    ("Neg", 1): _Ratio.negate,
    ("Add", 2): _on_numerators(lambda a, b: a + b),
    ("Sub", 2): _on_numerators(lambda a, b: a - b),
    ("Min", 2): _on_numerators(dim.minimum),
    ("Max", 2): _on_numerators(dim.maximum),
    ("Mul", 2): _multiply,
    ("Div", 2): _divide,
}


class _Tracer:
    """Finds the ratios of a value, and the largest magnitudes for which they hold."""

    def __init__(self) -> None:
        self.limits: dict[tuple[Size, int], None] = {}
        self._nodes_left = _MAX_NODES

    def ratios(self, value: Value) -> np.ndarray:
        if not isinstance(value.size, int) or value.size > MAX_TRACKED_ELEMENTS:
            raise _NotExact
        if value.known is not None:
            return _each(_from_number, value.known.astype(OBJECT))
        self._nodes_left -= 1
        if value.dtype not in _EXACT_BITS or not value.producer or self._nodes_left < 0:
            raise _NotExact
        ratios = self._results(value.producer)
        for ratio in ratios.flat:
            if max(map(abs, [ratio.denominator, *dim.terms_of(ratio.numerator).values()])) > (
                _MAX_COEFFICIENT**2 if isinstance(ratio.numerator, int) else _MAX_COEFFICIENT
            ):
                raise _NotExact
            # With the denominator's margin, no rounded quotient reaches the next integer.
            limit = 2 ** _EXACT_BITS[value.dtype] - ratio.denominator
            self.limits |= dict.fromkeys([(ratio.numerator, limit), (-ratio.numerator, limit)])
        return ratios

    def _results(self, node: Node) -> np.ndarray:
        name, operands = node.op.name, node.operands
        if name == "Cast":
            return self.ratios(operands[0])
        if function := _ARITHMETIC.get((name, len(operands))):
            return _each(function, *map(self.ratios, operands))
        count = len(operands) if name == "Concat" else 1
        parameters = node.inputs[count:]
        if name not in _MOVES or any(value and value.array is None for value in parameters):
            raise _NotExact
        arrays = [*map(self.ratios, operands[:count]), *(v and v.array for v in parameters)]
        moved = node.op.evaluate(*arrays, **node.attributes)
        return np.asarray(moved[0] if isinstance(moved, list) else moved, OBJECT)


def _each(function: Callable[..., _Ratio], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), OBJECT)


def _from_number(number: Any) -> _Ratio:
    if not isinstance(number, float):
        return _Ratio(int(number) if isinstance(number, bool) else number)
    if not math.isfinite(number):
        raise _NotExact
    return _Ratio(*number.as_integer_ratio())


def _rounded_sizes(
    build: GraphBuilder, x: Value, round_: Callable[[_Ratio], _Ratio]
) -> Value | None:
    """Round the elements of a float tensor to sizes, or return None if they are not known."""
    if x.dtype not in _EXACT_BITS or not build.graph.guards:
        return None
    tracer = _Tracer()
    try:
        sizes = [round_(ratio).numerator for ratio in tracer.ratios(x).flat]
    except _NotExact:
        return None
    if not build.graph.guards.speculate_not_huge(tracer.limits):
        return None
    return build.reshape(build.sizes(sizes), x.shape)


def truncated_sizes(build: GraphBuilder, x: Value, dtype: np.dtype) -> Value | None:
    """Cast a float tensor that was computed from sizes to sizes again, if that is possible."""

    def truncate(ratio: _Ratio) -> _Ratio:
        if ratio.denominator == 1 or build.speculate_at_least(ratio.numerator, 0):
            return ratio.floor()
        raise _NotExact

    if x.array is not None or (dtype != I64 and (dtype, x.dtype) != (I32, F32)):
        return None
    sizes = _rounded_sizes(build, x, truncate)
    return sizes and build.cast(sizes, dtype)


def integer_range(build: GraphBuilder, start: Value, limit: Value, delta: Value) -> Value | None:
    """Express a Range of floats that counts up to a size as one of integers, if possible."""
    first, step = start.scalar, delta.scalar
    if first is None or step is None or limit.array is not None:
        return None
    if not all(float(n).is_integer() and abs(n) <= _MAX_COEFFICIENT for n in (first, step)):
        return None
    end = _rounded_sizes(build, limit, _Ratio.ceil if step > 0 else _Ratio.floor) if step else None
    return end and build.cast(build.op("Range", int(first), end, int(step)), start.dtype)
