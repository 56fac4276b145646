"""The types of values: tensors of known rank, and boxed types that only Python can hold."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from emery.base.dim import Shape, Size, shape_text, symbols_of
from emery.base.dtypes import F32, I64, OBJECT, short_name
from emery.base.errors import DtypeMismatchError

MAX_RANK = 32


class TensorType(NamedTuple):
    """A dtype and a shape of known rank, whose sizes may be symbolic."""

    dtype: np.dtype
    shape: Shape

    def __str__(self) -> str:
        return short_name(self.dtype) + shape_text(self.shape)


class Boxed:
    """The base of the types whose values a plan holds as one Python object, unseen by kernels.

    They are immutable, and compared by their fields. They are not dataclasses, because every start
    of a model would pay for generating their methods.
    """

    dtype = OBJECT
    shape: Shape = ()

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class UnknownType(Boxed):
    """A type that will be known only at run time."""

    __match_args__ = ()

    def __str__(self) -> str:
        return "any type"


class PartialTensorType(Boxed):
    """A tensor type whose rank or some of whose sizes may be unknown."""

    __match_args__ = ("element", "axes")

    def __init__(self, element: np.dtype, axes: tuple[Size | None, ...] | None = None) -> None:
        self.element = element  # The tensor's dtype. `dtype` is that of the box.
        self.axes = axes  # None stands for an unknown size or rank.

    def __str__(self) -> str:
        axes = ["..."] if self.axes is None else ["?" if n is None else n for n in self.axes]
        return f"{short_name(self.element)}[{', '.join(map(str, axes))}]"


class SequenceOf(Boxed):
    """An ONNX sequence, held as a list. An empty one does not constrain shapes in `join`."""

    __match_args__ = ("item", "is_empty")

    def __init__(self, item: Boxed, is_empty: bool = False) -> None:
        self.item, self.is_empty = item, is_empty

    def __str__(self) -> str:
        return f"sequence of {self.item}"


class MapOf(Boxed):
    """An ONNX map, held as a dict of Python numbers or strings."""

    __match_args__ = ("key", "value")

    def __init__(self, key: np.dtype, value: np.dtype) -> None:
        self.key, self.value = key, value

    def __str__(self) -> str:
        return f"map from {short_name(self.key)} to {short_name(self.value)}"


class OptionalOf(Boxed):
    """An ONNX optional, held as its content or None."""

    __match_args__ = ("content",)

    def __init__(self, content: Boxed) -> None:
        self.content = content

    def __str__(self) -> str:
        return f"optional {self.content}"


Type: TypeAlias = TensorType | Boxed


def is_deferred(type_: Type | None) -> bool:
    """Whether the consumers of such a value can be compiled only at run time, once it exists."""
    return isinstance(type_, (UnknownType, PartialTensorType))


def to_partial(type_: Type, hidden: Container[str] = ()) -> Boxed:
    """Convert a type to a boxed one, in which the sizes that use `hidden` symbols are unknown."""
    match type_:
        case TensorType(dtype, axes) | PartialTensorType(dtype, tuple(axes)):
            shown = (
                None if n is None or any(name in hidden for name in symbols_of([n])) else n
                for n in axes
            )
            return PartialTensorType(dtype, tuple(shown))
        case SequenceOf(item, is_empty):
            return SequenceOf(to_partial(item, hidden), is_empty)
        case OptionalOf(content):
            return OptionalOf(to_partial(content, hidden))
    return type_


def join(first: Type, second: Type) -> Boxed:
    """The most specific type that covers both types: their least upper bound."""
    a, b = to_partial(first), to_partial(second)
    match a, b:
        case (UnknownType(), _) | (_, UnknownType()):
            return UnknownType()
        case (OptionalOf(one), OptionalOf(other)) | (OptionalOf(one), other):
            return OptionalOf(join(one, other))
        case _, OptionalOf():
            return join(b, a)
        case SequenceOf(), SequenceOf():
            if a.is_empty or b.is_empty:
                return b if a.is_empty and not b.is_empty else a
            return SequenceOf(join(a.item, b.item))
        case PartialTensorType(), PartialTensorType() if a.element == b.element:
            if a.axes is None or b.axes is None or len(a.axes) != len(b.axes):
                return PartialTensorType(a.element)
            pairs = zip(a.axes, b.axes, strict=True)
            return PartialTensorType(a.element, tuple(n if n == m else None for n, m in pairs))
        case MapOf(), MapOf() if a == b:
            return a
    raise DtypeMismatchError(f"one value would have to be both {a} and {b}")


def runtime_type(value: Any) -> Boxed:
    """The type of a run-time value, in just the detail that selects a compiled graph."""
    if isinstance(value, np.ndarray):
        return PartialTensorType(value.dtype, (None,) * value.ndim)
    if value is None:
        return OptionalOf(UnknownType())
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))  # An empty map counts as i64 to f32.
        dtypes = {str: OBJECT, int: I64}
        return MapOf(dtypes.get(type(key), F32), dtypes.get(type(item), F32))
    if not value:
        return SequenceOf(UnknownType(), is_empty=True)
    first = runtime_type(value[0])
    return SequenceOf(
        PartialTensorType(first.element) if isinstance(first, PartialTensorType) else first
    )
