"""The types of a model's inputs: what its file declares, and the facts that override that."""

import keyword
import re
from collections.abc import Iterator, Mapping

import numpy as np

from emery.base import dim
from emery.base.assumptions import Assumptions
from emery.base.dim import Size, Symbolic
from emery.base.dtypes import F32, SUPPORTED, dtype_named
from emery.base.errors import (
    LimitError,
    ModelError,
    error_context,
    unknown_name_error,
)
from emery.base.size_parser import check_length, parse_size
from emery.base.types import MAX_RANK, PartialTensorType, TensorType, Type, UnknownType, is_deferred
from emery.compiler.decoders import length_groups
from emery.formats.source import Declaration, Source
from emery.runtime.feeds import resolve_aliases

_UNKNOWN = "_"  # In a fact, an axis of any size.


class InputTypes:
    """Each input's type, in two interpretations of axes that the file gives the same name.

    Attributes:
        speculative: such axes share one symbol. That nearly always holds, and fuses best. A
            decoder has exceptions: see `length_groups`.
        general: each has its own symbol, for feeds that prove otherwise. A symbol that a fact or
            an assumption names is shared here too.
        required: the inputs that a call must feed: those with no initializer, or with a fact.
        assumptions: the user's assumptions, which are already applied to the types.
    """

    def __init__(self, source: Source, facts: Mapping[str, str], assumptions: Assumptions) -> None:
        declarations = source.inputs | source.optional_inputs
        facts = resolve_aliases(facts, source.aliases)
        parsed_facts = {}
        for name, fact in facts.items():
            if name not in declarations:
                raise unknown_name_error("input", name, declarations)
            with error_context(f"the fact {fact!r:.200} for input {name!r}"):
                parsed_facts[name] = parse_fact(fact)
        self.required = [name for name in declarations if name in source.inputs or name in facts]
        self._used_names = dim.symbols_of(
            s for _, axes in parsed_facts.values() for s in axes or () if s
        )
        self.assumptions = assumptions
        self._symbols: dict[str, Symbolic] = {}  # By the axis names in the file.
        self._groups = length_groups(source)
        # The speculative symbols, by an axis name and the input's group, if any.
        self._shared: dict[tuple[str, object], Symbolic] = {}
        self.speculative: dict[str, Type] = {}
        self.general: dict[str, Type] = {}
        for name, declared in declarations.items():
            dtype, axes = parsed_facts.get(name, (None, None))
            if declared.boxed and name in parsed_facts:
                raise ModelError(f"input {name!r} is a {declared.boxed}, which takes no fact")
            if axes is None and declared.axes is None and (boxed := _boxed_type(declared, dtype)):
                self.speculative[name] = self.general[name] = boxed
                continue
            pairs = list(self._axis_sizes(name, declared, axes))
            if len(pairs) > MAX_RANK:
                raise LimitError(f"input {name!r} has {len(pairs)} axes; the limit is {MAX_RANK}")
            dtype = next(item for item in (dtype, declared.dtype, F32) if item is not None)
            self.speculative[name] = TensorType(
                dtype, tuple(assumptions.apply(size) for size, _ in pairs)
            )
            self.general[name] = TensorType(
                dtype, tuple(assumptions.apply(size) for _, size in pairs)
            )
        if unknown := assumptions.symbols - self._used_names:
            raise unknown_name_error("symbol", min(unknown), sorted(self._used_names))

    def reported_type(self, type_: Type) -> Type:
        """A type for users, in which a decoder's lengths have the names that the file gives."""
        if not self._groups or not isinstance(type_, TensorType):
            return type_
        names = {str(own): self._symbols[axis] for (axis, _), own in self._shared.items()}
        return TensorType(type_.dtype, tuple(dim.substitute(size, names) for size in type_.shape))

    def reported_output_type(self, name: str, inferred: Type, declared: Declaration | None) -> Type:
        """An output's type for users: as inferred or, if that is deferred, as the file declares."""
        if not declared or not is_deferred(inferred):
            return self.reported_type(inferred)
        dtype = inferred.element if isinstance(inferred, PartialTensorType) else declared.dtype
        if dtype is None or declared.axes is None:
            return _boxed_type(declared, dtype) or UnknownType()
        shape = tuple(size for size, _ in self._axis_sizes(name, declared, None))
        return self.reported_type(TensorType(dtype, shape))

    def _axis_sizes(
        self, name: str, declared: Declaration, fact_axes: list[Size | None] | None
    ) -> Iterator[tuple[Size, Size]]:
        """Yield the speculative and the general size of each axis."""
        axes = declared.axes if fact_axes is None else fact_axes
        if axes is None:
            raise ModelError(
                f"the model gives input {name!r} no shape; state it, as in "
                f"inputs={{{name!r}: 'N,3,224,224'}}"
            )
        for position, axis in enumerate(axes):
            group = self._groups.get(name) if position else None
            if isinstance(axis, int | Symbolic):
                yield axis, axis
            elif axis in self._symbols:
                symbol = self._symbols[axis]
                if str(symbol) in self.assumptions.symbols:
                    yield symbol, symbol
                else:
                    own = self._new_symbol(f"{name}_{position}")
                    yield self._shared.setdefault((axis, group), own), own
            elif axis and re.search(r"[^\W\d]", axis):  # A name needs a letter or `_`.
                self._symbols[axis] = self._shared[axis, group] = self._new_symbol(axis)
                yield self._symbols[axis], self._symbols[axis]
            else:
                anonymous = self._new_symbol(f"{name}_{position}")
                yield anonymous, anonymous

    def _new_symbol(self, hint: str) -> Symbolic:
        """Make a symbol whose name is an unused identifier like `hint`.

        It never starts with `_`, which is reserved for data-dependent sizes.
        """
        name = re.sub(r"\W+", "_", hint).strip("_")
        if not name.isidentifier() or keyword.iskeyword(name):
            name = "n_" + re.sub(r"\W", "", name, flags=re.ASCII)
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return dim.symbol(name)


def _boxed_type(declared: Declaration, dtype: np.dtype | None) -> Type | None:
    """The type of a value with no declared axes, or None if nothing is known of it."""
    dtype = declared.dtype if dtype is None else dtype
    return declared.boxed if dtype is None else PartialTensorType(dtype)


def parse_fact(fact: str) -> tuple[np.dtype | None, list[Size | None] | None]:
    """Parse a fact such as `N,3,_,f32` into its dtype and axes, with None for what it omits.

    A dtype alone leaves the axes as the file has them.
    """
    if not isinstance(fact, str):
        raise ModelError("it must be text, such as 'N,3,224,224,f32'")
    check_length(fact, "it")
    items = _split_top_level(fact)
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
                raise ModelError(f"{name!r} cannot be the name of a symbol")
    return dtype, axes


def _split_top_level(text: str) -> list[str]:
    """Split at the commas that are not inside parentheses."""
    items, depth = [""], 0
    for character in text:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items] if text.strip() else []
