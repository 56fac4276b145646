"""Find what can be quantized in an ONNX model."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper, version_converter

from emery.base.dtypes import F32
from emery.base.errors import ModelError
from emery.formats.opening import ModelSource, onnx_with_weights

_FIRST_WITH_AXES, _ITS_IR_VERSION = 13, 7  # The opset whose DequantizeLinear has an axis.
_LEAST_WEIGHTS = 256


class Layer(NamedTuple):
    """A Conv, Gemm or MatMul. `weights` are as they are stored, with the filters along `axis`."""

    position: int
    name: str
    weights: np.ndarray
    axis: int
    bias: np.ndarray | None


@dataclass(eq=False)
class Site:
    """A tensor, and the layers that multiply it. They are quantized together or not at all."""

    tensor: str
    is_image: bool
    layers: list[Layer] = field(default_factory=list)


def whole_model(source: ModelSource) -> onnx.ModelProto:
    """With all its weights inside it, and in an opset that has a scale for each filter."""
    model = onnx_with_weights(source, "quantizing")
    lists_weights = model.ir_version < 4  # As inputs, since it had to.
    opset = max(
        (item.version for item in model.opset_import if item.domain in ("", "ai.onnx")),
        default=_FIRST_WITH_AXES,
    )
    if opset < _FIRST_WITH_AXES:
        try:
            model = version_converter.convert_version(model, _FIRST_WITH_AXES)
        except Exception as error:  # The converter's C++ raises several kinds.
            raise ModelError(
                f"cannot bring the model from opset {opset} to {_FIRST_WITH_AXES}: {error}"
            ) from None
    del model.graph.value_info[:]  # The shapes that a file declares may not hold.
    if lists_weights:
        drop_inputs(model.graph, {tensor.name for tensor in model.graph.initializer})
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)
    return model


def drop_inputs(graph: onnx.GraphProto, names: Container[str]) -> None:
    kept = [item for item in graph.input if item.name not in names]
    del graph.input[:]
    graph.input.extend(kept)


def find_sites(graph: onnx.GraphProto) -> list[Site]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {
        n.output[0]: a.t
        for n in graph.node
        if n.op_type == "Constant"
        for a in n.attribute
        if a.name == "value"
    }

    def stored(name: str) -> np.ndarray | None:
        array = numpy_helper.to_array(tensors[name]) if name in tensors else None
        return (
            array if array is not None and array.dtype == F32 and np.isfinite(array).all() else None
        )

    sites: dict[tuple[str, bool], Site] = {}
    for position, node in enumerate(graph.node):
        if node.domain in ("", "ai.onnx") and node.op_type in ("Conv", "Gemm", "MatMul"):
            key = node.input[0], node.op_type == "Conv"
            if node.input[0] not in tensors and (layer := _layer(position, node, stored)):
                sites.setdefault(key, Site(*key)).layers.append(layer)
    return list(sites.values())


def _layer(
    position: int, node: onnx.NodeProto, stored: Callable[[str], np.ndarray | None]
) -> Layer | None:
    flags, weights = {item.name: item.i for item in node.attribute}, stored(node.input[1])
    if weights is None or weights.size < _LEAST_WEIGHTS or flags.get("transA"):
        return None
    is_conv = node.op_type == "Conv"
    if not is_conv and weights.ndim != 2:
        return None
    bias = stored(node.input[2]) if is_conv and len(node.input) > 2 else None
    return Layer(
        position,
        node.name or node.output[0],
        weights,
        0 if is_conv or flags.get("transB") else 1,
        bias,
    )
