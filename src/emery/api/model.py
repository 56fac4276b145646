"""`Model`, the class that `emery.load` returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from emery.api.arguments import validate_dims
from emery.api.dims import Dim, tensor_info
from emery.api.menoh.bound_model import BoundModel
from emery.api.state import State
from emery.api.stream import Stream
from emery.base import dim
from emery.base.errors import VariableNotFoundError, list_names, unknown_name_error
from emery.base.locks import cached_property
from emery.compiler import (
    Driver,
    InputTypes,
    Options,
    StateSpec,
    StepInfo,
    StreamSpecialization,
    resolve_aliases,
)
from emery.formats.source import Source
from emery.profiling.measure import profile
from emery.profiling.profile import Profile
from emery.runtime.program import Program


class Model:
    """A model that is ready to run. `emery.load` makes one.

    Attributes:
        inputs, outputs: a description of each, with `.name`, `.dtype`, `.shape` and `.kind`.
        metadata: the keys and values that the model's file holds.
    """

    def __init__(
        self,
        source: Source,
        types: InputTypes,
        outputs: Iterable[str] | None,
        options: Options,
        reduce: Callable[[], tuple] | None = None,
    ) -> None:
        names = _output_names(source.outputs if outputs is None else outputs)
        self._driver = Driver(source, types, names, options)
        self._reduce = reduce  # Returns the result of `__reduce__`.
        self._stream_specializations: dict[str, StreamSpecialization[Program]] = {}
        default = self._driver.default
        declared = types.speculative | default.unmerged_input_types
        # With chosen outputs, only the inputs that they depend on are listed.
        listed = types.required if outputs is None else default.input_types
        self.inputs = tuple(tensor_info(name, declared[name]) for name in listed)
        self.outputs = tuple(
            tensor_info(
                name, types.reported_output_type(name, type_, source.declared_outputs.get(name))
            )
            for name, type_ in default.unmerged_output_types.items()
        )
        self.metadata = dict(source.metadata)

    @cached_property
    def steps(self) -> tuple[StepInfo, ...]:
        """The steps of the plan in running order, each with `.name`, `.executor` and `.nodes`."""
        return self._driver.default.steps

    def run(self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Run the model on arrays given by input name, and return arrays by output name.

        `outputs` names the tensors to compute instead of the model's outputs, and may name
        intermediates. Many threads may call this at once.
        """
        driver = self._driver
        arrays = driver.convert_feeds(feeds)
        if outputs is None:
            specialization, sizes = driver.dispatch(arrays, driver.outputs)
            return specialization.program.run(arrays, sizes)
        requested = _output_names(outputs)
        aliases, default = driver.source.aliases, driver.default
        canonical = [aliases.get(name, name) for name in requested]
        # A subset of the default outputs needs no new specialization.
        is_default = default.output_types.keys() >= set(canonical)
        is_default &= arrays.keys() >= default.input_types.keys()
        specialization, sizes = driver.dispatch(
            arrays, driver.outputs if is_default else _output_names(canonical)
        )
        results = specialization.program.run(arrays, sizes)
        return {name: results[key] for name, key in zip(requested, canonical, strict=True)}

    def __call__(self, *arrays: Any) -> Any:
        """Run on arrays in the order of `inputs`. Returns an array, or a tuple if several."""
        names = [item.name for item in self.inputs]
        if len(arrays) != len(names):
            raise VariableNotFoundError(
                f"the model takes {len(names)} inputs ({list_names(names)}), but got {len(arrays)}"
            )
        results = tuple(self.run(dict(zip(names, arrays, strict=True))).values())
        return results[0] if len(results) == 1 else results

    def bind(self, shapes: Mapping[str, Iterable[int]] | None = None) -> BoundModel:
        """Compile for exactly these input shapes, with a fixed buffer for each input and output.

        An input whose shape is static may be left out.
        """
        if shapes is not None and not isinstance(shapes, Mapping):
            raise VariableNotFoundError(f"shapes must be given by input name, not as {shapes!r}")
        declared, boxed = self._driver.types.speculative, self._driver.boxed_inputs
        input_shapes = {i.name: declared[i.name].shape for i in self.inputs if i.name not in boxed}
        exact = {n: dim.static_shape(s) for n, s in input_shapes.items() if not dim.symbols_of(s)}
        for name, shape in resolve_aliases(shapes or {}, self._driver.source.aliases).items():
            if name not in declared:
                raise unknown_name_error("input", name, self._driver.types.required)
            exact[name] = validate_dims(name, shape)
        return BoundModel(self._driver.specialize_exactly(exact), {})

    def state(self, carry: Mapping[str, str] | None = None) -> State:
        """Make a `State`, which feeds some outputs back as inputs of the next call.

        `carry` maps each such output to its input. KV caches need not be listed: an output named
        `present...` is paired with the input `past_key_values...` or `past...`.
        """
        return State(self._driver, StateSpec(self._driver.carried_pairs(carry)))

    def stream(self, symbol: str | Dim) -> Stream:
        """Make a `Stream`, which runs the model on a signal that arrives in chunks.

        `symbol` is the symbolic size of the inputs' time axis.
        """
        name = str(symbol)
        if name not in self._stream_specializations:
            self._stream_specializations[name] = StreamSpecialization(
                self._driver, name, self._driver.graph_compiler().compile
            )
        return Stream(self._stream_specializations[name])

    def profile(self, feeds: Mapping[str, Any], seconds: float = 1.0) -> Profile:
        """Time each step of the plan on these feeds.

        A step's time is the median over the runs that fit in `seconds`, and over at least five.
        """
        return profile(self._driver, feeds, seconds)

    def __reduce__(self) -> tuple:
        """Pickle the source and options, so that the model is compiled for the receiver's CPU."""
        if self._reduce is None:
            raise TypeError("only a model that `emery.load` made can be pickled")
        return self._reduce()

    def __copy__(self) -> "Model":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __repr__(self) -> str:
        inputs, outputs = ([item.name for item in items] for items in (self.inputs, self.outputs))
        return f"<emery.Model from {list_names(inputs)} to {list_names(outputs)}>"


def driver_of(model: Model) -> Driver:
    """The driver behind a model, for Emery's own tools. It is not public."""
    return model._driver


def _output_names(outputs: Iterable[str]) -> tuple[str, ...]:
    """Validate one output name or several, and drop the repeats."""
    names: Sequence[str] = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names or not all(isinstance(name, str) for name in names):
        raise VariableNotFoundError(f"outputs must be one or more names, not {names!r}")
    return tuple(dict.fromkeys(names))
