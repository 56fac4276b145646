"""All the variants of one model, and the choice among them for a call's feeds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from emery.base import dim
from emery.base.errors import (
    DimensionMismatchError,
    VariableNotFoundError,
    list_names,
    unknown_name,
)
from emery.compiler.input_types import InputTypes, resolve_aliases
from emery.compiler.options import Options
from emery.compiler.pipeline import GraphCompiler
from emery.compiler.specialization import Specialization
from emery.compiler.state import StateSpec, carried_pairs, check_carried_pair
from emery.formats.source import Source
from emery.ir.types import Boxed, OptionalOf, PartialTensorType, TensorType, Type
from emery.runtime.binder import Shapes, SymbolBinder
from emery.runtime.constants import ConstantPool
from emery.runtime.feeds import convert_feed

_VARIANTS_KEPT = 8
_BINDINGS_KEPT = 256


class SpecializationKey(NamedTuple):
    """What tells variants apart, besides the reading of the axes' names."""

    outputs: tuple[str, ...]
    overridden: frozenset[str] = frozenset()
    state: StateSpec | None = None


class Driver:
    def __init__(
        self, source: Source, types: InputTypes, outputs: tuple[str, ...], settings: Options
    ) -> None:
        self.source, self.types, self.options, self.constant_pool = (
            source,
            types,
            settings,
            ConstantPool(),
        )
        self.default_key = SpecializationKey(outputs)
        self.overridable = frozenset(types.shared).difference(types.required)
        self._specializations: dict[tuple[SpecializationKey, bool], Specialization] = {}
        self._bindings: dict[tuple, tuple[Specialization, dict[str, int]]] = {}
        self.default = self.specialize(self.default_key)
        self.boxed = {name for name, type_ in types.shared.items() if isinstance(type_, Boxed)}
        self.absent = {n: None for n in self.boxed if isinstance(types.shared[n], OptionalOf)}

    def carried_pairs(self, carry: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
        """Each output that a state carries, with the input that it feeds."""
        return carried_pairs(self.source, self.types.shared, carry)

    def state_key(self, state: StateSpec) -> SpecializationKey:
        """The key for calls that feed every carried input. Pairs that do not match are refused."""
        fed_by = {name: output for output, name in state.pairs}
        outputs = tuple(dict.fromkeys([*self.default_key.outputs, *fed_by.values()]))
        key = SpecializationKey(outputs, self.overridable.intersection(fed_by), state)
        results = self.specialize(key).output_types
        for name, output in fed_by.items():
            check_carried_pair(output, results[output], name, self.types.shared[name])
        return key

    def specialize_exactly(self, shapes: Mapping[str, tuple[int, ...]]) -> Specialization:
        """A new specialization of the default outputs for exactly these input shapes."""
        key = SpecializationKey(self.default_key.outputs, self.overridable.intersection(shapes))
        fed = self.specialize(key).input_types
        if missing := [name for name in fed if name not in shapes]:
            raise VariableNotFoundError(f"missing the shape of input {list_names(missing)}")
        self.match(key, tuple(() if name in self.boxed else shapes[name] for name in fed))
        exact = {name: _exact(self.types.shared[name], shape) for name, shape in shapes.items()}
        return Specialization(
            self.source, exact, key.outputs, self.options, pool=self.constant_pool
        )

    def graph_compiler(self) -> GraphCompiler:
        """For a graph that is no variant's."""
        return GraphCompiler(self.source.files, self.options, self.constant_pool)

    def convert_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """By the inputs' own names, and in the form that programs take."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise VariableNotFoundError(
                f"feeds must map input names to arrays, but came as {type(feeds).__name__}; "
                "call the model itself to give them in order"
            )
        declared, arrays = self.types.shared, {}
        if self.source.aliases:
            feeds = resolve_aliases(feeds, self.source.aliases)
        for name, feed in feeds.items():
            if name not in declared:
                raise unknown_name("input", name, self.types.required)
            arrays[name] = convert_feed(name, feed, declared[name])
        return arrays

    def for_feeds(
        self, arrays: dict[str, Any], outputs: tuple[str, ...], carrying: StateSpec | None = None
    ) -> tuple[Specialization, dict[str, int]]:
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
            request = SpecializationKey(outputs, self.overridable.intersection(arrays), carrying)
            shapes = self.shapes_of(self.specialize(request).input_types, arrays)
            binding = self._bindings[key] = self.match(request, shapes)
        return binding[0], binding[1].copy()

    def match(
        self, request: SpecializationKey, shapes: Shapes
    ) -> tuple[Specialization, dict[str, int]]:
        """The variant that takes inputs of these shapes, and its symbols' values."""
        variant = self.specialize(request)
        try:
            sizes = variant.binder.bind(shapes)
            variant.check_guards(sizes)
        except DimensionMismatchError:
            separate = {name: self.types.separate[name] for name in variant.input_types}
            SymbolBinder(separate, ()).bind(shapes)  # What no variant can take is refused at once.
            variant = self.specialize(request, shared=False)
            sizes = variant.binder.bind(shapes)
        variant.binder.check(sizes)
        return variant, sizes

    def specialize(self, request: SpecializationKey, shared: bool = True) -> Specialization:
        variant = self._specializations.get((request, shared))
        if variant is None:
            types = self.types.shared if shared else self.types.separate
            fed = request.overridden.union(self.types.required)
            fed &= self.source.needed_inputs(request.outputs)
            try:
                variant = Specialization(
                    self.source,
                    {name: type_ for name, type_ in types.items() if name in fed},
                    request.outputs,
                    self.options,
                    self.types.assumed.requirements,
                    shared,
                    pool=self.constant_pool,
                    carrying=request.state,
                )
            except DimensionMismatchError:
                if not shared:
                    raise
                variant = self.specialize(request, shared=False)
            if len(self._specializations) >= _VARIANTS_KEPT:
                self._specializations = {(self.default_key, True): self.default}
                self._bindings.clear()
            self._specializations[request, shared] = variant
        return variant

    def shapes_of(self, types: Mapping[str, Type], arrays: Mapping[str, Any]) -> Shapes:
        try:
            return tuple(() if name in self.boxed else arrays[name].shape for name in types)
        except KeyError:
            missing = (f"{name!r} ({t})" for name, t in types.items() if name not in arrays)
            raise VariableNotFoundError(f"missing input: {', '.join(missing)}") from None


def _exact(declared: Type, shape: dim.Shape) -> Type:
    if isinstance(declared, PartialTensorType):
        return TensorType(declared.element, shape)
    return declared if isinstance(declared, Boxed) else TensorType(declared.dtype, shape)
