"""Find what can be quantized in an ONNX model."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx

from emery.base.dtypes import F32, dtype_named
from emery.base.large_arrays import chunks
from emery.formats.onnx.tensors import element_code
from emery.tools.quantization.editing import (
    CONSTANT_OPERATORS,
    EditableModel,
    bodies_of,
    is_standard,
)

_MIN_WEIGHTS = 256  # A layer with fewer stays in float.
_FLOAT_TYPES = {element_code(dtype): dtype for dtype in map(dtype_named, ("f32", "f16", "bf16"))}

# A node's index in the main graph; then, for each subgraph around it, that one's and the node's.
Position = tuple[int, ...]


class Layer(NamedTuple):
    """A Conv, Gemm or MatMul with constant weights, whose output channels run along `axis`.

    `weights` have the layout in which the node reads them, and `dtype` is the one it computes in.
    Layers whose weights are the same stored tensor have the same `storage`.
    """

    position: Position
    name: str
    input: str
    weights: np.ndarray
    axis: int
    bias: np.ndarray | None
    dtype: np.dtype
    storage: tuple[Position, str]
    is_conv: bool


@dataclass(eq=False)
class Site:
    """A tensor and the layers that consume it. They are quantized together or not at all."""

    tensor: str
    is_conv: bool
    layers: list[Layer] = field(default_factory=list)


class _Constant(NamedTuple):
    """A stored tensor of floats, and what the nodes on the way to a layer do to it."""

    tensor: onnx.TensorProto
    storage: tuple[Position, str]
    dtype: np.dtype
    is_transposed: bool = False


def activation_sites(model: EditableModel) -> list[Site]:
    """Group the main graph's f32 layers by their input, in the graph's order."""
    sites: dict[tuple[str, bool], Site] = {}
    for layer in _find_layers(model, model.proto.graph, (), {}):
        if len(layer.position) == 1 and layer.dtype == layer.weights.dtype == F32:
            key = layer.input, layer.is_conv
            sites.setdefault(key, Site(*key)).layers.append(layer)
    return list(sites.values())


def weight_sites(model: EditableModel) -> list[Site]:
    """Group the Gemms and MatMuls of all graphs by their matrix of weights."""
    sites: dict[object, Site] = {}
    for layer in _find_layers(model, model.proto.graph, (), {}):
        if not layer.is_conv:
            # The strides tell whether the layers read the stored tensor in the same direction.
            key = layer.storage, layer.weights.strides[layer.axis], layer.dtype
            sites.setdefault(key, Site(layer.storage[1], is_conv=False)).layers.append(layer)
    return list(sites.values())


def _find_layers(
    model: EditableModel,
    graph: onnx.GraphProto,
    place: Position,
    outer: Mapping[str, _Constant | None],
) -> Iterator[Layer]:
    own = dict.fromkeys([item.name for item in graph.input], None) | {
        tensor.name: _stored(tensor, place, tensor.name) for tensor in graph.initializer
    }
    constants = ChainMap(own, dict(outer))
    for index, node in enumerate(graph.node):
        if is_standard(node, "Conv", "Gemm", "MatMul") and len(node.input) > 1 and node.output:
            yield from filter(None, [_as_layer(model, (*place, index), node, constants)])
        for number, body in enumerate(bodies_of(node)):
            yield from _find_layers(model, body, (*place, index, number), constants)
        own |= dict.fromkeys(node.output, _constant_result(node, place, constants))


def _stored(tensor: onnx.TensorProto, place: Position, name: str) -> _Constant | None:
    dtype = _FLOAT_TYPES.get(tensor.data_type)
    return None if dtype is None else _Constant(tensor, (place, name), dtype)


def _constant_result(
    node: onnx.NodeProto, place: Position, constants: Mapping[str, _Constant | None]
) -> _Constant | None:
    """Follow weights through the nodes that exporters leave before a layer, as for tied weights."""
    if not is_standard(node, *CONSTANT_OPERATORS) or not node.output:
        return None
    attributes = {item.name: item for item in node.attribute}
    if "value" in attributes:
        return _stored(attributes["value"].t, place, node.output[0])
    if not node.input or not (source := constants.get(node.input[0])):
        return None
    if node.op_type == "Cast":
        dtype = _FLOAT_TYPES.get(attributes["to"].i) if "to" in attributes else None
        return None if dtype is None else source._replace(dtype=dtype)
    if node.op_type == "Transpose":
        swaps = "perm" not in attributes or attributes["perm"].ints == [1, 0]
        is_transposed = source.is_transposed != swaps
        return (
            source._replace(is_transposed=is_transposed) if len(source.tensor.dims) == 2 else None
        )
    return source


def _as_layer(
    model: EditableModel,
    position: Position,
    node: onnx.NodeProto,
    constants: Mapping[str, _Constant | None],
) -> Layer | None:
    """Describe a node as a layer, or return None if it is unsupported or has too few weights."""
    attributes = {item.name: item.i for item in node.attribute}
    is_conv = node.op_type == "Conv"
    x, matrix, bias = (constants.get(name) for name in [*node.input, ""][:3])
    # Only a Gemm of before opset 7 has `broadcast`.
    if x or not matrix or attributes.get("transA") or "broadcast" in attributes:
        return None
    weights = _finite_array(model, matrix)
    if weights is None or weights.size < _MIN_WEIGHTS or not (is_conv or weights.ndim == 2):
        return None
    return Layer(
        position,
        node.name or node.output[0],
        node.input[0],
        weights,
        0 if is_conv or attributes.get("transB") else 1,
        _finite_array(model, bias) if is_conv and bias else None,
        matrix.dtype,
        matrix.storage,
        is_conv,
    )


def _finite_array(model: EditableModel, constant: _Constant) -> np.ndarray | None:
    array = model.array(constant.tensor)
    if not all(np.isfinite(array[index]).all() for index in chunks(array)):
        return None
    return array.T if constant.is_transposed else array
