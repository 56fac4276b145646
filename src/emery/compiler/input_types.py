"""The types of a model's inputs: what its file declares, and the facts that replace that."""

import keyword
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

import numpy as np

from emery.base import dim
from emery.base.dim import Size, Symbolic
from emery.base.dtypes import F32, SUPPORTED, dtype_named
from emery.base.errors import (
    LimitError,
    ModelError,
    VariableNotFoundError,
    error_context,
    unknown_name,
)
from emery.base.size_parser import check_length, parse_size
from emery.compiler.assumptions import Assumptions
from emery.formats.source import Declaration, Source
from emery.ir.graph import MAX_RANK
from emery.ir.types import PartialTensorType, TensorType, Type, UnknownType, is_deferred

_UNKNOWN = "_"

Item = TypeVar("Item")


def resolve_aliases(given: Mapping[str, Item], aliases: Mapping[str, str]) -> dict[str, Item]:
    renamed: dict[str, Item] = {}
    for name, item in given.items():
        if (own := aliases.get(name, name)) in renamed:
            raise VariableNotFoundError(f"input {own!r} is given twice, also as {name!r}")
        renamed[own] = item
    return renamed


class InputTypes:
    """Each input's type, in two readings of a name that the file gives to several axes.

    In `shared` such axes are one symbol, which is nearly always true and makes the best plan. In
    `separate` each is its own, for feeds that prove otherwise. The symbols of facts and of
    assumptions bind in both.
    """

    def __init__(self, source: Source, facts: Mapping[str, str], assumed: Assumptions) -> None:
        declarations = source.inputs | source.optional_inputs
        facts, given = resolve_aliases(facts, source.aliases), {}
        for name, fact in facts.items():
            if name not in declarations:
                raise unknown_name("input", name, declarations)
            with error_context(f"the fact {fact!r:.200} for input {name!r}"):
                given[name] = parse_fact(fact)
        self.required = [name for name in declarations if name in source.inputs or name in facts]
        self._taken = dim.symbols_of(s for _, axes in given.values() for s in axes or () if s)
        self.assumed = assumed
        self._symbols: dict[str, Symbolic] = {}
        self.shared: dict[str, Type] = {}
        self.separate: dict[str, Type] = {}
        for name, declared in declarations.items():
            dtype, axes = given.get(name, (None, None))
            if declared.boxed and name in given:
                raise ModelError(f"input {name!r} is a {declared.boxed}, which takes no fact")
            if axes is None and declared.axes is None and (boxed := _boxed(declared, dtype)):
                self.shared[name] = self.separate[name] = boxed
                continue
            pairs = list(self._axes(name, declared, axes))
            if len(pairs) > MAX_RANK:
                raise LimitError(f"input {name!r} has {len(pairs)} axes; the limit is {MAX_RANK}")
            dtype = next(item for item in (dtype, declared.dtype, F32) if item is not None)
            self.shared[name] = TensorType(dtype, tuple(assumed.apply(size) for size, _ in pairs))
            self.separate[name] = TensorType(dtype, tuple(assumed.apply(size) for _, size in pairs))
        for name in sorted(assumed.symbols - self._taken):
            raise unknown_name("symbol", name, sorted(self._taken))

    def describe(self, name: str, inferred: Type, declared: Declaration | None) -> Type:
        """An output's type. Where inference could not tell it, the file's word is taken."""
        if not declared or not is_deferred(inferred):
            return inferred
        dtype = inferred.element if isinstance(inferred, PartialTensorType) else declared.dtype
        if dtype is None or declared.axes is None:
            return _boxed(declared, dtype) or UnknownType()
        return TensorType(dtype, tuple(size for size, _ in self._axes(name, declared, None)))

    def _axes(
        self, name: str, declared: Declaration, stated: list[Size | None] | None
    ) -> Iterator[tuple[Size, Size]]:
        """Each axis in both readings."""
        axes = declared.axes if stated is None else stated
        if axes is None:
            raise ModelError(
                f"the model gives input {name!r} no shape; state it, as in "
                f"inputs={{{name!r}: 'N,3,224,224'}}"
            )
        for position, axis in enumerate(axes):
            if isinstance(axis, int | Symbolic):
                yield axis, axis
            elif axis in self._symbols:
                shared = self._symbols[axis]
                binds = str(shared) in self.assumed.symbols
                yield shared, shared if binds else self._new_symbol(f"{name}_{position}")
            elif axis and re.search(r"[^\W\d]", axis):
                self._symbols[axis] = self._new_symbol(axis)
                yield self._symbols[axis], self._symbols[axis]
            else:
                anonymous = self._new_symbol(f"{name}_{position}")
                yield anonymous, anonymous

    def _new_symbol(self, wanted: str) -> Symbolic:
        """Symbols are identifiers. Those that start with `_` are kept for sizes found in data."""
        name = re.sub(r"\W+", "_", wanted).strip("_")
        if not name.isidentifier() or keyword.iskeyword(name):
            name = "n_" + re.sub(r"\W", "", name, flags=re.ASCII)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return dim.symbol(name)


def _boxed(declared: Declaration, dtype: np.dtype | None) -> Type | None:
    """The type of what has no axes to go by."""
    dtype = declared.dtype if dtype is None else dtype
    return declared.boxed if dtype is None else PartialTensorType(dtype)


def parse_fact(fact: str) -> tuple[np.dtype | None, list[Size | None] | None]:
    """`N,3,_,f32` as a dtype and axes. A dtype alone leaves the axes as the file has them."""
    if not isinstance(fact, str):
        raise ModelError("it must be text, such as 'N,3,224,224,f32'")
    check_length(fact, "it")
    items = _split_outside_brackets(fact)
    dtype = (
        dtype_named(items.pop().lower()) if items and items[-1].lower() in SUPPORTED.names else None
    )
    if dtype is not None and not items:
        return dtype, None
    if len(items) > MAX_RANK:
        raise LimitError(f"it has {len(items)} axes; the limit is {MAX_RANK}")
    axes = [None if item in (_UNKNOWN, "?") else parse_size(item) for item in items]
    for axis in axes:
        if isinstance(axis, int) and axis < 0:
            raise ModelError(f"a size cannot be {axis}; write {_UNKNOWN} for an unknown one")
        for name in dim.symbols_of([axis or 0]):
            if name.startswith("_") or name.lower() in SUPPORTED.names:
                raise ModelError(f"{name!r} cannot name a size")
    return dtype, axes


def _split_outside_brackets(text: str) -> list[str]:
    items, depth = [""], 0
    for character in text:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items] if text.strip() else []
