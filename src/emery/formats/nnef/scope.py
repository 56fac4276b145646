"""Evaluate a graph's or a fragment's assignments into the IR."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.errors import ModelError, error_context
from emery.base.size_parser import bounded
from emery.formats.nnef.operators import convert
from emery.formats.nnef.syntax import (
    Assignment,
    Call,
    Fragment,
    Name,
    check_depth,
    check_extent,
    inner_parts,
    names_in,
)
from emery.formats.refusals import check_inlined, check_nesting
from emery.ir.builder import GraphBuilder
from emery.ops.terms import Term

_ON_SIZES: dict[str, Callable[..., dim.Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": dim.floor_divide,
    "min": dim.minimum,
    "max": dim.maximum,
    "broadcast": dim.broadcast,
}
SIZE_FUNCTIONS = frozenset(_ON_SIZES)
_MOST_ITEMS = 1_000_000  # Each assignment can double a list.


@dataclass(frozen=True)
class Scope:
    """A name stands for a `Term`, a size, a literal, or a list or tuple of these."""

    builder: GraphBuilder
    fragments: Mapping[str, Fragment]
    symbols: Mapping[str, dim.Size]
    read_variable: Callable[[str, str], np.ndarray]  # By its label, and the name that it gets.
    callers: tuple[str, ...] = ()
    depth: int = 0  # Of the expressions, in all callers, that this is evaluated for.

    def run(self, assignments: Sequence[Assignment], given: dict[str, Any]) -> Mapping[str, Any]:
        values, origins = ChainMap(given, dict(self.symbols)), self.builder.origins
        for targets, expression in assignments:
            check_inlined(next(self.builder.graph.serial_numbers))
            name = next(iter(names_in(targets)), "")
            self.builder.origins = (*self.callers, name)
            kind = f"{expression.operator} node " if isinstance(expression, Call) else ""
            with error_context(f"{kind}{name!r}"):
                self._assign(targets, self.evaluate(expression, values), given)
        self.builder.origins = origins
        return values

    def evaluate(self, expression: Any, values: Mapping[str, Any], depth: int = 0) -> Any:
        if isinstance(expression, Name):
            if expression.text not in values:
                raise ModelError(f"{expression.text!r} is read, but nothing gives it a value")
            return values[expression.text]
        if not isinstance(expression, Call | list | tuple):
            return expression
        check_depth(self.depth + depth)
        parts = inner_parts(expression)
        items = [self.evaluate(part, values, depth + 1) for part in parts]
        if isinstance(expression, Call):
            count = len(expression.positional)
            named = dict(zip(expression.named, items[count:], strict=True))
            call = replace(expression, positional=items[:count], named=named)
            return replace(self, depth=self.depth + depth)._result_of(call)
        pairs = zip(parts, items, strict=True)
        if any(isinstance(item, list) and isinstance(part, Name | Call) for part, item in pairs):
            check_extent(items, _MOST_ITEMS)
        return items

    def _result_of(self, call: Call) -> Any:
        name, positional = call.operator, call.positional
        if name in self.fragments:
            results = list(self.call(name, self.builder, positional, call.named).values())
            check_extent(results, _MOST_ITEMS)
            return results[0] if len(results) == 1 else results
        if name not in _ON_SIZES or call.named or not all(map(_is_size, positional)):
            return convert(self.builder, call, self)
        return bounded(_ON_SIZES[name](*positional))

    def call(
        self, name: str, builder: GraphBuilder, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A fragment's results, by name."""
        check_nesting(len(self.callers) + 1, "fragments")
        fragment = self.fragments[name]
        given = {key: self.evaluate(item, {}) for key, item in fragment.defaults.items()}
        given |= dict(zip(fragment.parameters, positional, strict=False)) | dict(named)
        inner = replace(self, builder=builder, callers=(*self.callers, builder.origins[-1]))
        values = inner.run(fragment.assignments, given)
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


def _is_size(item: Any) -> bool:
    return isinstance(item, int | dim.Symbolic) and not isinstance(item, bool)
