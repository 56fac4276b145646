"""ONNX tensors as arrays, whether stored inline, in place or in an external file."""

import math
import os
from pathlib import Path

import numpy as np

from emery.base import dtypes
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.files import MappedFiles
from emery.formats.folders import Fetch
from emery.formats.onnx.schema import onnx
from emery.formats.unpacking import Unpacking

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
# Where elements that are not raw bytes are listed, and as what. The other types use `int32_data`.
_LISTS = {
    "f32": ("float_data", "f4"),
    "c64": ("float_data", "f4"),
    "f64": ("double_data", "f8"),
    "c128": ("double_data", "f8"),
    "i64": ("int64_data", "i8"),
    "u32": ("uint64_data", "u4"),
    "u64": ("uint64_data", "u8"),
}


def element_type(code: int) -> np.dtype:
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    name = onnx.TensorProto.DataType.Name(code)
    if name not in _DTYPES:
        raise UnsupportedOperatorError(f"tensors of type {name} are not supported")
    return dtypes.dtype_named(_DTYPES[name])


def element_code(dtype: np.dtype) -> int:
    names = {short: name for name, short in _DTYPES.items()}
    return onnx.TensorProto.DataType.Value(names.get(dtypes.short_name(dtype), "STRING"))


def _listed_bytes(tensor: onnx.TensorProto, dtype: np.dtype) -> bytes:
    if listed := _LISTS.get(dtypes.short_name(dtype)):
        return np.array(getattr(tensor, listed[0]), listed[1]).tobytes()
    # The low bits hold the element, even a float's, or a byte of 2- or 4-bit ones.
    low = np.array(tensor.int32_data, np.int32).astype(f"u{dtype.itemsize}")
    return (pack_fields(low, 6) if dtypes.bit_width(dtype) == 6 else low).tobytes()


class TensorReader:
    def __init__(self, files: MappedFiles, model_path: Path | None, fetch: Fetch | None) -> None:
        self._files = files
        self._fetch = fetch
        self._dense = Unpacking("the model's sparse tensors")
        # A hub's cache links each file of a model into one folder of blobs, so both count as home.
        self._folders = (
            [model_path.parent.resolve(), model_path.resolve().parent] if model_path else []
        )

    def read(self, tensor: onnx.TensorProto, payload: memoryview | None = None) -> np.ndarray:
        with error_context(f"tensor {tensor.name!r}"):
            dtype = element_type(tensor.data_type)
            if any(size < 0 for size in tensor.dims):
                raise ModelError(f"it has the shape {list(tensor.dims)}")
            if dtype.hasobject:
                strings = [item.decode() for item in tensor.string_data]
                return np.array(strings, dtype).reshape(tuple(tensor.dims))
            count, width = math.prod(tensor.dims), dtypes.bit_width(dtype)
            needed = -(-count * width // 8)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                payload = self._external_bytes(tensor, needed)
            if payload is None:
                payload = memoryview(tensor.raw_data or _listed_bytes(tensor, dtype))
            if len(payload) != needed:
                raise ModelError(f"it holds {len(payload)} bytes, but its shape needs {needed}")
            if width < 8:
                elements = unpack_fields(np.frombuffer(payload, np.uint8), width, count).view(dtype)
            else:
                elements = np.frombuffer(payload, dtype)
            return elements.reshape(tuple(tensor.dims))

    def count_dense(self, sparse: onnx.SparseTensorProto) -> None:
        """Once for each, before any is read."""
        with error_context(f"sparse tensor {sparse.values.name!r}"):
            size = element_type(sparse.values.data_type).itemsize
            self._dense.add(math.prod(sparse.dims) * size, sparse.ByteSize())

    def read_sparse(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        """With its zeros written out."""
        values, indices, shape = self.read(sparse.values), self.read(sparse.indices), sparse.dims
        with error_context(f"sparse tensor {sparse.values.name!r}"):
            if values.ndim != 1 or indices.shape not in (values.shape, (len(values), len(shape))):
                raise ModelError(f"its {values.size} values have indices of shape {indices.shape}")
            dense = (
                np.full(shape, "", object)
                if values.dtype.hasobject
                else np.zeros(shape, values.dtype)
            )
            places = (indices.T, shape) if indices.ndim == 2 else ([indices], [dense.size])
            try:
                dense.reshape(-1)[np.ravel_multi_index(*places)] = values
            except ValueError:
                raise ModelError(f"an index lies outside its shape {list(shape)}") from None
            return dense

    def _external_bytes(self, tensor: onnx.TensorProto, needed: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        contents = self._files.read(self._locate(location))
        if offset < 0 or length < 0 or offset + length > len(contents):
            raise ModelError(
                f"its external data is bytes {offset} to {offset + length} of {location!r}, "
                f"which has only {len(contents)}"
            )
        return contents[offset : offset + length]

    def _locate(self, location: str) -> Path:
        if not self._folders:
            raise ModelError(
                f"its data is in the external file {location!r}, so load the model by its path"
            )
        beside, beside_target = (folder / location for folder in self._folders)
        if self._fetch and not self._inside_home(beside, location).exists():
            self._fetch(location)
        use_target = os.path.exists(beside_target) and not os.path.exists(beside)
        return self._inside_home(beside_target if use_target else beside, location)

    def _inside_home(self, path: Path, location: str) -> Path:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(folder) for folder in self._folders):
            raise ModelError(f"its external data {location!r} lies outside the model's folder")
        return real
