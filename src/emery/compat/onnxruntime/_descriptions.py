"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from dataclasses import dataclass

import numpy as np

from emery.base.locks import import_lock

Axis = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """The name, type and shape of an input or output."""

    name: str
    type: str
    shape: list[Axis]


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


def element_text(code: int) -> str:
    # Imported late, as above, since a session of a cached model needs no protobuf.
    with import_lock:
        from emery.formats.onnx.schema import onnx
    return onnx.TensorProto.DataType.Name(code).lower()
