"""Read a TFLite tensor: its type, its data and its quantization."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tflite

from emery.base.bit_packing import unpack_fields
from emery.base.dtypes import INTEGERS, SUB_BYTE_INTEGERS, U8, bit_width, dtype_named
from emery.base.errors import LimitError
from emery.base.types import MAX_RANK
from emery.formats.tflite.flatbuffer import (
    FlatbufferReader,
    checked_index,
    enum_names,
    has_elements,
    integer_field,
    vector,
)
from emery.formats.tflite.graphs import QuantizationParameters, TfliteTensor
from emery.formats.tflite.sparse import densify, sparse_indices
from emery.formats.unpacking import UnpackBudget

# These are from a newer schema than the `tflite` package's.
_TYPE_NAMES = enum_names(tflite.TensorType) | dict(
    enumerate(("INT2", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2"), 19)
)
_BLOCKWISE = 2  # Of `QuantizationDetails`.
_EXTERNAL_BUFFER_SLOT = 10  # Of `Tensor`.
_BLOCK_SHAPE_SLOT = 3  # Of `BlockwiseQuantization`.

_DTYPE_NAMES = {
    **{f"INT{bits}": f"i{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"FLOAT{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"COMPLEX{bits}": f"c{bits}" for bits in (64, 128)},
    "BFLOAT16": "bf16",
    "BOOL": "bool",
}


class _Unsupported(Exception):
    """Says what is not supported about a tensor. That is an error only if the tensor is used."""


def _unpack(packed: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """Give each element of a sub-byte type a byte of its own."""
    fields = unpack_fields(packed, bit_width(dtype), math.prod(shape))
    return fields.view(dtype).reshape(shape)


class TensorReader:
    """Reads the `Tensor` tables of one model."""

    def __init__(self, reader: FlatbufferReader, model: Any, contents: memoryview) -> None:
        self._reader, self._contents = reader, contents
        self._buffers = reader.tables(model, "Buffers")
        self._budget = UnpackBudget("the model's sparse tensors and variables", len(contents))

    def read(self, table: Any, name: str, siblings: Sequence[Any]) -> TfliteTensor:
        """Read a tensor. Its quantization may refer to `siblings`, its subgraph's tensors."""
        shape = self._reader.numbers(table, "Shape").tolist()
        signature = self._reader.numbers(table, "ShapeSignature").tolist() or shape
        if (rank := max(len(shape), len(signature))) > MAX_RANK:
            raise LimitError(f"{name!r} has {rank} axes; the limit is {MAX_RANK}")
        axes = tuple(size if size >= 0 else None for size in signature)
        type_name = _TYPE_NAMES.get(table.Type(), f"number {table.Type()}")
        if type_name not in _DTYPE_NAMES:
            return TfliteTensor(name, type_name, axes, None, None, False)
        dtype = dtype_named(_DTYPE_NAMES[type_name])
        if table.IsVariable():
            self._budget.add(math.prod(filter(None, axes)) * dtype.itemsize)
        try:
            read = self._data(table, dtype, shape)
            is_integer = dtype in INTEGERS | SUB_BYTE_INTEGERS
            qparams = self._quantization(table, shape, siblings) if is_integer else None
            if not read and (dtype in SUB_BYTE_INTEGERS or (qparams and qparams.block_size)):
                raise _Unsupported("in a form that only a constant may have")
        except _Unsupported as reason:
            return TfliteTensor(name, f"{type_name}, {reason}", axes, None, None, False)
        return TfliteTensor(name, dtype, axes, qparams, read, table.IsVariable())

    def _data(
        self, table: Any, dtype: np.dtype, shape: Sequence[int]
    ) -> Callable[[], np.ndarray] | None:
        """Return a function that reads a constant. Data of the wrong size raises at once."""
        if integer_field(table._tab, _EXTERNAL_BUFFER_SLOT):
            raise _Unsupported("with its data in another file")
        values = np.frombuffer(self._buffer(table.Buffer()), dtype)
        if sparsity := table.Sparsity():
            self._budget.add(math.prod(shape) * dtype.itemsize)
            indices = sparse_indices(self._reader, sparsity, shape)
            return functools.partial(densify, values.reshape(indices.shape), indices, shape)
        if not values.size and 0 not in shape:
            return None
        if dtype not in SUB_BYTE_INTEGERS:
            return values.reshape(shape).view
        if min(shape, default=0) < 0 or values.size != -(-math.prod(shape) * bit_width(dtype) // 8):
            raise ValueError(f"{values.size} bytes do not fit a tensor of shape {shape}")
        return functools.partial(_unpack, values.view(U8), dtype, shape)

    def _buffer(self, number: int) -> Any:
        if number == 0:  # The schema reserves this buffer for tensors without data.
            return b""
        buffer = checked_index(self._buffers, number)
        # In a model of over 2 GB, the data follows the flatbuffer.
        if buffer.Offset() > 1:
            return np.frombuffer(self._contents, U8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data")

    def _quantization(
        self, tensor: Any, shape: Sequence[int], siblings: Sequence[Any]
    ) -> QuantizationParameters | None:
        """Read a tensor's qparams, shaped to broadcast over it. Return None if it has no scale."""
        if not (table := tensor.Quantization()):
            return None
        if table.DetailsType() == _BLOCKWISE:
            return self._block_quantization(table.Details(), shape, siblings)
        if table.DetailsType():
            raise _Unsupported("with custom or multi-axis quantization")
        if not (scale := self._reader.numbers(table, "Scale")).any():
            return None
        zero_point, rank = self._reader.numbers(table, "ZeroPoint"), len(shape)
        # Some converters give a bias the weights' `quantized_dimension`, so ignore it at rank 1.
        axis = (
            checked_index(range(rank), table.QuantizedDimension())
            if scale.size > 1 < rank
            else rank - 1
        )
        broadcast = (-1, *[1] * (rank - 1 - axis)) if scale.size > 1 else ()
        return QuantizationParameters(
            scale.reshape(broadcast), np.resize(zero_point, scale.size).reshape(broadcast)
        )

    def _block_quantization(
        self, details: Any, shape: Sequence[int], siblings: Sequence[Any]
    ) -> QuantizationParameters:
        scales, zero_points, block_size = (integer_field(details, slot) for slot in range(3))
        if has_elements(details, _BLOCK_SHAPE_SLOT) or block_size < 1 or shape[-1] % block_size:
            raise _Unsupported("with blocks that are not equal parts of its rows")
        blocks = (*shape[:-1], shape[-1] // block_size)

        def per_block(index: int) -> np.ndarray:
            table = checked_index(siblings, index)
            dtype = dtype_named(_DTYPE_NAMES[_TYPE_NAMES[table.Type()]])
            if dtype in SUB_BYTE_INTEGERS or not (read := self._data(table, dtype, blocks)):
                raise _Unsupported("with scales or zero points that are packed or not constant")
            return read()

        offsets = np.broadcast_to(0, blocks) if zero_points < 0 else per_block(zero_points)
        return QuantizationParameters(per_block(scales), offsets, block_size)
