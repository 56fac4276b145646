"""Find what can be quantized in an ONNX model."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper, version_converter

from emery.base.dtypes import F32
from emery.base.errors import ModelError
from emery.formats.locating import ModelSource
from emery.formats.onnx_weights import load_onnx_with_weights

# The first opset whose DequantizeLinear has an axis, and the IR version that it came with.
_MIN_OPSET, _MIN_IR_VERSION = 13, 7
_MIN_WEIGHTS = 256  # A layer with fewer stays in float.


class Layer(NamedTuple):
    """A Conv, Gemm or MatMul with constant weights, whose output channels run along `axis`.

    `position` is the node's index in the graph, and `weights` have the file's layout.
    """

    position: int
    name: str
    weights: np.ndarray
    axis: int
    bias: np.ndarray | None


@dataclass(eq=False)
class Site:
    """An activation and the layers that consume it. They are quantized together or not at all."""

    tensor: str
    is_conv: bool
    layers: list[Layer] = field(default_factory=list)


def read_for_quantization(source: ModelSource) -> tuple[onnx.ModelProto, bool]:
    """Read a model with its weights embedded, in an opset that has per-channel scales.

    Also return whether its opset had to be upgraded, which can rename tensors.
    """
    model = load_onnx_with_weights(source, "quantizing")
    lists_weights = model.ir_version < 4  # Before IR version 4, weights had to be inputs too.
    opset = max(
        (item.version for item in model.opset_import if item.domain in ("", "ai.onnx")),
        default=_MIN_OPSET,
    )
    if is_upgraded := opset < _MIN_OPSET:
        try:
            model = version_converter.convert_version(model, _MIN_OPSET)
        except Exception as error:  # The converter's C++ raises several kinds.
            raise ModelError(
                f"cannot bring the model from opset {opset} to {_MIN_OPSET}: {error}"
            ) from None
    del model.graph.value_info[:]  # The shapes that a file declares may not hold.
    if lists_weights:
        drop_inputs(model.graph, {tensor.name for tensor in model.graph.initializer})
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    return model, is_upgraded


def drop_inputs(graph: onnx.GraphProto, names: Container[str]) -> None:
    kept = [item for item in graph.input if item.name not in names]
    del graph.input[:]
    graph.input.extend(kept)


def find_sites(graph: onnx.GraphProto) -> list[Site]:
    """Group the quantizable layers by their input activation, in the graph's order."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {
        n.output[0]: a.t
        for n in graph.node
        if n.op_type == "Constant"
        for a in n.attribute
        if a.name == "value"
    }

    def constant(name: str) -> np.ndarray | None:
        array = numpy_helper.to_array(tensors[name]) if name in tensors else None
        return (
            array if array is not None and array.dtype == F32 and np.isfinite(array).all() else None
        )

    sites: dict[tuple[str, bool], Site] = {}
    for position, node in enumerate(graph.node):
        if node.domain in ("", "ai.onnx") and node.op_type in ("Conv", "Gemm", "MatMul"):
            key = node.input[0], node.op_type == "Conv"
            if node.input[0] not in tensors and (layer := _as_layer(position, node, constant)):
                sites.setdefault(key, Site(*key)).layers.append(layer)
    return list(sites.values())


def _as_layer(
    position: int, node: onnx.NodeProto, constant: Callable[[str], np.ndarray | None]
) -> Layer | None:
    """Describe a node as a layer, or return None if it is unsupported or has too few weights."""
    attributes = {item.name: item.i for item in node.attribute}
    weights = constant(node.input[1])
    if weights is None or weights.size < _MIN_WEIGHTS or attributes.get("transA"):
        return None
    is_conv = node.op_type == "Conv"
    if not is_conv and weights.ndim != 2:
        return None
    bias = constant(node.input[2]) if is_conv and len(node.input) > 2 else None
    return Layer(
        position,
        node.name or node.output[0],
        weights,
        0 if is_conv or attributes.get("transB") else 1,
        bias,
    )
