"""Find the values of tract's symbols in the shapes of the inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emery.base import dim
from emery.base.errors import error_context
from emery.base.types import Type
from emery.formats.nnef.scope import NnefScope, is_size
from emery.formats.nnef.syntax import Name, names_in

_VARIABLE = dim.symbol("_variable")


class Occurrence(NamedTuple):
    """The axis of an input from which a symbol takes its value."""

    input: str
    axis: int
    size: Any  # The axis's declaration: the symbol itself, or an expression such as `2 * n + m`.
    inputs: frozenset[str]  # This input, and those that the expression's other symbols come from.


def find_symbols(shapes: Mapping[str, Sequence[Any]]) -> dict[str, Occurrence]:
    """Find the first axis that is each symbol, or else one in which no other is unknown."""
    axes = [(name, *axis) for name, shape in shapes.items() for axis in enumerate(shape)]
    found: dict[str, Occurrence] = {}
    for name, axis, size in sorted(axes, key=lambda item: not isinstance(item[2], Name)):
        symbols = set(names_in(size))
        if len(unknown := symbols - found.keys()) == 1:
            inputs = frozenset([name]).union(*(found[s].inputs for s in symbols - unknown))
            found[unknown.pop()] = Occurrence(name, axis, size, inputs)
    return found


def bind_symbols(
    symbols: Mapping[str, Occurrence], inputs: Mapping[str, Type], scope: NnefScope
) -> None:
    """Give `scope` each symbol's value. That of one in a linear expression is solved for."""
    known = scope.symbols
    for symbol, (name, axis, size, needed) in symbols.items():
        if not needed <= inputs.keys() or axis >= len(inputs[name].shape):
            continue
        with error_context(f"input {name!r}"):
            trials = (0, 1, _VARIABLE)
            start, after_one, general = (scope.evaluate(size, {**known, symbol: n}) for n in trials)
            step = after_one - start if is_size(start) and is_size(after_one) else None
            if not isinstance(step, int) or step < 1 or general != start + step * _VARIABLE:
                continue
            actual = inputs[name].shape[axis]
            known[symbol] = dim.floor_divide(actual - start, step)
            context = scope.builder.inference_context(f"input {name!r}")
            context.require_equal(actual, start + step * known[symbol], f"axis {axis} and its form")
            scope.builder.graph.requirements.update(dict.fromkeys(context.requirements))
