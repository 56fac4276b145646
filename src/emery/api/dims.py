"""The public forms of symbolic sizes and of tensor types: `Dim` and `TensorInfo`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.assumptions import Assumptions
from emery.base.dim import Shape, Size
from emery.base.errors import DimensionMismatchError, ModelError
from emery.base.size_parser import parse_size
from emery.base.types import MapOf, OptionalOf, PartialTensorType, SequenceOf, TensorType, Type


def _binary_operator(function: Callable[[Any, Any], Size]) -> tuple[Any, Any]:
    """Make the method of a binary operator and its reflected method, such as `__radd__`."""

    def apply(left: Any, right: Any) -> Dim:
        if not isinstance(left, _Operand) or not isinstance(right, _Operand):
            return NotImplemented
        return from_size(function(to_size(left), to_size(right)))

    return apply, lambda self, other: apply(other, self)


def _divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise DimensionMismatchError(f"{dividend} cannot be divided by zero")
    return dim.floor_divide(dividend, divisor)


class Dim:
    """An immutable integer expression in symbols, each of which is zero or more.

    `Dim("2*S+1")` parses one, and the operators `+ - * // %` combine Dims and integers. Dims are
    kept in a canonical form, and a constant one equals its `int`.
    """

    __slots__ = ("_size",)

    def __init__(self, value: Dim | int | str = 0) -> None:
        self._size = to_size(value)

    @classmethod
    def parse(cls, text: str) -> Dim:
        """Parse `+ - * / %`, `min` and `max` over integers and symbols. `/` is floor division."""
        return from_size(parse_size(text))

    __add__, __radd__ = _binary_operator(operator.add)
    __sub__, __rsub__ = _binary_operator(operator.sub)
    __mul__, __rmul__ = _binary_operator(operator.mul)
    __floordiv__, __rfloordiv__ = _binary_operator(_divide)
    __mod__, __rmod__ = _binary_operator(lambda a, b: a - _divide(a, b) * b)

    def __neg__(self) -> Dim:
        return from_size(-self._size)

    def ceil_div(self, divisor: Dim | int | str) -> Dim:
        """Divide, rounding up."""
        size, by = to_size(self), to_size(divisor)
        is_positive = dim.bounds(by)[0] > 0
        return from_size(dim.ceil_divide(size, by) if is_positive else -_divide(-size, by))

    def min(self, *others: Dim | int | str) -> Dim:
        """The minimum of this Dim and the others."""
        return from_size(dim.minimum(*map(to_size, (self, *others))))

    def max(self, *others: Dim | int | str) -> Dim:
        """The maximum of this Dim and the others."""
        return from_size(dim.maximum(*map(to_size, (self, *others))))

    @property
    def symbols(self) -> frozenset[str]:
        """The names of the symbols that it depends on."""
        return frozenset(dim.symbols_of([self._size]))

    def substitute(self, values: Mapping[Any, Any] | None = None, /, **named: Any) -> Dim:
        """Replace symbols by integers or other Dims, all at the same time."""
        sizes = {str(name): to_size(value) for name, value in {**(values or {}), **named}.items()}
        for name in self.symbols & sizes.keys():
            if dim.bounds(sizes[name])[1] < 0:
                raise DimensionMismatchError(f"{name} cannot be {sizes[name]}, which is negative")
        return from_size(dim.substitute(self._size, sizes))

    def evaluate(self, values: Mapping[Any, Any] | None = None, /, **named: Any) -> int:
        """The integer value, given a value for every symbol."""
        return int(self.substitute(values, **named))

    def simplify(self, assume: str | Iterable[str] = ()) -> Dim:
        """A simplified Dim, which equals this one wherever the assumptions hold."""
        return from_size(parse_size(dim.full_text(Assumptions(assume).apply(self._size))))

    def bounds(self, assume: str | Iterable[str] = ()) -> tuple[int | None, int | None]:
        """A lower and an upper bound under the assumptions, or None for a side that has none.

        The bounds may not be tight.
        """
        low, high = dim.bounds(Assumptions(assume).apply(self._size))
        return None if math.isinf(low) else int(low), None if math.isinf(high) else int(high)

    def __index__(self) -> int:
        if not isinstance(self._size, int):
            raise _UnknownValueError(f"{self} needs values for {', '.join(sorted(self.symbols))}")
        return self._size

    def __eq__(self, other: object) -> bool:
        return self._size == to_size(other) if isinstance(other, _Operand) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._size)

    def __bool__(self) -> bool:
        return self._size != 0

    def __str__(self) -> str:
        return dim.full_text(self._size)

    def __repr__(self) -> str:
        return f"Dim({str(self)!r})"

    def __reduce__(self) -> tuple[type[Dim], tuple[str]]:
        return Dim, (str(self),)


class _UnknownValueError(DimensionMismatchError, TypeError):
    """A symbolic Dim was used as an integer.

    It is also a `TypeError`, which is how Python and NumPy learn that an object is not an integer.
    """


_Operand = Dim | int | np.integer


def to_size(value: Any) -> Size:
    """Convert a Dim, an integer or text to an internal size."""
    if isinstance(value, Dim):
        return value._size
    if isinstance(value, str):
        return parse_size(value)
    if not isinstance(value, int | np.integer):
        raise ModelError(f"a size is an integer, a Dim or text, not {value!r}")
    return int(value)


def to_shape(sizes: Iterable[Any]) -> Shape:
    return tuple(map(to_size, sizes))


def from_size(size: Size) -> Dim:
    """Wrap an internal size in a Dim."""
    result = Dim()
    result._size = size
    return result


@dataclass(frozen=True)
class TensorInfo:
    """The description of a model's input or output.

    Attributes:
        name: its name in the model.
        dtype: the dtype of its elements.
        shape: an int or `Dim` for each axis. None if the rank is unknown or it is not a tensor.
        kind: "tensor", "sequence", "map" or "optional".
    """

    name: str
    dtype: np.dtype
    shape: tuple[int | Dim, ...] | None
    kind: str = "tensor"


def tensor_info(name: str, type_: Type) -> TensorInfo:
    """Describe an internal type for users."""
    match type_:
        case TensorType(dtype, sizes):
            # Parsing the text again drops the bounds that the model's assumptions gave the symbols.
            shape = (size if isinstance(size, int) else Dim(str(size)) for size in sizes)
            return TensorInfo(name, dtype, tuple(shape))
        case PartialTensorType(dtype):
            return TensorInfo(name, dtype, None)
        case MapOf(_, dtype):
            return TensorInfo(name, dtype, None, "map")
        case SequenceOf(item):
            return TensorInfo(name, tensor_info(name, item).dtype, None, "sequence")
        case OptionalOf(content):
            return TensorInfo(name, tensor_info(name, content).dtype, None, "optional")
    return TensorInfo(name, type_.dtype, None)
