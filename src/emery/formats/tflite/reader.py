"""From a TFLite flatbuffer to plain data."""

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

from emery.base.errors import LimitError, ModelError
from emery.formats.tflite.graphs import (
    Operation,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
    TfliteFile,
)
from emery.formats.tflite.sparse import densified, sparse_places
from emery.formats.tflite.walk import Walk, in_union, names_of, vector
from emery.formats.unpacking import Unpacking
from emery.ir.graph import MAX_RANK

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_NUMPY_TYPES = re.compile(r"FLOAT(16|32|64)|U?INT(8|16|32|64)|BOOL|COMPLEX(64|128)")
_NOT_FIELDS = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|Length|IsNone|AsNumpy)")


def parse(contents: memoryview) -> TfliteFile:
    try:
        return _Reader(contents).read()
    except (
        struct.error,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
    ) as error:
        raise ModelError(f"the TFLite model is cut short or damaged: {error}") from None


def _at(items: Sequence[Item], index: int) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to item {index} of {len(items)}")
    return items[index]


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """The accessors of a table, by the names that the schema has for its fields."""
    accessors = (name for name in vars(getattr(tflite, kind)) if not _NOT_FIELDS.fullmatch(name))
    return {re.sub(r"\B(?=[A-Z])", "_", name).lower(): name for name in accessors}


def _options(walk: Walk, operator: Any) -> dict[str, Any]:
    """A table that is left out reads as zeros."""
    custom = walk.numbers(operator, "CustomOptions").tobytes()
    options: dict[str, Any] = defaultdict(int, custom=custom)
    kind = names_of(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
    if kind != "NONE" and (stored := operator.BuiltinOptions()):
        table = in_union(kind, stored)
        for key, name in _fields(kind).items():
            if hasattr(table, f"{name}Length"):
                options[key] = walk.numbers(table, name).tolist()
            else:
                given = getattr(table, name)()
                options[key] = walk.text(given) if isinstance(given, bytes) else given
    return options


def _kind(walk: Walk, code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = names_of(tflite.BuiltinOperator).get(number, f"builtin {number}")
    return f"custom {walk.text(code.CustomCode())!r}" if name == "CUSTOM" else name


def _quantization(walk: Walk, stored: Any, rank: int) -> Quantization | None:
    if not stored or not (scale := walk.numbers(stored, "Scale")).any():
        return None
    zero = walk.numbers(stored, "ZeroPoint")
    # Converters have written the filters' axis for a bias too.
    axis = _at(range(rank), stored.QuantizedDimension()) if scale.size > 1 < rank else rank - 1
    shape = (-1, *[1] * (rank - 1 - axis)) if scale.size > 1 else ()
    return Quantization(scale.reshape(shape), np.resize(zero, scale.size).reshape(shape))


class _Reader:
    def __init__(self, contents: memoryview) -> None:
        self._contents, self._model = contents, tflite.Model.GetRootAs(contents, 0)
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema has version {version}, not {_SCHEMA_VERSION}")
        self._walk = Walk(len(contents))
        self._unstored = Unpacking("the model's sparse tensors and variables", len(contents))
        self._buffers = self._walk.tables(self._model, "Buffers")
        codes = self._walk.tables(self._model, "OperatorCodes")
        self._kinds = [_kind(self._walk, code) for code in codes]

    def read(self) -> TfliteFile:
        tables = self._walk.tables(self._model, "Subgraphs")
        subgraphs = [self._subgraph(*pair) for pair in enumerate(tables)]
        for operation in itertools.chain(*(subgraph.operations for subgraph in subgraphs)):
            for number in operation.subgraph_numbers:
                _at(subgraphs, number)
        signatures = {}
        for stored in self._walk.tables(self._model, "SignatureDefs"):
            subgraph = _at(subgraphs, stored.SubgraphIndex())
            inputs, outputs = (
                {
                    self._walk.text(m.Name()): _at(subgraph.tensors, m.TensorIndex())
                    for m in self._walk.tables(stored, f)
                }
                for f in ("Inputs", "Outputs")
            )
            signatures[self._walk.text(stored.SignatureKey())] = Signature(
                subgraph, inputs, outputs
            )
        if not signatures:
            main = _at(subgraphs, 0)
            inputs, outputs = ({x.name: x for x in side} for side in (main.inputs, main.outputs))
            signatures[""] = Signature(main, inputs, outputs)
        description = self._walk.text(self._model.Description())
        return TfliteFile(
            subgraphs, signatures, {"description": description} if description else {}
        )

    def _subgraph(self, position: int, stored: Any) -> Subgraph:
        by_name: dict[str, Tensor] = {}
        for number, table in enumerate(self._walk.tables(stored, "Tensors")):
            name = self._walk.text(table.Name())
            while not name or name in by_name:
                name += f"#{number}"
            by_name[name] = self._tensor(table, name)
        tensors = list(by_name.values())

        def listed(table: Any, field: str) -> list[Tensor]:
            return [_at(tensors, index) for index in self._walk.numbers(table, field).tolist()]

        operations = []
        for number, table in enumerate(self._walk.tables(stored, "Operators")):
            reads, outputs = self._walk.numbers(table, "Inputs").tolist(), listed(table, "Outputs")
            inputs = [None if index == -1 else _at(tensors, index) for index in reads]
            kind, name = _at(self._kinds, table.OpcodeIndex()), f"#{number}"
            name = outputs[0].name if outputs else name
            operations.append(Operation(kind, name, inputs, outputs, _options(self._walk, table)))
        ends = listed(stored, "Inputs"), listed(stored, "Outputs")
        return Subgraph(position, tensors, *ends, operations)

    def _tensor(self, stored: Any, name: str) -> Tensor:
        shape = self._walk.numbers(stored, "Shape").tolist()
        stated = self._walk.numbers(stored, "ShapeSignature").tolist() or shape
        if (rank := max(len(shape), len(stated))) > MAX_RANK:
            raise LimitError(f"{name!r} has {rank} axes; the limit is {MAX_RANK}")
        axes = tuple(size if size >= 0 else None for size in stated)
        type_name = names_of(tflite.TensorType).get(stored.Type(), f"number {stored.Type()}")
        if not _NUMPY_TYPES.fullmatch(type_name):
            return Tensor(name, type_name, axes, None, None, False)
        dtype = np.dtype(type_name.lower())
        read: Callable[[], np.ndarray] | None = None
        values = np.frombuffer(self._bytes(stored.Buffer()), dtype)
        if stored.IsVariable():
            self._unstored.add(math.prod(filter(None, axes)) * dtype.itemsize)
        if sparsity := stored.Sparsity():
            self._unstored.add(math.prod(shape) * dtype.itemsize)
            places = sparse_places(self._walk, sparsity, shape)
            read = functools.partial(densified, values.reshape(places.shape), places, shape)
        elif values.size or 0 in shape:
            read = values.reshape(shape).view
        quantization = (
            _quantization(self._walk, stored.Quantization(), len(shape))
            if dtype.kind in "iu"
            else None
        )
        return Tensor(name, dtype, axes, quantization, read, stored.IsVariable())

    def _bytes(self, number: int) -> Any:
        if number == 0:
            return b""
        buffer = _at(self._buffers, number)
        # In a model of over 2 GB, the data follows the flatbuffer.
        if buffer.Offset() > 1:
            return np.frombuffer(self._contents, np.uint8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data")
