"""From a TFLite flatbuffer to plain data, through the accessors of the `tflite` package."""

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

from emery.base.capacity import check_fits
from emery.base.errors import ModelError
from emery.formats.tflite.graphs import (
    Operation,
    Quantisation,
    Signature,
    Subgraph,
    Tensor,
    TfliteFile,
)

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_NUMPY_TYPES = re.compile(r"FLOAT(16|32|64)|U?INT(8|16|32|64)|BOOL|COMPLEX(64|128)")
_NOT_FIELDS = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|Length|IsNone|AsNumpy)")


def parse(contents: memoryview) -> TfliteFile:
    try:
        return _Reader(contents).read()
    except (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the TFLite model is cut short or damaged: {error}") from None


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def _tables(table: Any, field: str) -> list[Any]:
    return list(map(getattr(table, field), range(getattr(table, f"{field}Length")())))


def _numbers(table: Any, field: str) -> np.ndarray:
    is_empty = not getattr(table, f"{field}Length")()
    return np.zeros(0, np.int64) if is_empty else getattr(table, f"{field}AsNumpy")()


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="backslashreplace")


def _at(items: Sequence[Item], index: int) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to item {index} of {len(items)}")
    return items[index]


def _in_union(kind: str, stored: Any) -> Any:
    table = getattr(tflite, kind)()
    table.Init(stored.Bytes, stored.Pos)
    return table


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """The accessors of a table, by the names that the schema has for its fields."""
    accessors = (name for name in vars(getattr(tflite, kind)) if not _NOT_FIELDS.fullmatch(name))
    return {re.sub(r"\B(?=[A-Z])", "_", name).lower(): name for name in accessors}


def _options(operator: Any) -> dict[str, Any]:
    """A table that is left out reads as zeros."""
    options: dict[str, Any] = defaultdict(int, custom=_numbers(operator, "CustomOptions").tobytes())
    kind = _names(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
    if kind != "NONE" and (stored := operator.BuiltinOptions()):
        table = _in_union(kind, stored)
        for key, name in _fields(kind).items():
            is_vector = hasattr(table, f"{name}Length")
            options[key] = _numbers(table, name).tolist() if is_vector else getattr(table, name)()
    return options


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = _names(tflite.BuiltinOperator).get(number, f"builtin {number}")
    return f"custom {_text(code.CustomCode())!r}" if name == "CUSTOM" else name


def _quantisation(stored: Any, rank: int) -> Quantisation | None:
    if not stored or not _numbers(stored, "Scale").any():
        return None
    scale, zero = _numbers(stored, "Scale"), _numbers(stored, "ZeroPoint")
    # Converters have written the filters' axis for a bias too.
    axis = _at(range(rank), stored.QuantizedDimension()) if scale.size > 1 < rank else rank - 1
    shape = (-1, *[1] * (rank - 1 - axis)) if scale.size > 1 else ()
    return Quantisation(scale.reshape(shape), np.resize(zero, scale.size).reshape(shape))


def _sparse_places(sparsity: Any, shape: Sequence[int]) -> np.ndarray:
    """Where each stored element belongs in the flattened tensor."""
    order, blocked = (_numbers(sparsity, name).tolist() for name in ("TraversalOrder", "BlockMap"))
    paths = np.zeros((1, 0), np.int64)
    levels = _tables(sparsity, "DimMetadata")
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            counts = np.full(len(paths), level.DenseSize())
            if len(paths) * level.DenseSize() > math.prod(shape):
                raise ValueError("a sparse tensor has more elements than its shape")
            steps = np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            kinds = _names(tflite.SparseIndexVector)
            bounds, steps = (
                _numbers(_in_union(kinds[kind], stored), "Values").astype(np.int64)
                for kind, stored in (
                    (level.ArraySegmentsType(), level.ArraySegments()),
                    (level.ArrayIndicesType(), level.ArrayIndices()),
                )
            )
            counts = np.diff(bounds)
            if counts.sum() != len(steps) or (counts < 0).any():
                raise ValueError("a sparse tensor's segments do not match its indices")
        paths = np.column_stack([np.repeat(paths, counts, axis=0), steps])
    positions = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for number, axis in enumerate(blocked, len(shape)):
        at = order.index(number)
        positions[axis] = positions[axis] * levels[at].DenseSize() + paths[:, at]
    return np.ravel_multi_index(positions, shape)


def _densified(values: np.ndarray, places: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    dense = np.zeros(shape, values.dtype)
    dense.flat[places] = values
    return dense


class _Reader:
    def __init__(self, contents: memoryview) -> None:
        self._contents, self._model = contents, tflite.Model.GetRootAs(contents, 0)
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema has version {version}, not {_SCHEMA_VERSION}")
        self._buffers = _tables(self._model, "Buffers")
        self._kinds = list(map(_kind, _tables(self._model, "OperatorCodes")))

    def read(self) -> TfliteFile:
        subgraphs = list(map(self._subgraph, _tables(self._model, "Subgraphs")))
        for operation in itertools.chain(*(subgraph.operations for subgraph in subgraphs)):
            for number in operation.subgraph_numbers:
                _at(subgraphs, number)
        signatures = {}
        for stored in _tables(self._model, "SignatureDefs"):
            subgraph = _at(subgraphs, stored.SubgraphIndex())
            inputs, outputs = (
                {
                    _text(m.Name()): _at(subgraph.tensors, m.TensorIndex())
                    for m in _tables(stored, f)
                }
                for f in ("Inputs", "Outputs")
            )
            signatures[_text(stored.SignatureKey())] = Signature(subgraph, inputs, outputs)
        if not signatures:
            main = _at(subgraphs, 0)
            inputs, outputs = ({x.name: x for x in side} for side in (main.inputs, main.outputs))
            signatures[""] = Signature(main, inputs, outputs)
        description = _text(self._model.Description())
        return TfliteFile(
            subgraphs, signatures, {"description": description} if description else {}
        )

    def _subgraph(self, stored: Any) -> Subgraph:
        by_name: dict[str, Tensor] = {}
        for number, table in enumerate(_tables(stored, "Tensors")):
            name = _text(table.Name())
            while not name or name in by_name:
                name += f"#{number}"
            by_name[name] = self._tensor(table, name)
        tensors = list(by_name.values())

        def listed(table: Any, field: str) -> list[Tensor]:
            return [_at(tensors, index) for index in _numbers(table, field).tolist()]

        operations = []
        for number, table in enumerate(_tables(stored, "Operators")):
            reads, outputs = _numbers(table, "Inputs").tolist(), listed(table, "Outputs")
            inputs = [None if index == -1 else _at(tensors, index) for index in reads]
            kind, name = _at(self._kinds, table.OpcodeIndex()), f"#{number}"
            name = outputs[0].name if outputs else name
            operations.append(Operation(kind, name, inputs, outputs, _options(table)))
        return Subgraph(tensors, listed(stored, "Inputs"), listed(stored, "Outputs"), operations)

    def _tensor(self, stored: Any, name: str) -> Tensor:
        shape = _numbers(stored, "Shape").tolist()
        axes = tuple(
            n if n >= 0 else None for n in _numbers(stored, "ShapeSignature").tolist() or shape
        )
        type_name = _names(tflite.TensorType).get(stored.Type(), f"number {stored.Type()}")
        if not _NUMPY_TYPES.fullmatch(type_name):
            return Tensor(name, type_name, axes, None, None, False)
        dtype = np.dtype(type_name.lower())
        read: Callable[[], np.ndarray] | None = None
        values = np.frombuffer(self._bytes(stored.Buffer()), dtype)
        if sparsity := stored.Sparsity():
            check_fits(math.prod(shape) * np.dtype(np.int64).itemsize * (2 * len(shape) + 1))
            places = _sparse_places(sparsity, shape)
            read = functools.partial(_densified, values.reshape(places.shape), places, shape)
        elif values.size or 0 in shape:
            read = values.reshape(shape).view
        quantisation = (
            _quantisation(stored.Quantization(), len(shape)) if dtype.kind in "iu" else None
        )
        return Tensor(name, dtype, axes, quantisation, read, stored.IsVariable())

    def _bytes(self, number: int) -> Any:
        if number == 0:
            return b""
        buffer = _at(self._buffers, number)
        # In a model of over 2 GB, the data follows the flatbuffer.
        if buffer.Offset() > 1:
            return np.frombuffer(self._contents, np.uint8, buffer.Size(), buffer.Offset())
        return _numbers(buffer, "Data")
