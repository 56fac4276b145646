"""A model compiled for exact sizes, with a fixed buffer for each input and output."""

from collections.abc import Mapping

import numpy as np

from emery.api.steps import steps_of
from emery.base import dim
from emery.base.errors import DimensionMismatchError, ModelError, unknown_name_error
from emery.base.types import Boxed, Type
from emery.runtime.bound_program import bind_buffers
from emery.runtime.memory import zeros
from emery.runtime.specialization import Specialization


class BoundModel:
    """A model compiled for exact shapes, with a fixed buffer for each input and output.

    `Builder`, `ModelBuilder` and `Model.bind` make these. Write the inputs through
    `get_variable_mut`, call `run`, and read the outputs through `get_variable`. A buffer keeps its
    address for the model's life, and a view of it keeps its memory alive.

    Attributes:
        steps: the steps of the plan, as in `Model.steps`.
    """

    def __init__(self, specialization: Specialization, attached: Mapping[str, np.ndarray]) -> None:
        types = specialization.signature.input_types | specialization.signature.output_types
        self._buffers = {
            name: attached[name] if name in attached else _new_buffer(name, type_)
            for name, type_ in types.items()
        }
        self.steps = steps_of(specialization.program)
        self._run = bind_buffers(specialization.program, self._buffers)

    def run(self) -> None:
        """Compute the outputs from the input buffers. Calls are serialized by a lock."""
        self._run()

    def get_variable(self, name: str) -> np.ndarray:
        """A read-only view of the buffer of an input or output."""
        view = self._buffer(name).view()
        view.flags.writeable = False
        return view

    def get_variable_mut(self, name: str) -> np.ndarray:
        """A writable view of the buffer of an input or output."""
        if not self._buffer(name).flags.writeable:
            raise ModelError(f"the array attached as {name!r} is read-only")
        return self._buffer(name).view()

    def get_variable_dims(self, name: str) -> tuple[int, ...]:
        """The shape of an input or output."""
        return self._buffer(name).shape

    def get_variable_dtype(self, name: str) -> np.dtype:
        """The dtype of an input or output."""
        return self._buffer(name).dtype

    def _buffer(self, name: str) -> np.ndarray:
        if not isinstance(name, str) or name not in self._buffers:
            raise unknown_name_error("input or output", name, self._buffers)
        return self._buffers[name]


def _new_buffer(name: str, type_: Type) -> np.ndarray:
    return zeros(fixed_dims(name, type_), type_.dtype)


def fixed_dims(name: str, type_: Type) -> tuple[int, ...]:
    """The static shape of a variable. Raises if it is boxed or data-dependent."""
    if isinstance(type_, Boxed):
        raise DimensionMismatchError(f"{name!r} is {type_}, so it can have no fixed buffer")
    if dim.symbols_of(type_.shape):
        raise DimensionMismatchError(
            f"the dims of {name!r} depend on the data, so they are not fixed"
        )
    return dim.static_shape(type_.shape)
