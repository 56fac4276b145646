"""The driver, which holds a model's specializations and chooses one for each call's feeds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from emery.base import dim, tuning
from emery.base.errors import (
    DimensionMismatchError,
    VariableNotFoundError,
    list_names,
    unknown_name_error,
)
from emery.base.types import Boxed, OptionalOf, PartialTensorType, TensorType, Type
from emery.compiler.input_types import InputTypes, resolve_aliases
from emery.compiler.options import Options
from emery.compiler.pipeline import GraphCompiler
from emery.compiler.specialization import Specialization
from emery.compiler.state import StateSpec, carried_pairs, check_carried_pair
from emery.formats.source import Source
from emery.runtime.binder import Shapes, SymbolBinder
from emery.runtime.constants import ConstantPool
from emery.runtime.feeds import convert_feed


class SpecializationKey(NamedTuple):
    """What identifies a specialization, apart from whether it is speculative."""

    outputs: tuple[str, ...]
    overridden: frozenset[str] = frozenset()  # The inputs that are fed despite an initializer.
    state: StateSpec | None = None


class Driver:
    """Compiles one model on demand, and caches its specializations.

    To run the model, call `convert_feeds`, then `dispatch`, and run the chosen specialization's
    `program`. Callers may use the public methods, and read the attributes below.

    Attributes:
        source, types, outputs, options: as given to the constructor.
        default_key: the key for `outputs`, with no initializer overridden and no state.
        default: the specialization for that key. It is never evicted.
        overridable: the inputs that have an initializer, which a feed may override.
        boxed_inputs: the inputs of boxed types, whose shapes bind no symbols.
        absent_optionals: the feed (None) of each optional-typed input that a call leaves out.
    """

    def __init__(
        self, source: Source, types: InputTypes, outputs: tuple[str, ...], options: Options
    ) -> None:
        self.source, self.types, self.outputs, self.options = source, types, outputs, options
        self._constant_pool = ConstantPool()
        self.default_key = SpecializationKey(outputs)
        self.overridable = frozenset(types.speculative).difference(types.required)
        # Keyed also by whether a speculative one was asked for.
        self._specializations: dict[tuple[SpecializationKey, bool], Specialization] = {}
        # The results of `dispatch`, by outputs, state spec, and the feeds' names and shapes.
        self._bindings: dict[tuple, tuple[Specialization, dict[str, int]]] = {}
        self.default = self.specialize(self.default_key)
        self.boxed_inputs = {
            name for name, type_ in types.speculative.items() if isinstance(type_, Boxed)
        }
        self.absent_optionals = {
            n: None for n in self.boxed_inputs if isinstance(types.speculative[n], OptionalOf)
        }

    def compile(self) -> None:
        """Compile the default specialization now, rather than in the first call that runs it."""
        self.default.compile()

    def carried_pairs(self, carry: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
        """The (output, input) pairs of a state: those in `carry`, and any KV caches."""
        return carried_pairs(self.source, self.types.speculative, carry)

    def state_key(self, state: StateSpec) -> SpecializationKey:
        """The key for the calls of a state, which feed every carried input.

        Raises if an output's type does not fit the input that it feeds.
        """
        output_of = {name: output for output, name in state.pairs}
        outputs = tuple(dict.fromkeys([*self.outputs, *output_of.values()]))
        key = SpecializationKey(outputs, self.overridable.intersection(output_of), state)
        output_types = self.specialize(key).output_types
        for name, output in output_of.items():
            check_carried_pair(output, output_types[output], name, self.types.speculative[name])
        return key

    def specialize_exactly(self, shapes: Mapping[str, tuple[int, ...]]) -> Specialization:
        """Make an uncached specialization of the default outputs for exactly these shapes."""
        key = SpecializationKey(self.outputs, self.overridable.intersection(shapes))
        fed = self.specialize(key).input_types
        if missing := [name for name in fed if name not in shapes]:
            raise VariableNotFoundError(f"missing the shape of input {list_names(missing)}")
        fed_shapes = tuple(() if name in self.boxed_inputs else shapes[name] for name in fed)
        self._bind_shapes(key, fed_shapes)  # To reject the shapes that a run would.
        exact = {
            name: _exact_type(self.types.speculative[name], shape) for name, shape in shapes.items()
        }
        return Specialization(
            self.source, exact, key.outputs, self.options, constant_pool=self._constant_pool
        )

    def graph_compiler(self) -> GraphCompiler:
        """A compiler for a graph that belongs to no specialization, such as a stream's."""
        return GraphCompiler(self.source.files, self.options, self._constant_pool)

    def convert_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Resolve the aliases among the feeds' names, and convert each to what programs take."""
        # Testing for a dict first is faster.
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise VariableNotFoundError(
                f"feeds must be a mapping of input names to arrays, not {type(feeds).__name__}; "
                "call the model itself to give them in order"
            )
        declared = self.types.speculative
        arrays = {}
        if self.source.aliases:
            feeds = resolve_aliases(feeds, self.source.aliases)
        for name, feed in feeds.items():
            if name not in declared:
                raise unknown_name_error("input", name, self.types.required)
            arrays[name] = convert_feed(name, feed, declared[name])
        return arrays

    def dispatch(
        self, arrays: dict[str, Any], outputs: tuple[str, ...], state: StateSpec | None = None
    ) -> tuple[Specialization, dict[str, int]]:
        """Choose the specialization for converted feeds, and return it with its symbols' values.

        Optional-typed inputs that are missing are added to `arrays` as None.
        """
        boxed = self.boxed_inputs
        signature: list[Any] = [outputs, state]
        for name, array in arrays.items():
            signature += name, () if name in boxed else array.shape
        for name in self.absent_optionals:
            arrays.setdefault(name, None)
        binding = self._bindings.get(binding_key := tuple(signature))
        if binding is None:
            if len(self._bindings) >= tuning.MAX_FEED_SIGNATURES:
                self._bindings.clear()
            key = SpecializationKey(outputs, self.overridable.intersection(arrays), state)
            shapes = self.feed_shapes(self.specialize(key).input_types, arrays)
            binding = self._bindings[binding_key] = self._bind_shapes(key, shapes)
        specialization, sizes = binding
        return specialization, sizes.copy()  # A run adds its data-dependent sizes to them.

    def _bind_shapes(
        self, key: SpecializationKey, shapes: Shapes
    ) -> tuple[Specialization, dict[str, int]]:
        """Bind the speculative specialization to the shapes or, failing that, the general one."""
        specialization = self.specialize(key)
        try:
            sizes = specialization.binder.bind(shapes)
            specialization.check_guards(sizes)
        except DimensionMismatchError:
            general = {name: self.types.general[name] for name in specialization.input_types}
            # Reject shapes that no specialization accepts before building another.
            SymbolBinder(general, ()).bind(shapes)
            specialization = self.specialize(key, speculative=False)
            sizes = specialization.binder.bind(shapes)
        specialization.binder.check(sizes)
        return specialization, sizes

    def specialize(self, key: SpecializationKey, speculative: bool = True) -> Specialization:
        """Get or make the specialization for `key`. It is not compiled until it is needed.

        Where a speculative one is asked for but its sizes conflict, the general one is returned.
        """
        specialization = self._specializations.get((key, speculative))
        if specialization is None:
            types = self.types.speculative if speculative else self.types.general
            fed = key.overridden.union(self.types.required)
            fed &= self.source.needed_inputs(key.outputs)
            try:
                specialization = Specialization(
                    self.source,
                    {name: type_ for name, type_ in types.items() if name in fed},
                    key.outputs,
                    self.options,
                    self.types.assumptions.requirements,
                    speculative,
                    constant_pool=self._constant_pool,
                    state=key.state,
                )
            except DimensionMismatchError:
                if not speculative:
                    raise
                specialization = self.specialize(key, speculative=False)
            if len(self._specializations) >= tuning.MAX_SPECIALIZATIONS:
                # Evict all but the default.
                self._specializations = {(self.default_key, True): self.default}
                self._bindings.clear()
            self._specializations[key, speculative] = specialization
        return specialization

    def feed_shapes(self, types: Mapping[str, Type], arrays: Mapping[str, Any]) -> Shapes:
        """The feeds' shapes in the order of `types`, for a binder. A missing feed is an error."""
        try:
            return tuple(() if name in self.boxed_inputs else arrays[name].shape for name in types)
        except KeyError:
            missing = (f"{name!r} ({t})" for name, t in types.items() if name not in arrays)
            raise VariableNotFoundError(f"missing input: {', '.join(missing)}") from None


def _exact_type(declared: Type, shape: dim.Shape) -> Type:
    """The declared type with this shape. Sequences, maps and optionals stay as they are."""
    if isinstance(declared, PartialTensorType):
        return TensorType(declared.element, shape)
    return declared if isinstance(declared, Boxed) else TensorType(declared.dtype, shape)
