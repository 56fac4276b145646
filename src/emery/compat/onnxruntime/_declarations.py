"""Make onnxruntime's descriptions from what an ONNX file declares, and what Emery infers."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from emery.api.dims import TensorInfo
from emery.api.model import Model
from emery.compat.onnxruntime._descriptions import (
    Axis,
    ModelMetadata,
    NodeArg,
    element_text,
    tensor_text,
)
from emery.formats.onnx import OnnxSource
from emery.formats.onnx.schema import onnx

_NO_VERSION = 2**63 - 1  # What onnxruntime reports for a file that has no model version.


def describe(source: OnnxSource, model: Model) -> dict[str, Any]:
    """Describe a model for a session, as plain data that can be cached."""
    graph = source.message.graph
    inputs, overridable = (
        [_input_arg(item, kind[item.name].axes) for item in graph.input if item.name in kind]
        for kind in (source.inputs, source.optional_inputs)
    )
    names = {
        size: axis
        for item in model.inputs
        for size, axis in zip(item.shape or (), source.inputs[item.name].axes or (), strict=False)
    }
    inferred = {item.name: item for item in model.outputs}
    outputs = [_output_arg(item, inferred[item.name], names) for item in graph.output]
    unoptimized = map(_with_declared_names, outputs, graph.output)
    return {
        "inputs": list(map(astuple, inputs)),
        # Before IR version 4, files had to list every weight as an input.
        "overridable": list(map(astuple, overridable)) if source.message.ir_version >= 4 else [],
        "outputs": list(map(astuple, outputs)),
        "unoptimized outputs": list(map(astuple, unoptimized)),
        "metadata": astuple(_metadata_of(source.message)),
        "required": [item.name for item in model.inputs if item.kind != "optional"],
        "scalars": [item.name for item in model.inputs if item.shape == ()],
    }


def _metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def _type_text(declared: Any) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            pair = declared.map_type
            return f"map({element_text(pair.key_type)},{_type_text(pair.value_type)})"
    return f"tensor({element_text(declared.tensor_type.elem_type)})"


def _axes(declared: onnx.ValueInfoProto) -> list[Axis]:
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in declared.type.tensor_type.shape.dim
    ]


def _input_arg(declared: onnx.ValueInfoProto, axes: tuple[Axis, ...] | None) -> NodeArg:
    return NodeArg(declared.name, _type_text(declared.type), list(axes or ()))


def _with_declared_names(output: NodeArg, declared: onnx.ValueInfoProto) -> NodeArg:
    """Keep the file's name for each size, even if its value was inferred.

    So does onnxruntime when it does not optimize. optimum's exporter then looks for such names, to
    replace them in the file.
    """
    if len(axes := _axes(declared)) != len(output.shape):
        return output
    pairs = zip(axes, output.shape, strict=True)
    return NodeArg(output.name, output.type, [a if isinstance(a, str) else b for a, b in pairs])


def _output_arg(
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
