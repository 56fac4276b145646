"""The variables of a model with fixed buffers: which they are, and their dims and dtypes."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from emery.api.bound_model import fixed_dims
from emery.api.checks import checked_dims, checked_dtype, checked_name
from emery.api.model_data import ModelData, snapshot_of
from emery.base.dtypes import short_name
from emery.base.errors import (
    DtypeMismatchError,
    ModelError,
    VariableNotFoundError,
    list_names,
    unknown_name,
)
from emery.formats.source import Source
from emery.ir.graph import Graph
from emery.ir.types import TensorType, Type


class VariableProfileTable:
    """`VariableProfileTableBuilder.build` makes one."""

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
        """Of an input, an output, a parameter or an intermediate."""
        return fixed_dims(name, self._type(name))

    def get_variable_dtype(self, name: str) -> np.dtype:
        return self._type(name).dtype

    def _type(self, name: str) -> Type:
        if checked_name(name) not in self._types:
            self._infer([name])
        return self._types[name]

    def _infer(self, outputs: list[str]) -> Graph:
        check_inputs(self._source, self._inputs, outputs)
        graph = self._source.build(self._inputs, outputs)
        self._types |= {name: value.type for name, value in graph.named.items()}
        return graph


class VariableProfileTableBuilder:
    def __init__(self) -> None:
        self._inputs: dict[str, TensorType] = {}
        self._outputs: list[str] = []

    def add_input(self, name: str, dims: Iterable[int], dtype: DTypeLike = np.float32) -> Self:
        """`dims` replace the file's."""
        self._check_new(name)
        self._inputs[name] = TensorType(checked_dtype(name, dtype), checked_dims(name, dims))
        return self

    def add_output(self, name: str) -> Self:
        """Any intermediate can be an output. If none is added, the graph's own are used."""
        self._check_new(name)
        self._outputs.append(name)
        return self

    def build(self, model_data: ModelData) -> VariableProfileTable:
        source = snapshot_of(model_data)
        if not self._outputs and not source.outputs:
            raise ModelError("the graph is empty")
        return VariableProfileTable(source, self._inputs, self._outputs or source.outputs)

    def _check_new(self, name: str) -> None:
        if checked_name(name) in self._inputs or name in self._outputs:
            raise ModelError(f"the variable {name!r} is already registered; it was added twice")


def check_inputs(source: Source, inputs: Mapping[str, TensorType], outputs: list[str]) -> None:
    declarations = source.inputs | source.optional_inputs
    for name, (dtype, _) in inputs.items():
        if name not in declarations:
            raise unknown_name("input", name, declarations)
        if boxed := declarations[name].boxed:
            raise DtypeMismatchError(f"input {name!r} is a {boxed}, so it can have no fixed buffer")
        if (declared := declarations[name].dtype) is not None and declared != dtype:
            raise DtypeMismatchError(
                f"input {name!r} must be {short_name(declared)}, but came as {short_name(dtype)}"
            )
    needed = source.needed_inputs(outputs)
    if missing := [name for name in source.inputs if name in needed and name not in inputs]:
        raise VariableNotFoundError(f"missing input: {list_names(missing)}; give it to add_input")
