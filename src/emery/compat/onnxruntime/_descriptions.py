"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum

import numpy as np

from emery.base.locks import import_lock

Axis = int | str | None


class Enumeration(IntEnum):
    """An enumeration that prints its members' names, as onnxruntime's do."""

    __str__ = Enum.__str__


@dataclass(frozen=True, init=False, repr=False)
class NodeArg:
    """The name, type and shape of an input or output."""

    name: str
    type: str
    _axes: tuple[Axis, ...]

    def __init__(self, name: str, type: str, shape: Iterable[Axis]) -> None:
        vars(self).update(name=name, type=type, _axes=tuple(shape))

    @property
    def shape(self) -> list[Axis]:
        """A new list, since programs often fill in its symbolic sizes."""
        return list(self._axes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of an ONNX file."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def tensor_text(dtype: np.dtype) -> str:
    """Return onnxruntime's name for a tensor type, such as "tensor(float)"."""
    with import_lock:
        from emery.formats.onnx.tensors import element_code
    return f"tensor({element_text(element_code(dtype))})"


@functools.cache
def tensor_dtype(text: str) -> np.dtype:
    """Return the dtype of a tensor type that has this name in onnxruntime."""
    with import_lock:
        from emery.formats.onnx.schema import onnx
        from emery.formats.onnx.tensors import element_type
    for name, code in onnx.TensorProto.DataType.items():
        if code and text == f"tensor({name.lower()})":
            return element_type(code)
    raise ValueError(f"{text!r} is not a type of tensor")


def element_text(code: int) -> str:
    # Imported late, as above, since a session of a cached model needs no protobuf.
    with import_lock:
        from emery.formats.onnx.schema import onnx
    return onnx.TensorProto.DataType.Name(code).lower()
