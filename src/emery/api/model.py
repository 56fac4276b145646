"""`Model`, the class that `emery.load` returns.

Its methods import what only they need, so that loading and running a compiled model stays quick.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from emery.api.state import State
from emery.api.stream import Stream
from emery.base import dim
from emery.base.errors import VariableNotFoundError, list_names, unknown_name_error
from emery.base.locks import cached_property, import_lock
from emery.executable.model import SpecializationKey
from emery.loading.supplier import Supplier
from emery.runtime.driver import Driver
from emery.runtime.feeds import output_names, resolve_aliases
from emery.runtime.state import carried_pairs

if TYPE_CHECKING:
    from emery.api.dims import Dim, TensorInfo
    from emery.api.menoh.bound_model import BoundModel
    from emery.api.steps import StepInfo
    from emery.profiling.profile import Profile


class Model:
    """A model that is ready to run. `emery.load` makes one.

    Attributes:
        metadata: the keys and values that the model's file holds.
    """

    def __init__(self, supplier: Supplier, reduce: Callable[[], tuple] | None = None) -> None:
        self._supplier = supplier
        self._driver = Driver(supplier.interface, supplier.specialization)
        self._reduce = reduce  # Returns the result of `__reduce__`.
        self.metadata = dict(supplier.interface.metadata)

    @cached_property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """A description of each input, with `.name`, `.dtype`, `.shape` and `.kind`."""
        with import_lock:
            from emery.api.dims import tensor_info
        return tuple(tensor_info(*item) for item in self._driver.interface.inputs.items())

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """A description of each output, like those of `inputs`."""
        with import_lock:
            from emery.api.dims import tensor_info
        return tuple(tensor_info(*item) for item in self._driver.interface.outputs.items())

    @cached_property
    def steps(self) -> tuple[StepInfo, ...]:
        """The steps of the plan in running order, each with `.name`, `.executor` and `.nodes`."""
        with import_lock:
            from emery.api.steps import steps_of
        return steps_of(self._driver.default.program)

    def run(self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Run the model on arrays given by input name, and return arrays by output name.

        `outputs` names the tensors to compute instead of the model's outputs, and may name
        intermediates. Many threads may call this at once.
        """
        driver = self._driver
        if outputs is None:
            return driver.run(feeds)
        arrays, requested = driver.convert_feeds(feeds), output_names(outputs)
        interface = driver.interface
        canonical = [interface.aliases.get(name, name) for name in requested]
        # A subset of the default outputs needs no new specialization.
        is_default = (
            interface.outputs.keys() >= set(canonical)
            and arrays.keys() >= driver.default.signature.input_types.keys()
        )
        key = interface.default_key if is_default else SpecializationKey((*sorted({*canonical}),))
        specialization, sizes = driver.dispatch(arrays, key)
        results = specialization.run(arrays, sizes)
        return {name: results[found] for name, found in zip(requested, canonical, strict=True)}

    def __call__(self, *arrays: Any) -> Any:
        """Run on arrays in the order of `inputs`. Returns an array, or a tuple if several."""
        names = self._driver.interface.inputs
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
        with import_lock:
            from emery.api.arguments import validate_dims
            from emery.api.menoh.bound_model import BoundModel
        if shapes is not None and not isinstance(shapes, Mapping):
            raise VariableNotFoundError(f"shapes must be given by input name, not as {shapes!r}")
        interface, boxed = self._driver.interface, self._driver.boxed_inputs
        declared = interface.input_types
        input_shapes = {
            name: declared[name].shape for name in interface.inputs if name not in boxed
        }
        exact = {n: dim.static_shape(s) for n, s in input_shapes.items() if not dim.symbols_of(s)}
        for name, shape in resolve_aliases(shapes or {}, interface.aliases).items():
            if name not in declared:
                raise unknown_name_error("input", name, interface.required)
            exact[name] = validate_dims(name, shape)
        return BoundModel(self._driver.specialize_exactly(exact), {})

    def state(self, carry: Mapping[str, str | None] | None = None) -> State:
        """Make a `State`, which feeds some outputs back as inputs of the next call.

        `carry` maps each such output to its input. KV caches need not be listed: an output named
        `present...` is paired with the input `past_key_values...` or `past...`, unless `carry` maps
        it to None.
        """
        return State(self._driver, carried_pairs(self._driver.interface, carry))

    def stream(self, symbol: str | Dim) -> Stream:
        """Make a `Stream`, which runs the model on a signal that arrives in chunks.

        `symbol` is the symbolic size of the inputs' time axis.
        """
        return Stream(self._driver, self._driver.specialize_stream(str(symbol)))

    def profile(self, feeds: Mapping[str, Any], seconds: float = 1.0) -> Profile:
        """Time each step of the plan on these feeds.

        A step's time is the median over the runs that fit in `seconds`, and over at least five.
        """
        with import_lock:
            from emery.profiling.measure import profile
        return profile(self._driver, self._supplier, feeds, seconds)

    def save(self, path: str | os.PathLike[str], *, targets: str | Iterable[str] = "host") -> None:
        """Write the compiled model to a file, which should end in `.emery`.

        The file holds the source model, and code for the last eight ways in which the model has
        been used, such as a `state` or a `stream`.

        Args:
            targets: the CPUs to compile for: `"host"`, or names such as `"x86-64-avx2"` and
                `"macos-arm64"`, which `emery compile --help` lists.
        """
        with import_lock:
            from emery.loading.saving import save_model
        save_model(self._supplier, self._driver.used_specializations(), path, targets)

    def __reduce__(self) -> tuple:
        """Pickle the source and options, so that the model is compiled for the receiver's CPU."""
        if self._reduce is None:
            raise TypeError("only a model that `emery.load` made can be pickled")
        return self._reduce()

    def __copy__(self) -> Model:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __repr__(self) -> str:
        interface = self._driver.interface
        return (
            f"<emery.Model from {list_names(interface.inputs)} to {list_names(interface.outputs)}>"
        )


def driver_of(model: Model) -> Driver:
    """The driver behind a model, for Emery's own tools. It is not public."""
    return model._driver


def supplier_of(model: Model) -> Supplier:
    """The supplier behind a model, which has its options and its compiler. It is not public."""
    return model._supplier
