"""The binder: the size program that checks a call's shapes, and finds the symbols' values."""

import itertools
from collections.abc import Iterable, Mapping

from emery.base import dim
from emery.base.dim import Symbolic
from emery.base.errors import ModelError
from emery.base.guards import Requirement, describe_sources
from emery.base.types import Type
from emery.executable.programs import GUARD, MISMATCH
from emery.native.size_programs import MessagePart, Scope, SizeProgramBuilder, Value

_SYMBOL_BITS = 48  # Bounds the search for a symbol that is inside an expression.


def find_definitions(types: Mapping[str, Type]) -> dict[str, tuple[Symbolic, str, int]]:
    """Map each symbol to the size that determines it, and to that size's input and axis."""
    axes = [
        (size, name, axis)
        for name, type_ in types.items()
        for axis, size in enumerate(type_.shape)
        if isinstance(size, Symbolic)
    ]
    # Bare symbols come first, so that an expression is solved only as a last resort.
    axes.sort(key=lambda item: (not dim.symbol_name(item[0]), len(item[0].symbols)))
    definitions: dict[str, tuple[Symbolic, str, int]] = {}
    for size, name, axis in axes:
        match sorted(size.symbols - definitions.keys()):
            case [symbol]:
                definitions[symbol] = size, name, axis
    if undetermined := dim.symbols_of(size for size, _, _ in axes) - definitions.keys():
        raise ModelError(f"the inputs' sizes do not determine {', '.join(sorted(undetermined))}")
    return definitions


def symbol_sources(types: Mapping[str, Type]) -> dict[str, str]:
    """Say in words, for errors, where each symbol gets its value."""
    definitions = find_definitions(types).items()
    return {
        symbol: f"from axis {axis} of input {name!r}" for symbol, (_, name, axis) in definitions
    }


class BinderBuilder(SizeProgramBuilder):
    """Builds a program whose arguments are the axes of inputs of these types, in order.

    Shapes that fit `general_types` but not `types` fail as a shape guard does, since a general
    specialization would accept them.

    Attributes:
        symbols: the value of each symbol.
        bound: the scope in which the symbols have those values.
    """

    def __init__(self, types: Mapping[str, Type], general_types: Mapping[str, Type]) -> None:
        super().__init__(sum(len(type_.shape) for type_ in types.values()))
        axes = iter(self.arguments)
        self._shapes = {n: list(itertools.islice(axes, len(t.shape))) for n, t in types.items()}
        self._sources = symbol_sources(types)
        self._general = {name: general_types[name] for name in types}
        self.symbols, self.bound = self._bind(self._general, MISMATCH)
        if types != self._general:
            self.symbols, self.bound = self._bind(types, GUARD)

    def require(self, requirements: Iterable[Requirement], kind: str = MISMATCH) -> None:
        """Check those of the requirements that involve only the inputs' symbols."""
        checkable = (item for item in requirements if item.symbols <= self._sources.keys())
        self.bound.require(checkable, self._sources, kind)

    def _bind(self, types: Mapping[str, Type], kind: str) -> tuple[dict[str, Value], Scope]:
        """Find the symbols' values, and check every axis against its type."""
        symbols: dict[str, Value] = {}
        scope, sources = Scope(self, symbols.__getitem__), symbol_sources(types)
        for symbol, (size, name, axis) in find_definitions(types).items():
            actual = self._shapes[name][axis]
            # Speculation may replace a bare `n` by `8*(n/8)`, which says only that 8 divides it.
            is_bare = symbol in map(dim.symbol_name, (size, self._general[name].shape[axis]))
            symbols[symbol] = actual if is_bare else _solve(scope, size, symbol, actual)
        for name, type_ in types.items():
            shape, wanted = self._shapes[name], dim.shape_text(type_.shape)
            problem: list[MessagePart] = [f"input {name!r} must have shape {wanted}, but has ["]
            problem += [part for actual in shape for part in (", ", actual)][1:]
            for axis, stated in enumerate(type_.shape):
                reason = describe_sources(dim.symbols_of([stated]), sources)
                message = [*problem, f"]: axis {axis} must be {stated}", *reason]
                scope.require_equal(shape[axis], scope(stated), kind, message)
        return symbols, scope


def _solve(scope: Scope, size: Symbolic, symbol: str, actual: Value) -> Value:
    """Find, bit by bit, the least value of `symbol` at which a monotonic size reaches `actual`."""

    def size_at(value: Value) -> Value:
        return scope.with_symbols({symbol: value})(size)

    degree = max(sum(symbol in atom.symbols for atom in atoms) for atoms in dim.terms_of(size))
    bits = min(_SYMBOL_BITS, 2 * _SYMBOL_BITS // degree)  # So that no power of it overflows.
    sign = 1 - (size_at(scope(2**bits)) < size_at(scope(0))) * 2
    target, found = actual * sign, scope(0)
    for step in (2**bit for bit in reversed(range(bits))):
        falls_short = size_at(found + (step - 1)) * sign < target
        found += falls_short * step
    return found
