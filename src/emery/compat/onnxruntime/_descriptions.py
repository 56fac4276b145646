"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.api.dims import TensorInfo
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import element_code

Axis = int | str | None
_NO_VERSION = 2**63 - 1  # What onnxruntime reports for a file that has no model version.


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


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def tensor_text(dtype: np.dtype) -> str:
    """Return onnxruntime's name for a tensor type, such as "tensor(float)"."""
    return f"tensor({_element_text(element_code(dtype))})"


def _element_text(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def _type_text(declared: Any) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            pair = declared.map_type
            return f"map({_element_text(pair.key_type)},{_type_text(pair.value_type)})"
    return f"tensor({_element_text(declared.tensor_type.elem_type)})"


def _axes(declared: onnx.ValueInfoProto) -> list[Axis]:
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in declared.type.tensor_type.shape.dim
    ]


def input_arg(declared: onnx.ValueInfoProto, axes: tuple[Axis, ...] | None) -> NodeArg:
    return NodeArg(declared.name, _type_text(declared.type), list(axes or ()))


def output_arg(
    declared: onnx.ValueInfoProto, inferred: TensorInfo, names: Mapping[Any, Axis]
) -> NodeArg:
    """Describe an output from its declared and inferred types.

    `names` maps each of the inputs' sizes to the file's name for it.
    """
    axes, is_declared = _axes(declared), declared.type.WhichOneof("value") is not None
    if inferred.shape is not None:
        declared_axes = axes if len(axes) == len(inferred.shape) else [None] * len(inferred.shape)
        axes = [
            size if isinstance(size, int) else axis or names.get(size)
            for size, axis in zip(inferred.shape, declared_axes, strict=True)
        ]
    text = tensor_text(inferred.dtype)
    if inferred.kind != "tensor":
        text = _type_text(declared.type) if is_declared else f"{inferred.kind[:3]}({text})"
    return NodeArg(declared.name, text, axes)
