"""A model compiled for exact sizes, with a fixed buffer for each input and output."""

from collections.abc import Mapping

import numpy as np

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ModelError, unknown_name
from emery.compiler import Specialization
from emery.ir.types import Boxed, Type
from emery.runtime.bound_program import bind_buffers
from emery.runtime.memory import zeros


class BoundModel:
    """`Builder`, `ModelBuilder` and `Model.bind` make these.

    A buffer keeps its address for the model's life, and a view of it keeps its memory alive.
    """

    def __init__(self, variant: Specialization, attached: Mapping[str, np.ndarray]) -> None:
        types = variant.input_types | variant.output_types
        self._buffers = {
            name: attached[name] if name in attached else _new_buffer(name, type_)
            for name, type_ in types.items()
        }
        self.steps = variant.steps
        self._run = bind_buffers(variant.program, self._buffers)

    def run(self) -> None:
        """Compute the outputs from what the input buffers hold now. Calls take turns."""
        self._run()

    def get_variable(self, name: str) -> np.ndarray:
        """A read-only view of the buffer."""
        view = self._buffer(name).view()
        view.flags.writeable = False
        return view

    def get_variable_mut(self, name: str) -> np.ndarray:
        """A writable view of the buffer."""
        if not self._buffer(name).flags.writeable:
            raise ModelError(f"the array attached as {name!r} is read-only")
        return self._buffer(name).view()

    def get_variable_dims(self, name: str) -> tuple[int, ...]:
        return self._buffer(name).shape

    def get_variable_dtype(self, name: str) -> np.dtype:
        return self._buffer(name).dtype

    def _buffer(self, name: str) -> np.ndarray:
        if not isinstance(name, str) or name not in self._buffers:
            raise unknown_name("input or output", name, self._buffers)
        return self._buffers[name]


def _new_buffer(name: str, type_: Type) -> np.ndarray:
    return zeros(fixed_dims(name, type_), type_.dtype)


def fixed_dims(name: str, type_: Type) -> tuple[int, ...]:
    if isinstance(type_, Boxed):
        raise DimensionMismatchError(f"{name!r} is {type_}, so it can have no fixed buffer")
    if dim.symbols_of(type_.shape):
        raise DimensionMismatchError(f"the dims of {name!r} depend on the data, so are not fixed")
    return dim.static_shape(type_.shape)
