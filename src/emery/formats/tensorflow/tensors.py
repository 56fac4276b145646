"""TensorFlow's dtypes, shapes and `TensorProto`s."""

import math
from typing import Any

import numpy as np

from emery.base import dtypes
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.tensorflow.schema import DataType

_REFERENCE_OFFSET = 100  # The code of a reference type (DT_FLOAT_REF) is its dtype's plus this.
# Each dtype's short name, and the typed field of a `TensorProto` that holds its elements.
_TYPES = {
    "DT_FLOAT": ("f32", "float_val"),
    "DT_DOUBLE": ("f64", "double_val"),
    "DT_HALF": ("f16", "half_val"),
    "DT_BFLOAT16": ("bf16", "half_val"),
    **{f"DT_INT{bits}": (f"i{bits}", "int_val") for bits in (8, 16, 32)},
    **{f"DT_UINT{bits}": (f"u{bits}", "int_val") for bits in (8, 16)},
    "DT_INT64": ("i64", "int64_val"),
    "DT_UINT32": ("u32", "uint32_val"),
    "DT_UINT64": ("u64", "uint64_val"),
    "DT_BOOL": ("bool", "bool_val"),
    "DT_STRING": ("object", "string_val"),
}


class UnsupportedDtype(str):
    """The name of a TensorFlow dtype that Emery lacks. It is an error only where it is used."""


def _type_name(code: int) -> str:
    base = code % _REFERENCE_OFFSET
    return DataType.Name(base) if base in DataType.values() else f"number {code}"


def element_type(code: int) -> np.dtype | UnsupportedDtype:
    name = _type_name(code)
    return dtypes.dtype_named(_TYPES[name][0]) if name in _TYPES else UnsupportedDtype(name)


def require_supported(dtype: np.dtype | UnsupportedDtype) -> np.dtype:
    if isinstance(dtype, UnsupportedDtype):
        raise UnsupportedOperatorError(f"tensors of type {dtype} are not supported")
    return dtype


def axes_of(shape: Any) -> tuple[int | None, ...] | None:
    """Convert a `TensorShapeProto`. None means an unknown rank or an unknown axis."""
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def _sizes(shape: Any) -> list[int]:
    sizes = [axis.size for axis in shape.dim]
    if min(sizes, default=0) < 0:
        raise ModelError(f"it has the shape {sizes}")
    return sizes


def from_bytes(contents: bytes | memoryview, code: int, shape: Any) -> np.ndarray:
    """View raw bytes as a tensor of the dtype `code`."""
    dtype, sizes = require_supported(element_type(code)), _sizes(shape)
    if dtype.hasobject:
        raise UnsupportedOperatorError("packed strings are not supported")
    if len(contents) != (needed := math.prod(sizes) * dtype.itemsize):
        raise ModelError(f"it holds {len(contents)} bytes, but its shape needs {needed}")
    return np.frombuffer(contents, dtype).reshape(sizes)


def unpacked_bytes(tensor: Any) -> int:
    """Return a tensor's size in memory, however few elements its `TensorProto` lists."""
    dtype = element_type(tensor.dtype)
    if isinstance(dtype, UnsupportedDtype):
        return 0
    return math.prod(axis.size for axis in tensor.tensor_shape.dim) * dtype.itemsize


def read_tensor(tensor: Any, payload: memoryview | None) -> np.ndarray:
    """Convert a `TensorProto`. If its typed field is too short, the last element is repeated.

    `payload` is its `tensor_content`, if that was left in the file.
    """
    if contents := payload or tensor.tensor_content:
        return from_bytes(contents, tensor.dtype, tensor.tensor_shape)
    dtype, sizes = require_supported(element_type(tensor.dtype)), _sizes(tensor.tensor_shape)
    entries, count = getattr(tensor, _TYPES[_type_name(tensor.dtype)][1]), math.prod(sizes)
    if len(entries) > count:
        raise ModelError(f"it holds {len(entries)} elements, but its shape needs {count}")
    if dtype.hasobject:
        values = np.array(
            [item.decode(errors="surrogateescape") for item in entries] or [""], dtype
        )
    elif dtype in dtypes.HALF_FLOATS:
        values = np.array(entries or [0], dtypes.U16).view(dtype)
    else:
        values = np.array(entries or [0], dtype)
    return np.pad(values, (0, max(count - len(values), 0)), "edge")[:count].reshape(sizes)
