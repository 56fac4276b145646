"""Parse a TFLite flatbuffer into plain data."""

import functools
import itertools
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tflite

from emery.base.dtypes import U8
from emery.base.errors import LimitError, ModelError
from emery.base.types import MAX_RANK
from emery.formats.tflite.flatbuffer import FlatbufferReader, enum_names, union_table, vector
from emery.formats.tflite.graphs import (
    QuantizationParameters,
    SignatureDef,
    Subgraph,
    TfliteFile,
    TfliteOperator,
    TfliteTensor,
)
from emery.formats.tflite.sparse import densify, sparse_indices
from emery.formats.unpacking import UnpackBudget

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_NUMPY_TYPES = re.compile(r"FLOAT(16|32|64)|U?INT(8|16|32|64)|BOOL|COMPLEX(64|128)")
_NOT_FIELDS = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|Length|IsNone|AsNumpy)")


def parse(contents: memoryview) -> TfliteFile:
    try:
        return _ModelReader(contents).read()
    except (
        struct.error,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
    ) as error:
        raise ModelError(f"the TFLite model is cut short or damaged: {error}") from None


def _checked_index(items: Sequence[Item], index: int) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to item {index} of {len(items)}")
    return items[index]


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """Return the names of a table's accessors, by the schema's names for its fields."""
    accessors = (name for name in vars(getattr(tflite, kind)) if not _NOT_FIELDS.fullmatch(name))
    return {re.sub(r"\B(?=[A-Z])", "_", name).lower(): name for name in accessors}


def _options(reader: FlatbufferReader, operator: Any) -> dict[str, Any]:
    """Read an operator's builtin and custom options. A missing option reads as zero."""
    custom = reader.numbers(operator, "CustomOptions").tobytes()
    options: dict[str, Any] = defaultdict(int, custom=custom)
    kind = enum_names(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
    if kind != "NONE" and (union := operator.BuiltinOptions()):
        table = union_table(kind, union)
        for key, name in _fields(kind).items():
            if hasattr(table, f"{name}Length"):
                options[key] = reader.numbers(table, name).tolist()
            else:
                value = getattr(table, name)()
                options[key] = reader.text(value) if isinstance(value, bytes) else value
    return options


def _opcode_name(reader: FlatbufferReader, code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = enum_names(tflite.BuiltinOperator).get(number, f"builtin {number}")
    return f"custom {reader.text(code.CustomCode())!r}" if name == "CUSTOM" else name


def _quantization(reader: FlatbufferReader, table: Any, rank: int) -> QuantizationParameters | None:
    """Read a tensor's qparams, shaped to broadcast over it. Return None if it has no scale."""
    if not table or not (scale := reader.numbers(table, "Scale")).any():
        return None
    zero_point = reader.numbers(table, "ZeroPoint")
    # Some converters give a bias the weights' `quantized_dimension`, so ignore it at rank 1.
    axis = (
        _checked_index(range(rank), table.QuantizedDimension())
        if scale.size > 1 < rank
        else rank - 1
    )
    shape = (-1, *[1] * (rank - 1 - axis)) if scale.size > 1 else ()
    return QuantizationParameters(
        scale.reshape(shape), np.resize(zero_point, scale.size).reshape(shape)
    )


class _ModelReader:
    """Reads the `Model` table, and checks every index that it follows."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._model = contents, tflite.Model.GetRootAs(contents, 0)
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema has version {version}, not {_SCHEMA_VERSION}")
        self._reader = FlatbufferReader(len(contents))
        self._unpack_budget = UnpackBudget(
            "the model's sparse tensors and variables", len(contents)
        )
        self._buffers = self._reader.tables(self._model, "Buffers")
        codes = self._reader.tables(self._model, "OperatorCodes")
        self._opcodes = [_opcode_name(self._reader, code) for code in codes]

    def read(self) -> TfliteFile:
        tables = self._reader.tables(self._model, "Subgraphs")
        subgraphs = [self._subgraph(*pair) for pair in enumerate(tables)]
        for operator in itertools.chain(*(subgraph.operators for subgraph in subgraphs)):
            for index in operator.subgraph_indices:
                _checked_index(subgraphs, index)
        signatures = {}
        for definition in self._reader.tables(self._model, "SignatureDefs"):
            subgraph = _checked_index(subgraphs, definition.SubgraphIndex())
            inputs, outputs = (
                {
                    self._reader.text(m.Name()): _checked_index(subgraph.tensors, m.TensorIndex())
                    for m in self._reader.tables(definition, f)
                }
                for f in ("Inputs", "Outputs")
            )
            signatures[self._reader.text(definition.SignatureKey())] = SignatureDef(
                subgraph, inputs, outputs
            )
        if not signatures:
            main = _checked_index(subgraphs, 0)
            inputs, outputs = ({x.name: x for x in side} for side in (main.inputs, main.outputs))
            signatures[""] = SignatureDef(main, inputs, outputs)
        description = self._reader.text(self._model.Description())
        return TfliteFile(
            subgraphs, signatures, {"description": description} if description else {}
        )

    def _subgraph(self, position: int, subgraph: Any) -> Subgraph:
        by_name: dict[str, TfliteTensor] = {}
        for number, table in enumerate(self._reader.tables(subgraph, "Tensors")):
            name = self._reader.text(table.Name())
            while not name or name in by_name:
                name += f"#{number}"
            by_name[name] = self._tensor(table, name)
        tensors = list(by_name.values())

        def tensors_in(table: Any, field: str) -> list[TfliteTensor]:
            return [
                _checked_index(tensors, index)
                for index in self._reader.numbers(table, field).tolist()
            ]

        operators = []
        for number, table in enumerate(self._reader.tables(subgraph, "Operators")):
            input_indices = self._reader.numbers(table, "Inputs").tolist()
            outputs = tensors_in(table, "Outputs")
            inputs = [
                None if index == -1 else _checked_index(tensors, index) for index in input_indices
            ]
            opcode = _checked_index(self._opcodes, table.OpcodeIndex())
            name = outputs[0].name if outputs else f"#{number}"
            operators.append(
                TfliteOperator(opcode, name, inputs, outputs, _options(self._reader, table))
            )
        interface = tensors_in(subgraph, "Inputs"), tensors_in(subgraph, "Outputs")
        return Subgraph(position, tensors, *interface, operators)

    def _tensor(self, table: Any, name: str) -> TfliteTensor:
        shape = self._reader.numbers(table, "Shape").tolist()
        signature = self._reader.numbers(table, "ShapeSignature").tolist() or shape
        if (rank := max(len(shape), len(signature))) > MAX_RANK:
            raise LimitError(f"{name!r} has {rank} axes; the limit is {MAX_RANK}")
        axes = tuple(size if size >= 0 else None for size in signature)
        type_name = enum_names(tflite.TensorType).get(table.Type(), f"number {table.Type()}")
        if not _NUMPY_TYPES.fullmatch(type_name):
            return TfliteTensor(name, type_name, axes, None, None, False)
        dtype = np.dtype(type_name.lower())
        read: Callable[[], np.ndarray] | None = None
        values = np.frombuffer(self._buffer_data(table.Buffer()), dtype)
        if table.IsVariable():
            self._unpack_budget.add(math.prod(filter(None, axes)) * dtype.itemsize)
        if sparsity := table.Sparsity():
            self._unpack_budget.add(math.prod(shape) * dtype.itemsize)
            indices = sparse_indices(self._reader, sparsity, shape)
            read = functools.partial(densify, values.reshape(indices.shape), indices, shape)
        elif values.size or 0 in shape:
            read = values.reshape(shape).view  # Called later. A wrong size raises now.
        quantization = (
            _quantization(self._reader, table.Quantization(), len(shape))
            if dtype.kind in "iu"
            else None
        )
        return TfliteTensor(name, dtype, axes, quantization, read, table.IsVariable())

    def _buffer_data(self, number: int) -> Any:
        if number == 0:  # The schema reserves this buffer for tensors without data.
            return b""
        buffer = _checked_index(self._buffers, number)
        # In a model of over 2 GB, the data follows the flatbuffer.
        if buffer.Offset() > 1:
            return np.frombuffer(self._contents, U8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data")
