"""Evaluate a graph's or a fragment's assignments into the IR."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from emery.base import dim
from emery.base.errors import ModelError, error_context
from emery.base.size_parser import check_coefficients
from emery.formats.checks import check_inlined_nodes, check_nesting
from emery.formats.nnef.operators import convert
from emery.formats.nnef.syntax import (
    Assignment,
    Fragment,
    Invocation,
    Name,
    check_depth,
    check_size,
    children,
    names_in,
)
from emery.ir.builder import GraphBuilder
from emery.ops.terms import Term

_SIZE_OPERATORS: dict[str, Callable[..., dim.Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": dim.floor_divide,
    "min": dim.minimum,
    "max": dim.maximum,
    "broadcast": dim.broadcast,
}
SIZE_FUNCTIONS = frozenset(_SIZE_OPERATORS)
_MAX_LIST_ITEMS = 1_000_000  # Each assignment can double a list.


@dataclass(frozen=True)
class NnefScope:
    """Evaluates expressions. A value is a `Term`, a size, a literal, or a list of values."""

    builder: GraphBuilder
    fragments: Mapping[str, Fragment]
    symbols: dict[str, dim.Size]  # An operator adds those whose values depend on data.
    read_variable: Callable[[str, str], Any]  # Takes a label and a tensor's name.
    callers: tuple[str, ...] = ()
    depth: int = 0  # The nesting depth of the enclosing expressions, summed over all callers.

    def run(self, assignments: Sequence[Assignment], bindings: dict[str, Any]) -> Mapping[str, Any]:
        """Evaluate `assignments`, add their results to `bindings`, and return all visible names."""
        values, origins = ChainMap(bindings, self.symbols), self.builder.origins
        for targets, expression in assignments:
            check_inlined_nodes(next(self.builder.graph.serial_numbers))
            name = next(iter(names_in(targets)), "")
            self.builder.origins = (*self.callers, name)
            kind = f"{expression.operator} node " if isinstance(expression, Invocation) else ""
            with error_context(f"{kind}{name!r}"):
                self._assign(targets, self.evaluate(expression, values), bindings)
        self.builder.origins = origins
        return values

    def evaluate(self, expression: Any, values: Mapping[str, Any], depth: int = 0) -> Any:
        if isinstance(expression, Name):
            if expression.text not in values:
                raise ModelError(f"{expression.text!r} is read, but nothing gives it a value")
            return values[expression.text]
        if not isinstance(expression, Invocation | list | tuple):
            return expression
        check_depth(self.depth + depth)
        parts = children(expression)
        items = [self.evaluate(part, values, depth + 1) for part in parts]
        if isinstance(expression, Invocation):
            count = len(expression.positional)
            named = dict(zip(expression.named, items[count:], strict=True))
            invocation = replace(expression, positional=items[:count], named=named)
            return replace(self, depth=self.depth + depth)._invoke(invocation)
        # The parser has checked literal lists. One that takes in another list can grow further.
        pairs = zip(parts, items, strict=True)
        if any(
            isinstance(item, list) and isinstance(part, Name | Invocation) for part, item in pairs
        ):
            check_size(items, _MAX_LIST_ITEMS)
        return items

    def _invoke(self, invocation: Invocation) -> Any:
        """Evaluate an invocation whose arguments are already evaluated."""
        name, positional = invocation.operator, invocation.positional
        if name in self.fragments:
            results = list(self.call(name, self.builder, positional, invocation.named).values())
            check_size(results, _MAX_LIST_ITEMS)
            return results[0] if len(results) == 1 else results
        if name not in _SIZE_OPERATORS or invocation.named or not all(map(is_size, positional)):
            return convert(self.builder, invocation, self)
        return check_coefficients(_SIZE_OPERATORS[name](*positional))

    def call(
        self, name: str, builder: GraphBuilder, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Inline a fragment into `builder`, and return its results by name."""
        check_nesting(len(self.callers) + 1, "fragments")
        fragment = self.fragments[name]
        bindings = {key: self.evaluate(item, {}) for key, item in fragment.defaults.items()}
        bindings |= dict(zip(fragment.parameters, positional, strict=False)) | dict(named)
        inner = replace(self, builder=builder, callers=(*self.callers, builder.origins[-1]))
        values = inner.run(fragment.assignments, bindings)
        return {result: self.evaluate(Name(result), values) for result in fragment.results}

    def _assign(self, targets: Any, value: Any, values: dict[str, Any]) -> None:
        if isinstance(targets, Name):
            values[targets.text] = value
            if isinstance(value, Term) and self.builder.is_unnamed(value.value):
                value.value.name = targets.text
            return
        are_lists = isinstance(targets, list | tuple) and isinstance(value, list)
        if not are_lists or len(targets) != len(value):
            raise ModelError("its results do not match the names that they are given")
        for pair in zip(targets, value, strict=True):
            self._assign(*pair, values)


def is_size(item: Any) -> bool:
    return isinstance(item, int | dim.Symbolic) and not isinstance(item, bool)
