"""Read ONNX tensors as arrays, from typed fields, `raw_data` or external data."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from emery.base import dtypes
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.folders import OnnxFolder
from emery.formats.onnx.schema import onnx
from emery.formats.unpacking import UnpackBudget

_DTYPES = {
    "FLOAT": "f32",
    "DOUBLE": "f64",
    "FLOAT16": "f16",
    "BFLOAT16": "bf16",
    "BOOL": "bool",
    "STRING": "object",
    "COMPLEX64": "c64",
    "COMPLEX128": "c128",
    **{f"INT{bits}": f"i{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"FLOAT{name[1:].upper()}": name for name in dtypes.MINIFLOATS.names},
}
_EXTERNAL = onnx.TensorProto.EXTERNAL
# The typed field that holds each dtype's elements, and what to convert its entries to.
# All other dtypes use `int32_data`.
_TYPED_FIELDS = {
    "f32": ("float_data", dtypes.F32),
    "c64": ("float_data", dtypes.F32),
    "f64": ("double_data", dtypes.F64),
    "c128": ("double_data", dtypes.F64),
    "i64": ("int64_data", dtypes.I64),
    "u32": ("uint64_data", dtypes.U32),
    "u64": ("uint64_data", dtypes.U64),
}


@functools.cache
def element_type(code: int) -> np.dtype:
    """Return the dtype of a `TensorProto.DataType` code."""
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    name = onnx.TensorProto.DataType.Name(code)
    if name not in _DTYPES:
        raise UnsupportedOperatorError(f"tensors of type {name} are not supported")
    return dtypes.dtype_named(_DTYPES[name])


def element_code(dtype: np.dtype) -> int:
    """Return the `TensorProto.DataType` code of a dtype."""
    names = {short: name for name, short in _DTYPES.items()}
    return onnx.TensorProto.DataType.Value(names.get(dtypes.short_name(dtype), "STRING"))


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield each tensor of a model, be it in a graph, an attribute or a function, in order."""
    pending: list[Any] = [model]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            yield message
            continue
        for descriptor, item in reversed(message.ListFields()):
            if descriptor.message_type:
                pending += [item] if hasattr(item, "ListFields") else reversed(item)


def _typed_field_bytes(tensor: onnx.TensorProto, dtype: np.dtype) -> bytes:
    """Return the `raw_data` that is equivalent to a tensor's typed field, such as `float_data`."""
    if field := _TYPED_FIELDS.get(dtypes.short_name(dtype)):
        return np.array(getattr(tensor, field[0]), field[1]).tobytes()
    # An entry's low bits hold one element's bit pattern, or a byte of packed 2- or 4-bit elements.
    low = np.array(tensor.int32_data, dtypes.I32).astype(f"u{dtype.itemsize}")
    return (pack_fields(low, 6) if dtypes.bit_width(dtype) == 6 else low).tobytes()


class TensorReader:
    """Reads a model's tensors. External data must be inside the model's folder."""

    def __init__(self, folder: OnnxFolder) -> None:
        self._folder = folder
        self._sparse_budget = UnpackBudget("the model's sparse tensors")

    def read(self, tensor: onnx.TensorProto, payload: memoryview | None = None) -> np.ndarray:
        """Read a tensor. `payload` is its `raw_data`, if that was left in the file."""
        with error_context(f"tensor {tensor.name!r}"):
            dtype = element_type(tensor.data_type)
            shape = tensor.dims[:]
            if shape and min(shape) < 0:
                raise ModelError(f"it has the shape {shape}")
            if dtype.hasobject:
                strings = [item.decode() for item in tensor.string_data]
                return np.array(strings, dtype).reshape(shape)
            count, width = math.prod(shape), dtypes.bit_width(dtype)
            needed = -(-count * width // 8)
            if tensor.data_location == _EXTERNAL:
                payload = self._external_bytes(tensor, needed)
            if payload is None:
                payload = memoryview(tensor.raw_data or _typed_field_bytes(tensor, dtype))
            if len(payload) != needed:
                raise ModelError(f"it holds {len(payload)} bytes, but its shape needs {needed}")
            if width < 8:
                packed = np.frombuffer(payload, dtypes.U8)
                elements = unpack_fields(packed, width, count).view(dtype)
            else:
                elements = np.frombuffer(payload, dtype)
            return elements.reshape(shape)

    def count_sparse(self, sparse: onnx.SparseTensorProto) -> None:
        """Count a sparse tensor's dense size against the limit, before any tensor is read."""
        with error_context(f"sparse tensor {sparse.values.name!r}"):
            size = element_type(sparse.values.data_type).itemsize
            self._sparse_budget.add(math.prod(sparse.dims) * size, sparse.ByteSize())

    def read_sparse(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        """Return a sparse tensor as a dense array."""
        values, indices, shape = self.read(sparse.values), self.read(sparse.indices), sparse.dims
        with error_context(f"sparse tensor {sparse.values.name!r}"):
            if values.ndim != 1 or indices.shape not in (values.shape, (len(values), len(shape))):
                raise ModelError(f"its {values.size} values have indices of shape {indices.shape}")
            dense = (
                np.full(shape, "", dtypes.OBJECT)
                if values.dtype.hasobject
                else np.zeros(shape, values.dtype)
            )
            coordinates = (indices.T, shape) if indices.ndim == 2 else ([indices], [dense.size])
            try:
                dense.reshape(-1)[np.ravel_multi_index(*coordinates)] = values
            except ValueError:
                raise ModelError(f"an index is outside its shape {list(shape)}") from None
            return dense

    def _external_bytes(self, tensor: onnx.TensorProto, needed: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        contents = self._folder.read_external_data(location)
        if offset < 0 or length < 0 or offset + length > len(contents):
            raise ModelError(
                f"its external data is bytes {offset} to {offset + length} of {location!r}, "
                f"which has only {len(contents)}"
            )
        return contents[offset : offset + length]
