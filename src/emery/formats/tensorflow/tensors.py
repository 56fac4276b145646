"""TensorFlow's dtypes, shapes and stored tensors."""

import math
from typing import Any

import numpy as np

from emery.base import dtypes
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.tensorflow.schema import DataType

_REFERENCE_OFFSET = 100  # A reference to a variable has the number of its dtype, plus this.
# Each type's short name, and the field of a tensor that lists its elements.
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


class ForeignType(str):
    """The name of a type that no array has here."""


def _type_name(code: int) -> str:
    plain = code % _REFERENCE_OFFSET
    return DataType.Name(plain) if plain in DataType.values() else f"number {code}"


def element_type(code: int) -> np.dtype | ForeignType:
    name = _type_name(code)
    return dtypes.dtype_named(_TYPES[name][0]) if name in _TYPES else ForeignType(name)


def supported(dtype: np.dtype | ForeignType) -> np.dtype:
    if isinstance(dtype, ForeignType):
        raise UnsupportedOperatorError(f"tensors of type {dtype} are not supported")
    return dtype


def axes_of(shape: Any) -> tuple[int | None, ...] | None:
    """None is unknown."""
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def _sizes(shape: Any) -> list[int]:
    sizes = [axis.size for axis in shape.dim]
    if min(sizes, default=0) < 0:
        raise ModelError(f"it has the shape {sizes}")
    return sizes


def from_bytes(stored: bytes | memoryview, code: int, shape: Any) -> np.ndarray:
    dtype, sizes = supported(element_type(code)), _sizes(shape)
    if dtype.hasobject:
        raise UnsupportedOperatorError("packed strings are not supported")
    if len(stored) != (needed := math.prod(sizes) * dtype.itemsize):
        raise ModelError(f"it holds {len(stored)} bytes, but its shape needs {needed}")
    return np.require(np.frombuffer(stored, dtype).reshape(sizes), requirements="A")


def filled_bytes(tensor: Any) -> int:
    """What it takes once it is read, however few elements it lists."""
    dtype = element_type(tensor.dtype)
    if isinstance(dtype, ForeignType):
        return 0
    return math.prod(axis.size for axis in tensor.tensor_shape.dim) * dtype.itemsize


def read_tensor(tensor: Any) -> np.ndarray:
    """A list of elements may stop early, and its last then stands for the rest."""
    if stored := tensor.tensor_content:
        return from_bytes(stored, tensor.dtype, tensor.tensor_shape)
    dtype, sizes = supported(element_type(tensor.dtype)), _sizes(tensor.tensor_shape)
    listed, count = getattr(tensor, _TYPES[_type_name(tensor.dtype)][1]), math.prod(sizes)
    if len(listed) > count:
        raise ModelError(f"it holds {len(listed)} elements, but its shape needs {count}")
    if dtype.hasobject:
        given = np.array([item.decode(errors="surrogateescape") for item in listed] or [""], dtype)
    elif dtype in dtypes.HALF_FLOATS:
        given = np.array(listed or [0], np.uint16).view(dtype)
    else:
        given = np.array(listed or [0], dtype)
    return np.pad(given, (0, max(count - len(given), 0)), "edge")[:count].reshape(sizes)
