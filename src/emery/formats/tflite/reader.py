"""Parse a TFLite flatbuffer into plain data."""

import functools
import itertools
import re
import struct
from collections import defaultdict
from typing import Any

import tflite

from emery.base.errors import ModelError
from emery.formats.tflite.flatbuffer import (
    FlatbufferReader,
    checked_index,
    enum_names,
    has_elements,
    integer_field,
    union_table,
)
from emery.formats.tflite.graphs import (
    SignatureDef,
    Subgraph,
    TfliteFile,
    TfliteOperator,
    TfliteTensor,
)
from emery.formats.tflite.tensors import TensorReader

_SCHEMA_VERSION = 3
_NEWER_OPCODES = {209: "STABLEHLO_CASE"}
_BUILTIN_CODE_SLOT = 3  # Of OperatorCode.
_QUANT_SPEC_SLOT = 5  # Of FullyConnectedOptions.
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


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """Return the names of a table's accessors, by the schema's names for its fields."""
    accessors = (name for name in vars(getattr(tflite, kind)) if not _NOT_FIELDS.fullmatch(name))
    return {re.sub(r"\B(?=[A-Z])", "_", name).lower(): name for name in accessors}


def _options(reader: FlatbufferReader, operator: Any) -> dict[str, Any]:
    """Read an operator's builtin and custom options. A missing option reads as zero."""
    custom = reader.numbers(operator, "CustomOptions").tobytes()
    options: dict[str, Any] = defaultdict(int, custom=custom)
    for field in ("BuiltinOptions", "BuiltinOptions2"):
        kind = enum_names(getattr(tflite, field)).get(getattr(operator, f"{field}Type")(), "NONE")
        if kind == "NONE" or not (union := getattr(operator, field)()):
            continue
        table = union_table(kind, union)
        for key, name in _fields(kind).items():
            if hasattr(table, f"{name}Length"):
                options[key] = reader.numbers(table, name).tolist()
            else:
                value = getattr(table, name)()
                options[key] = reader.text(value) if isinstance(value, bytes) else value
        if kind == "FullyConnectedOptions":
            options["has_quant_spec"] = has_elements(union, _QUANT_SPEC_SLOT)
    return options


def _opcode_name(reader: FlatbufferReader, code: Any) -> str:
    # The accessor of the newer field ignores a small number, and some writers set no other field.
    number = max(integer_field(code._tab, _BUILTIN_CODE_SLOT), code.DeprecatedBuiltinCode())
    name = (enum_names(tflite.BuiltinOperator) | _NEWER_OPCODES).get(number, f"builtin {number}")
    return f"custom {reader.text(code.CustomCode())!r}" if name == "CUSTOM" else name


class _ModelReader:
    """Reads the `Model` table, and checks every index that it follows."""

    def __init__(self, contents: memoryview) -> None:
        self._model = tflite.Model.GetRootAs(contents, 0)
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema has version {version}, not {_SCHEMA_VERSION}")
        self._reader = FlatbufferReader(len(contents))
        self._tensor_reader = TensorReader(self._reader, self._model, contents)
        codes = self._reader.tables(self._model, "OperatorCodes")
        self._opcodes = [_opcode_name(self._reader, code) for code in codes]

    def read(self) -> TfliteFile:
        tables = self._reader.tables(self._model, "Subgraphs")
        subgraphs = [self._subgraph(*pair) for pair in enumerate(tables)]
        for operator in itertools.chain(*(subgraph.operators for subgraph in subgraphs)):
            for index in operator.subgraph_indices:
                checked_index(subgraphs, index)
        signatures = {}
        for definition in self._reader.tables(self._model, "SignatureDefs"):
            subgraph = checked_index(subgraphs, definition.SubgraphIndex())
            inputs, outputs = (
                {
                    self._reader.text(m.Name()): checked_index(subgraph.tensors, m.TensorIndex())
                    for m in self._reader.tables(definition, f)
                }
                for f in ("Inputs", "Outputs")
            )
            signatures[self._reader.text(definition.SignatureKey())] = SignatureDef(
                subgraph, inputs, outputs
            )
        if not signatures:
            main = checked_index(subgraphs, 0)
            inputs, outputs = ({x.name: x for x in side} for side in (main.inputs, main.outputs))
            signatures[""] = SignatureDef(main, inputs, outputs)
        description = self._reader.text(self._model.Description())
        return TfliteFile(
            subgraphs, signatures, {"description": description} if description else {}
        )

    def _subgraph(self, position: int, subgraph: Any) -> Subgraph:
        by_name: dict[str, TfliteTensor] = {}
        tables = self._reader.tables(subgraph, "Tensors")
        for number, table in enumerate(tables):
            name = self._reader.text(table.Name())
            while not name or name in by_name:
                name += f"#{number}"
            by_name[name] = self._tensor_reader.read(table, name, tables)
        tensors = list(by_name.values())

        def tensors_in(table: Any, field: str) -> list[TfliteTensor]:
            return [
                checked_index(tensors, index)
                for index in self._reader.numbers(table, field).tolist()
            ]

        operators = []
        for number, table in enumerate(self._reader.tables(subgraph, "Operators")):
            input_indices = self._reader.numbers(table, "Inputs").tolist()
            outputs = tensors_in(table, "Outputs")
            inputs = [
                None if index == -1 else checked_index(tensors, index) for index in input_indices
            ]
            opcode = checked_index(self._opcodes, table.OpcodeIndex())
            name = outputs[0].name if outputs else f"#{number}"
            options = _options(self._reader, table)
            intermediates = tensors_in(table, "Intermediates")
            operators.append(TfliteOperator(opcode, name, inputs, outputs, options, intermediates))
        interface = tensors_in(subgraph, "Inputs"), tensors_in(subgraph, "Outputs")
        return Subgraph(position, tensors, *interface, operators)
