"""Menoh's table of a model's variables (named tensors). A "profile" is their dims and dtype."""

from collections.abc import Mapping

import numpy as np

from emery.api.arguments import validate_name
from emery.api.menoh.bound_model import fixed_dims
from emery.base.dtypes import short_name
from emery.base.errors import (
    DtypeMismatchError,
    VariableNotFoundError,
    list_names,
    unknown_name_error,
)
from emery.base.types import TensorType, Type
from emery.formats.source import Source
from emery.ir.graph import Graph


class VariableProfileTable:
    """The dims and dtypes of a graph's variables, for certain input shapes.

    `VariableProfileTableBuilder.build` makes one.
    """

    def __init__(
        self, source: Source, inputs: Mapping[str, TensorType], outputs: list[str]
    ) -> None:
        self._source, self._inputs = source, dict(inputs)
        self._types: dict[str, Type] = {}
        graph = self._infer(outputs)
        self._outputs = {
            name: TensorType(value.dtype, self.get_variable_dims(name))
            for name, value in graph.outputs.items()
        }

    def get_variable_dims(self, name: str) -> tuple[int, ...]:
        """The shape of an input, an output, a parameter or an intermediate."""
        return fixed_dims(name, self._type(name))

    def get_variable_dtype(self, name: str) -> np.dtype:
        """The dtype of an input, an output, a parameter or an intermediate."""
        return self._type(name).dtype

    def _type(self, name: str) -> Type:
        if validate_name(name) not in self._types:
            self._infer([name])
        return self._types[name]

    def _infer(self, outputs: list[str]) -> Graph:
        """Build the graph for these outputs, and record the types of its values."""
        check_inputs(self._source, self._inputs, outputs)
        graph = self._source.build(self._inputs, outputs)
        self._types |= {name: value.type for name, value in graph.source_values.items()}
        return graph


def check_inputs(source: Source, inputs: Mapping[str, TensorType], outputs: list[str]) -> None:
    """Raise unless the inputs match the model's declarations, and suffice for the outputs."""
    declarations = source.inputs | source.optional_inputs
    for name, (dtype, _) in inputs.items():
        if name not in declarations:
            raise unknown_name_error("input", name, declarations)
        if boxed := declarations[name].boxed:
            raise DtypeMismatchError(f"input {name!r} is a {boxed}, so it can have no fixed buffer")
        if (declared := declarations[name].dtype) is not None and declared != dtype:
            raise DtypeMismatchError(
                f"input {name!r} must be {short_name(declared)}, but is {short_name(dtype)}"
            )
    needed = source.needed_inputs(outputs)
    if missing := [name for name in source.inputs if name in needed and name not in inputs]:
        raise VariableNotFoundError(f"missing input: {list_names(missing)}; give it to add_input")
