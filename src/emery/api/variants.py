"""All the variants of one model, and the choice among them for a call's feeds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from emery.api.compiling import Compiler
from emery.api.facts import InputTypes, by_own_names
from emery.api.feeds import Shapes, SymbolBinder, plain_feed
from emery.api.settings import Settings
from emery.api.variant import Carrying, Variant
from emery.base.errors import DimensionMismatchError, VariableNotFoundError, unknown_name
from emery.formats.source import Source
from emery.ir.types import Boxed, OptionalOf, Type
from emery.runtime.constants import ConstantPool

_VARIANTS_KEPT = 8
_BINDINGS_KEPT = 256


class Request(NamedTuple):
    """What tells variants apart, besides the reading of the axes' names."""

    outputs: tuple[str, ...]
    overridden: frozenset[str] = frozenset()
    carrying: Carrying | None = None


class Variants:
    def __init__(
        self, source: Source, types: InputTypes, outputs: tuple[str, ...], settings: Settings
    ) -> None:
        self.source, self.types, self.settings, self.pool = source, types, settings, ConstantPool()
        self.usual = Request(outputs)
        self.optional = frozenset(types.shared).difference(types.required)
        self._variants: dict[tuple[Request, bool], Variant] = {}
        self._bindings: dict[tuple, tuple[Variant, dict[str, int]]] = {}
        self.main = self.get(self.usual)
        self.boxed = {name for name, type_ in types.shared.items() if isinstance(type_, Boxed)}
        self.absent = {n: None for n in self.boxed if isinstance(types.shared[n], OptionalOf)}

    def compiler(self) -> Compiler:
        """For a graph that is no variant's."""
        return Compiler(self.source.files, self.settings, self.pool)

    def plain_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """By the inputs' own names, and in the form that programs take."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise VariableNotFoundError(
                f"feeds must map input names to arrays, but came as {type(feeds).__name__}; "
                "call the model itself to give them in order"
            )
        declared, arrays = self.types.shared, {}
        if self.source.aliases:
            feeds = by_own_names(feeds, self.source.aliases)
        for name, feed in feeds.items():
            if name not in declared:
                raise unknown_name("input", name, self.types.required)
            arrays[name] = plain_feed(name, feed, declared[name])
        return arrays

    def for_feeds(
        self, arrays: dict[str, Any], outputs: tuple[str, ...], carrying: Carrying | None = None
    ) -> tuple[Variant, dict[str, int]]:
        """The variant for these plain feeds, and its symbols' values. Absent ones are added."""
        boxed = self.boxed
        signature: list[Any] = [outputs, carrying]
        for name, array in arrays.items():
            signature += name, () if name in boxed else array.shape
        for name in self.absent:
            arrays.setdefault(name, None)
        binding = self._bindings.get(key := tuple(signature))
        if binding is None:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            request = Request(outputs, self.optional.intersection(arrays), carrying)
            shapes = self.shapes_of(self.get(request).input_types, arrays)
            binding = self._bindings[key] = self.match(request, shapes)
        return binding[0], binding[1].copy()

    def match(self, request: Request, shapes: Shapes) -> tuple[Variant, dict[str, int]]:
        """The variant that takes inputs of these shapes, and its symbols' values."""
        variant = self.get(request)
        try:
            sizes = variant.binder.bind(shapes)
            variant.check_hopes(sizes)
        except DimensionMismatchError:
            separate = {name: self.types.separate[name] for name in variant.input_types}
            SymbolBinder(separate, ()).bind(shapes)  # What no variant can take is refused at once.
            variant = self.get(request, shared=False)
            sizes = variant.binder.bind(shapes)
        variant.binder.check(sizes)
        return variant, sizes

    def get(self, request: Request, shared: bool = True) -> Variant:
        variant = self._variants.get((request, shared))
        if variant is None:
            types = self.types.shared if shared else self.types.separate
            fed = request.overridden.union(self.types.required)
            fed &= self.source.needed_inputs(request.outputs)
            try:
                variant = Variant(
                    self.source,
                    {name: type_ for name, type_ in types.items() if name in fed},
                    request.outputs,
                    self.settings,
                    self.types.assumed.requirements,
                    shared,
                    pool=self.pool,
                    carrying=request.carrying,
                )
            except DimensionMismatchError:
                if not shared:
                    raise
                variant = self.get(request, shared=False)
            if len(self._variants) >= _VARIANTS_KEPT:
                self._variants = {(self.usual, True): self.main}
                self._bindings.clear()
            self._variants[request, shared] = variant
        return variant

    def shapes_of(self, types: Mapping[str, Type], arrays: Mapping[str, Any]) -> Shapes:
        try:
            return tuple(() if name in self.boxed else arrays[name].shape for name in types)
        except KeyError:
            missing = (f"{name!r} ({t})" for name, t in types.items() if name not in arrays)
            raise VariableNotFoundError(f"missing input: {', '.join(missing)}") from None
