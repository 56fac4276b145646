"""Operator overloading for IR values, so that a decomposition reads like its formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from emery.base.dim import Size
from emery.ir.builder import GraphBuilder, Operand
from emery.ir.graph import Value


def _binary(name: str, reflected: bool = False, **attributes: Any) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        return self.op_on(name, *((other, self) if reflected else (self, other)), **attributes)

    return method


class Term:
    """A `Value` together with a `GraphBuilder`. Each operation on it adds a node to the graph.

    A Python number takes the dtype of the value that it is combined with.
    """

    def __init__(self, build: GraphBuilder, value: Value) -> None:
        self.build, self.value = build, value

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")
    __xor__, __rshift__ = _binary("BitwiseXor"), _binary("BitShift", direction="RIGHT")
    __matmul__ = _binary("MatMul")
    equals = _binary("Equal")

    def __neg__(self) -> Term:
        return self.op("Neg")

    def op(self, name: str, /, *operands: Term | Operand, **attributes: Any) -> Term:
        """Apply an operator with this term as its first input."""
        return self.op_on(name, self, *operands, **attributes)

    def op_on(self, name: str, /, *operands: Term | Operand, **attributes: Any) -> Term:
        """Apply an operator to `operands` alone. This term only supplies the builder."""
        values = (item.value if isinstance(item, Term) else item for item in operands)
        return Term(self.build, self.build.op(name, *values, **attributes))

    def op_outputs(self, name: str, /, *operands: Term | Operand, **attributes: Any) -> list[Term]:
        """Like `op`, for an operator with several outputs."""
        values = [item.value if isinstance(item, Term) else item for item in (self, *operands)]
        return [Term(self.build, value) for value in self.build.apply(name, values, attributes)]

    def where(self, chosen: Term | Operand, otherwise: Term | Operand) -> Term:
        """Select elementwise, with this term as the condition."""
        return self.op("Where", chosen, otherwise)

    def add_optional(self, optional: Term | Value | None) -> Term:
        """Add an optional input, such as a bias, if it is present."""
        return self if optional is None else self + optional

    def cast(self, dtype: np.dtype) -> Term:
        return Term(self.build, self.build.cast(self.value, dtype))

    def reshape(self, *shape: Size) -> Term:
        return Term(self.build, self.build.reshape(self.value, shape))

    def transpose(self, *order: int) -> Term:
        return Term(self.build, self.build.transpose(self.value, order))

    def slice(self, axis: int, start: Size, end: Size) -> Term:
        return Term(self.build, self.build.slice(self.value, axis, start, end))

    def select(self, index: int, axis: int = 0) -> Term:
        """Take one index of an axis, as a view without that axis."""
        return self.slice(axis, index, index + 1).op("Squeeze", [axis])

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.value.shape


def arange(build: GraphBuilder, count: Size | Value) -> Term:
    """Return the i64 vector 0, 1, ..., `count` - 1."""
    limit = count if isinstance(count, Value) else build.size(count)
    return Term(build, build.op("Range", 0, limit, 1))
