"""Bind a graph's symbols to the shapes of a call's feeds."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping

from emery.base import dim
from emery.base.dim import Symbolic
from emery.base.errors import DimensionMismatchError, ModelError
from emery.base.guards import Requirement, RequirementCheck
from emery.base.size_evaluator import compile_sizes
from emery.base.types import Type

Shapes = tuple[tuple[int, ...], ...]

MAX_SYMBOL_VALUE = 2**48  # The upper end of the search for a symbol inside an expression.


class SymbolBinder:
    """Finds the symbols' values from the shapes of the feeds, given in the order of `types`.

    `definitions` maps each symbol to the size that determines it, and to that size's input number
    and axis. `sources` says the same in words, for errors. `check` checks those requirements that
    involve only these symbols.
    """

    def __init__(self, types: Mapping[str, Type], requirements: Iterable[Requirement]) -> None:
        self.types = types
        axes = [
            (size, input_index, axis)
            for input_index, type_ in enumerate(types.values())
            for axis, size in enumerate(type_.shape)
            if isinstance(size, Symbolic)
        ]
        # Bare symbols come first, so that an expression is solved only as a last resort.
        axes.sort(key=lambda item: (not dim.symbol_name(item[0]), len(item[0].symbols)))
        self.definitions: dict[str, tuple[Symbolic, int, int]] = {}
        for size, input_index, axis in axes:
            match sorted(size.symbols - self.definitions.keys()):
                case [name]:
                    self.definitions[name] = size, input_index, axis
        if undetermined := dim.symbols_of(size for size, _, _ in axes) - self.definitions.keys():
            raise ModelError(
                f"the inputs' sizes do not determine {', '.join(sorted(undetermined))}"
            )
        names = list(types)
        self.sources = {
            name: f"from axis {axis} of input {names[input_index]!r}"
            for name, (_, input_index, axis) in self.definitions.items()
        }
        checkable = (item for item in requirements if item.symbols <= self.sources.keys())
        self.check = RequirementCheck(checkable, self.sources)
        self._all_sizes = compile_sizes(size for type_ in types.values() for size in type_.shape)

    def bind(self, shapes: Shapes) -> dict[str, int]:
        """Return the symbols' values, or raise if the shapes do not match the input types."""
        for (name, type_), shape in zip(self.types.items(), shapes, strict=True):
            if len(shape) != len(type_.shape):
                raise self._mismatch(name, shape, f"it has {len(shape)} axes")
        sizes: dict[str, int] = {}
        for name, (size, input_index, axis) in self.definitions.items():
            actual = shapes[input_index][axis]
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
    """Find by bisection the smallest value of `name` at which a monotonic size reaches `actual`."""

    def size_at(value: int) -> int:
        return size.evaluate({**sizes, name: value})

    sign = 1 if size_at(MAX_SYMBOL_VALUE) >= size_at(0) else -1
    return bisect.bisect_left(
        range(MAX_SYMBOL_VALUE), sign * actual, key=lambda v: sign * size_at(v)
    )
