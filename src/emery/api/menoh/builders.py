"""Menoh's two ways to build a model with fixed buffers."""

import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from emery.api.arguments import validate_dims, validate_dtype, validate_name
from emery.api.menoh.bound_model import BoundModel
from emery.api.menoh.model_data import ModelData, snapshot_of
from emery.api.menoh.profile_table import VariableProfileTable, check_inputs
from emery.base.dim import shape_text
from emery.base.dtypes import F32, short_name
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    ModelError,
    unknown_name_error,
)
from emery.base.types import TensorType
from emery.compiler import GraphCompiler, specialize_for_types
from emery.executable.model import SpecializationKey
from emery.loading.operators import link_context
from emery.loading.supplier import compiled_on_demand
from emery.runtime.options import Config, choose_options


class VariableProfileTableBuilder:
    """Collects a model's inputs and outputs for a `VariableProfileTable`. Calls can be chained."""

    def __init__(self) -> None:
        self._inputs: dict[str, TensorType] = {}
        self._outputs: list[str] = []

    def add_input(self, name: str, dims: Iterable[int], dtype: DTypeLike = F32) -> Self:
        """Declare an input. `dims` override the shape in the model's file."""
        self._check_new(name)
        self._inputs[name] = TensorType(validate_dtype(name, dtype), validate_dims(name, dims))
        return self

    def add_output(self, name: str) -> Self:
        """Declare an output, which may be an intermediate. With none, the graph's own are used."""
        self._check_new(name)
        self._outputs.append(name)
        return self

    def build(self, model_data: ModelData) -> VariableProfileTable:
        """Infer the dims and dtypes of the graph's variables from those of the inputs."""
        source = snapshot_of(model_data)
        if not self._outputs and not source.outputs:
            raise ModelError("the graph is empty")
        return VariableProfileTable(source, self._inputs, self._outputs or source.outputs)

    def _check_new(self, name: str) -> None:
        if validate_name(name) in self._inputs or name in self._outputs:
            raise ModelError(f"the variable {name!r} is already registered; it was added twice")


class ModelBuilder:
    """Builds a `BoundModel` for the inputs and outputs in a `VariableProfileTable`."""

    def __init__(self, table: VariableProfileTable) -> None:
        if not isinstance(table, VariableProfileTable):
            raise ModelError(f"a VariableProfileTable is needed, not {type(table).__name__}")
        self._inputs, self._outputs = table._inputs, table._outputs
        self._attached: dict[str, np.ndarray] = {}

    def attach_external_buffer(self, name: str, array: np.ndarray) -> Self:
        """Use `array` itself, never a copy, as the buffer of an input or output.

        It must be C-contiguous and aligned, and have the dims and dtype in the table.
        """
        types = self._inputs | self._outputs
        if validate_name(name) not in types:
            raise unknown_name_error("input or output", name, types)
        if name in self._attached:
            raise ModelError(f"a buffer is already attached as {name!r}; it was attached twice")
        _check_buffer(name, array, types[name])
        if name in self._outputs and not array.flags.writeable:
            raise ModelError(f"the buffer for the output {name!r} is read-only")
        for other, buffer in self._attached.items():
            if self._outputs.keys() & {name, other} and np.may_share_memory(array, buffer):
                raise ModelError(
                    f"the buffers for {name!r} and {other!r} overlap, and one is written"
                )
        # While a view of it lives, the array cannot be resized in place.
        self._attached[name] = np.asarray(array).view()
        return self

    def build(
        self, model_data: ModelData, backend: str = "native", backend_config: Config = None
    ) -> BoundModel:
        """Compile the graph for the table's shapes.

        `backend` is as in `emery.load`, or one of Menoh's names. `backend_config` is a mapping or
        JSON text, such as `{"threads": 2}`.
        """
        options, source = choose_options(backend, backend_config), snapshot_of(model_data)
        check_inputs(source, self._inputs, list(self._outputs))
        context, key = link_context(options), SpecializationKey(tuple(self._outputs))
        compiler = GraphCompiler(source.files, options, context.constant_pool)
        graph = specialize_for_types(source, self._inputs, key.outputs, compiler)
        for name, type_ in graph.signature.output_types.items():
            if type_ != self._outputs[name]:
                raise DimensionMismatchError(
                    f"{name!r} is {type_} in this graph, but {self._outputs[name]} in the table"
                )
        model = BoundModel(compiled_on_demand(key, graph, context, graph.compile), self._attached)
        for step in model.steps if options.prints_plan else ():
            print(f"{step.executor}: {step.name} {step.nodes}")
        return model


def _check_buffer(name: str, array: Any, type_: TensorType) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != type_.dtype:
        actual = (
            f"of {array.dtype}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        )
        raise DtypeMismatchError(
            f"the buffer for {name!r} must be an array of {short_name(type_.dtype)}, not {actual}"
        )
    if array.shape != type_.shape:
        raise DimensionMismatchError(
            f"the buffer for {name!r} must have shape {shape_text(type_.shape)}, "
            f"but has {shape_text(array.shape)}"
        )
    if not array.flags.c_contiguous or not array.flags.aligned:
        raise DimensionMismatchError(f"the buffer for {name!r} must be C-contiguous and aligned")


class Builder:
    """Builds a `BoundModel` in one chain of calls.

    It is short for using a `ModelData`, a `VariableProfileTableBuilder` and a `ModelBuilder`.
    """

    def __init__(self, model_data: ModelData) -> None:
        self._model_data, self._table = model_data, VariableProfileTableBuilder()

    @classmethod
    def from_onnx(cls, path: str | os.PathLike[str]) -> Self:
        """Start from an ONNX file."""
        return cls(ModelData.from_onnx(path))

    @classmethod
    def from_onnx_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """Start from the bytes of an ONNX file."""
        return cls(ModelData.from_onnx_bytes(data))

    def add_input(self, name: str, dims: Iterable[int], dtype: DTypeLike = F32) -> Self:
        """Declare an input. `dims` override the shape in the model's file."""
        self._table.add_input(name, dims, dtype)
        return self

    def add_output(self, name: str) -> Self:
        """Declare an output, which may be an intermediate. With none, the graph's own are used."""
        self._table.add_output(name)
        return self

    def build(self, backend: str = "native", backend_config: Config = None) -> BoundModel:
        """Compile the model. The arguments are as in `ModelBuilder.build`."""
        table = self._table.build(self._model_data)
        return ModelBuilder(table).build(self._model_data, backend, backend_config)
