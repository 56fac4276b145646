"""A loaded model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from emery.api.arguments import checked_dims
from emery.api.dims import Dim, tensor_info
from emery.api.menoh.bound_model import BoundModel
from emery.api.state import State
from emery.api.stream import Stream
from emery.base import dim
from emery.base.errors import VariableNotFoundError, list_names, unknown_name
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
    """A model ready to run. `emery.load` makes one.

    Attributes:
        inputs, outputs: items with `.name`, `.dtype` and `.shape`.
        metadata: the file's own keys and values.
        steps: the plan; items with `.name`, `.executor` and `.nodes`.
    """

    def __init__(
        self,
        source: Source,
        types: InputTypes,
        outputs: Iterable[str] | None,
        settings: Options,
        recipe: Callable[[], tuple] | None = None,
    ) -> None:
        self._settings, self._aliases, self._recipe = settings, source.aliases, recipe
        self._outputs = _names(source.outputs if outputs is None else outputs)
        self._driver = Driver(source, types, self._outputs, settings)
        self._main = self._driver.default
        self._stream_plans: dict[str, StreamSpecialization[Program]] = {}
        declared = types.shared | self._main.stated_inputs
        listed = types.required if outputs is None else self._main.input_types
        self.inputs = tuple(tensor_info(name, declared[name]) for name in listed)
        self.outputs = tuple(
            tensor_info(name, types.describe(name, type_, source.declared_outputs.get(name)))
            for name, type_ in self._main.stated_outputs.items()
        )
        self.metadata = dict(source.metadata)

    @cached_property
    def steps(self) -> tuple[StepInfo, ...]:
        return self._main.steps

    def run(self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Compute the model's outputs, or the tensors named. Many threads may call this at once."""
        arrays = self._driver.convert_feeds(feeds)
        if outputs is None:
            variant, sizes = self._driver.for_feeds(arrays, self._outputs)
            return variant.program.run(arrays, sizes)
        wanted = _names(outputs)
        own = [self._aliases.get(name, name) for name in wanted]
        # A subset of the usual outputs needs no new plan.
        is_usual = self._main.output_types.keys() >= set(own)
        is_usual &= arrays.keys() >= self._main.input_types.keys()
        variant, sizes = self._driver.for_feeds(arrays, self._outputs if is_usual else _names(own))
        results = variant.program.run(arrays, sizes)
        return {name: results[key] for name, key in zip(wanted, own, strict=True)}

    def __call__(self, *arrays: Any) -> Any:
        """Run on inputs given in order. Returns one array, or a tuple for several outputs."""
        names = [item.name for item in self.inputs]
        if len(arrays) != len(names):
            raise VariableNotFoundError(
                f"the model takes {len(names)} inputs ({list_names(names)}), but got {len(arrays)}"
            )
        results = tuple(self.run(dict(zip(names, arrays, strict=True))).values())
        return results[0] if len(results) == 1 else results

    def bind(self, shapes: Mapping[str, Iterable[int]] | None = None) -> BoundModel:
        """Compile for exactly these input shapes, with fixed buffers. Static ones are optional."""
        if shapes is not None and not isinstance(shapes, Mapping):
            raise VariableNotFoundError(f"shapes must be given by input name, not as {shapes!r}")
        declared, boxed = self._driver.types.shared, self._driver.boxed
        stated = {i.name: declared[i.name].shape for i in self.inputs if i.name not in boxed}
        given = {n: dim.static_shape(s) for n, s in stated.items() if not dim.symbols_of(s)}
        for name, shape in resolve_aliases(shapes or {}, self._aliases).items():
            if name not in declared:
                raise unknown_name("input", name, self._driver.types.required)
            given[name] = checked_dims(name, shape)
        return BoundModel(self._driver.specialize_exactly(given), {})

    def state(self, carry: Mapping[str, str] | None = None) -> State:
        """Run with some outputs fed back as inputs of the next call.

        `carry` maps each such output to its input. Those named `present...` find their
        `past_key_values...` or `past...` by themselves.
        """
        return State(self._driver, StateSpec(self._driver.carried_pairs(carry)))

    def stream(self, symbol: str | Dim) -> Stream:
        """Run on a signal that arrives in chunks, along the inputs' axes of the size `symbol`."""
        name = str(symbol)
        if name not in self._stream_plans:
            self._stream_plans[name] = StreamSpecialization(
                self._driver, name, self._driver.graph_compiler().compile
            )
        return Stream(self._stream_plans[name])

    def profile(self, feeds: Mapping[str, Any], seconds: float = 1.0) -> Profile:
        """Time each step: the median of the runs that fit in `seconds`, and of at least five."""
        return profile(self._driver, feeds, seconds)

    def __reduce__(self) -> tuple:
        """As its source and options, so that it is compiled anew for the CPU that unpickles it."""
        if self._recipe is None:
            raise TypeError("only a model that `emery.load` made can be pickled")
        return self._recipe()

    def __copy__(self) -> "Model":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        inputs, outputs = ([item.name for item in items] for items in (self.inputs, self.outputs))
        return f"<emery.Model from {list_names(inputs)} to {list_names(outputs)}>"


def driver_of(model: Model) -> Driver:
    """The driver behind a model, for Emery's own tools. It is not public."""
    return model._driver


def _names(outputs: Iterable[str]) -> tuple[str, ...]:
    names: Sequence[str] = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names or not all(isinstance(name, str) for name in names):
        raise VariableNotFoundError(f"outputs must be one or more names, not {names!r}")
    return tuple(dict.fromkeys(names))
