"""TensorFlow's and TFLite's variables, whose values persist from one run to the next."""

from collections.abc import Hashable

import numpy as np

from emery.base import dim
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.variables import VariableStore


class Variables:
    """Converts reads and writes of variables into plain dataflow.

    Within a run a variable is an ordinary value: a ReadVariables node reads it from the store at
    the start, and a WriteVariables node writes it back at the end.
    """

    def __init__(self, builder: GraphBuilder, store: VariableStore) -> None:
        self._builder, self._store = builder, store
        self._current: dict[Hashable, Value] = {}
        self._assigned: dict[Hashable, Value] = {}

    def initialize(self, key: Hashable, initial: np.ndarray) -> None:
        """Give a variable its initial value, unless it already has a value."""
        if key not in self._store:
            self._store[key] = initial.copy()

    def load_all(self) -> None:
        """Load all variables with one node, so that the native steps after it stay together."""
        if keys := tuple(key for key in self._store if key not in self._current):
            loaded = self._builder.apply("ReadVariables", [], {"store": self._store, "keys": keys})
            self._current |= zip(keys, loaded, strict=True)

    def read(self, key: Hashable) -> Value:
        self.load_all()
        if key not in self._current:
            raise ModelError("it reads a variable that has no value yet")
        return self._current[key]

    def assign(self, key: Hashable, value: Value) -> None:
        if key in self._store:
            previous = self._store[key]
            if (value.dtype, value.shape) != (previous.dtype, previous.shape):
                raise UnsupportedOperatorError(
                    f"a variable keeps its dtype and its shape {dim.shape_text(previous.shape)}, "
                    f"but is given {value!r}"
                )
            self._assigned[key] = value
        self._current[key] = value

    def save_assigned(self, results: list[Value]) -> list[Value]:
        """Pass `results` through a WriteVariables node, which stores the assigned variables."""
        if not self._assigned:
            return results
        attributes = {"store": self._store, "keys": tuple(self._assigned)}
        return self._builder.apply(
            "WriteVariables", [*self._assigned.values(), *results], attributes
        )
