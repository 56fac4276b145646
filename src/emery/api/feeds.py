"""Check what the caller feeds, and bind the symbols to its sizes."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.capacity import check_fits, needing_memory
from emery.base.dim import Symbolic
from emery.base.dtypes import BOOL, COMPLEX, FLOATS, NARROW_FLOATS, short_name
from emery.base.errors import DimensionMismatchError, DtypeMismatchError, ModelError
from emery.base.size_program import compile_sizes
from emery.ir.requirements import Requirement, RequirementCheck
from emery.ir.types import Boxed, MapOf, OptionalOf, Outline, SequenceOf, Type

Shapes = tuple[tuple[int, ...], ...]

LARGEST_SYMBOL = 2**48


def plain_feed(name: str, feed: Any, type_: Type) -> Any:
    if not isinstance(type_, Boxed):
        return plain_array(name, feed, type_.dtype)
    match type_:
        case Outline(dtype):
            return plain_array(name, feed, dtype)
        case OptionalOf(content):
            return None if feed is None else plain_feed(name, feed, content)
        case SequenceOf(item) if isinstance(feed, list | tuple):
            return [plain_feed(f"{name}[{at}]", part, item) for at, part in enumerate(feed)]
        case MapOf(key, value) if isinstance(feed, Mapping):
            keys = plain_array(f"{name}.keys()", list(feed), key)
            values = plain_array(f"{name}.values()", list(feed.values()), value)
            if keys.ndim == values.ndim == 1:
                return dict(zip(keys.tolist(), values.tolist(), strict=True))
    raise DtypeMismatchError(f"input {name!r} must be a {type_}, but is {feed!r:.80}")


def plain_array(name: str, feed: Any, dtype: np.dtype) -> np.ndarray:
    """`feed` as dense, aligned memory of `dtype`. It is copied only if it is not that already."""
    if dtype.hasobject:
        return _strings(name, feed)
    if type(feed) is np.ndarray and feed.dtype == dtype:
        flags = feed.flags
        if flags.c_contiguous and flags.aligned:
            return feed
    try:
        array = np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DimensionMismatchError(f"input {name!r} is not an array: {error}") from None
    if short_name(array.dtype) != short_name(dtype) and not _converts(feed, array, dtype):
        came = _described(feed, array)
        raise DtypeMismatchError(f"input {name!r} must be {short_name(dtype)}, but {came}")
    check_fits(array.size * dtype.itemsize)  # A broadcast array takes no room until it is copied.
    with needing_memory(f"to copy input {name!r}"):
        return np.require(array, dtype, ["C", "A", "E"])


def _described(feed: Any, array: np.ndarray) -> str:
    if array.dtype.kind not in "OSU":
        return f"is {short_name(array.dtype)}"
    items = np.asarray(feed, object).flat if array.ndim else ()
    odd = (f"holds {item!r:.80}" for item in items if not isinstance(item, Number | np.bool_))
    return next(odd, f"is {type(feed).__name__}")


def _strings(name: str, feed: Any) -> np.ndarray:
    array = np.array(feed, object, order="C")
    for item in array.flat:
        if not isinstance(item, str | bytes):
            raise DtypeMismatchError(f"input {name!r} must hold strings, not {type(item).__name__}")
    return array


def _converts(feed: Any, array: np.ndarray, dtype: np.dtype) -> bool:
    """Python's own numbers have no dtype, so they take the input's if they are of its kind."""
    if isinstance(feed, np.generic) or not isinstance(feed, list | tuple | int | float):
        return False
    if not array.size or dtype in FLOATS | NARROW_FLOATS | COMPLEX:
        return array.dtype.kind in ("biufc" if dtype in COMPLEX else "biuf")
    return (
        dtype != BOOL and array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
    )


class SymbolBinder:
    """From the shapes of the feeds, in the order of `types`, to the symbols' values.

    `definitions` has, for each symbol, the size that tells it and the input and axis of that size.
    """

    def __init__(self, types: Mapping[str, Type], requirements: Iterable[Requirement]) -> None:
        self.types = types
        axes = [
            (size, number, axis)
            for number, type_ in enumerate(types.values())
            for axis, size in enumerate(type_.shape)
            if isinstance(size, Symbolic)
        ]
        # Bare symbols come first, so that expressions are solved only when nothing else tells.
        axes.sort(key=lambda item: (not dim.symbol_name(item[0]), len(item[0].symbols)))
        self.definitions: dict[str, tuple[Symbolic, int, int]] = {}
        for size, number, axis in axes:
            match sorted(size.symbols - self.definitions.keys()):
                case [name]:
                    self.definitions[name] = size, number, axis
        if loose := dim.symbols_of(size for size, _, _ in axes) - self.definitions.keys():
            raise ModelError(f"the inputs' sizes cannot tell {', '.join(sorted(loose))} apart")
        names = list(types)
        self.sources = {
            name: f"from axis {axis} of input {names[number]!r}"
            for name, (_, number, axis) in self.definitions.items()
        }
        decided = (item for item in requirements if item.symbols <= self.sources.keys())
        self.check = RequirementCheck(decided, self.sources)
        self._all_sizes = compile_sizes(size for type_ in types.values() for size in type_.shape)

    def bind(self, shapes: Shapes) -> dict[str, int]:
        for (name, type_), shape in zip(self.types.items(), shapes, strict=True):
            if len(shape) != len(type_.shape):
                raise self._mismatch(name, shape, f"it has {len(shape)} axes")
        sizes: dict[str, int] = {}
        for name, (size, number, axis) in self.definitions.items():
            actual = shapes[number][axis]
            sizes[name] = actual if dim.symbol_name(size) else _solve(size, name, actual, sizes)
        if self._all_sizes(sizes) != [*itertools.chain.from_iterable(shapes)]:
            raise next(self._mismatches(shapes, sizes))
        return sizes

    def _mismatches(self, shapes: Shapes, sizes: Mapping[str, int]) -> Iterator[Exception]:
        for (name, type_), shape in zip(self.types.items(), shapes, strict=True):
            for axis, wanted in enumerate(type_.shape):
                if dim.evaluate(wanted, sizes) != shape[axis]:
                    yield self._mismatch(name, shape, self._reason(axis, wanted, sizes))

    def _reason(self, axis: int, size: dim.Size, sizes: Mapping[str, int]) -> str:
        names = sorted(dim.symbols_of([size]))
        known = "".join(f"; {name} = {sizes[name]} {self.sources[name]}" for name in names)
        return f"axis {axis} must be {size}{known}"

    def _mismatch(self, name: str, shape: tuple[int, ...], reason: str) -> DimensionMismatchError:
        return DimensionMismatchError(
            f"input {name!r} must have shape {dim.shape_text(self.types[name].shape)}, "
            f"but has {dim.shape_text(shape)}: {reason}"
        )


def _solve(size: Symbolic, name: str, actual: int, sizes: Mapping[str, int]) -> int:
    """The least value of `name` at which a rising or falling `size` reaches `actual`."""

    def at(value: int) -> int:
        return size.evaluate({**sizes, name: value})

    sign = 1 if at(LARGEST_SYMBOL) >= at(0) else -1
    return bisect.bisect_left(range(LARGEST_SYMBOL), sign * actual, key=lambda v: sign * at(v))
