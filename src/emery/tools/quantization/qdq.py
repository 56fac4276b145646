"""Write a model with QuantizeLinear and DequantizeLinear around the chosen layers."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, version_converter

from emery.base.dtypes import F32, I8, I32
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.tools.quantization.calibration import ActivationQParams
from emery.tools.quantization.editing import (
    EditableModel,
    GraphAdditions,
    raise_ir_version,
    remove_unused_constants,
)
from emery.tools.quantization.sites import Layer, Site

# The first opset whose DequantizeLinear has an axis, and the IR version that it came with.
_MIN_OPSET, _MIN_IR_VERSION = 13, 7
# Half of the largest bias that passes/quantization/qdq.py puts in an i32 accumulator.
_MAX_BIAS = 2**29
_MIN_SCALE = 1e-18  # For an output channel whose weights are all zero.


def prepare_for_qdq(original: EditableModel) -> tuple[EditableModel, bool]:
    """Return the model in an opset that has per-channel scales.

    Also return whether its opset had to be upgraded, which can rename tensors.
    """
    proto = original.proto
    opset = max(
        (item.version for item in proto.opset_import if item.domain in ("", "ai.onnx")),
        default=_MIN_OPSET,
    )
    if is_upgraded := opset < _MIN_OPSET:
        try:
            proto = version_converter.convert_version(proto, _MIN_OPSET)
        except Exception as error:  # The converter's C++ raises several kinds.
            raise ModelError(
                f"cannot bring the model from opset {opset} to {_MIN_OPSET}: {error}"
            ) from None
    model = original.copy(proto)
    del model.proto.graph.value_info[:]  # The shapes that a file declares may not hold.
    raise_ir_version(model.proto, _MIN_IR_VERSION, original.proto.ir_version)
    return model, is_upgraded


class QdqScheme:
    """Activations in u8 and weights in i8, for the sites that calibration gave qparams.

    Attributes:
        savings: an estimate of what quantizing each site saves.
        conversions: for each node that has been added to quantize or dequantize a site's input,
            by its name, that site.
    """

    def __init__(self, model: EditableModel, qparams: Mapping[Site, ActivationQParams]) -> None:
        if not qparams:
            raise UnsupportedOperatorError(
                "the model has no Conv, Gemm or MatMul with constant f32 weights to quantize"
            )
        self.model, self._qparams = model, qparams
        self.savings = {site: found.work for site, found in qparams.items()}
        self.conversions: dict[str, Site] = {}

    def apply(self, sites: Sequence[Site]) -> EditableModel:
        """Return a copy of the model with these sites in QDQ form, and unused weights removed."""
        result = self.model.copy()
        graph, added = result.proto.graph, GraphAdditions(result)
        dequantized: dict[Site, str] = {}
        layers = {layer.position[0]: (site, layer) for site in sites for layer in site.layers}
        conv_inputs = {site.tensor: site for site in sites if site.is_conv}

        def dequantize(site: Site) -> str:
            if site not in dequantized:
                first = len(added.nodes)
                dequantized[site] = _add_qdq_pair(added, site.tensor, self._qparams[site])
                self.conversions |= {node.name: site for node in added.nodes[first:]}
            return dequantized[site]

        for position, node in enumerate(graph.node):
            if position in layers:
                site, layer = layers[position]
                x = dequantize(site)
                operands = [x, *_add_quantized_weights(added, layer, self._qparams[site])]
                node.input[: len(operands)] = operands
            elif node.op_type == "Add":
                # A residual reads the quantized tensor too, so the float one need not be stored.
                node.input[:] = [
                    dequantize(conv_inputs[name]) if name in conv_inputs else name
                    for name in node.input
                ]
            added.nodes.append(node)
        contents = GraphProto(node=added.nodes)
        del graph.node[:]
        graph.MergeFrom(contents)
        remove_unused_constants(graph)
        return result


def _add_qdq_pair(added: GraphAdditions, tensor: str, qparams: ActivationQParams) -> str:
    """Add an activation's smoothing and QDQ pair, and return the dequantized tensor's name."""
    x = tensor
    if qparams.smoothing is not None:
        x = added.node("Mul", tensor, x, 1 / qparams.smoothing)
    parameters = [added.tensor(tensor, item) for item in (qparams.scale, qparams.zero_point)]
    quantized = added.node("QuantizeLinear", tensor, x, *parameters)
    return added.node("DequantizeLinear", tensor, quantized, *parameters)


def _add_quantized_weights(
    added: GraphAdditions, layer: Layer, qparams: ActivationQParams
) -> list[str]:
    """Add a layer's i8 weights and any i32 bias, and return their dequantized tensors' names."""
    weights = layer.weights
    if qparams.smoothing is not None:
        weights = weights * np.expand_dims(qparams.smoothing, layer.axis)
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != layer.axis)
    scales = np.maximum(np.abs(weights).max(other_axes) / 127, _MIN_SCALE)
    if layer.bias is not None:
        # An output channel with tiny weights needs a larger scale, or its bias overflows.
        scales = np.maximum(scales, np.abs(layer.bias) / qparams.scale / _MAX_BIAS)
    scales = scales.astype(F32)

    def add_constant(values: np.ndarray, dtype: np.dtype, scales: np.ndarray, axis: int) -> str:
        parts = np.rint(values).astype(dtype), scales, np.zeros(len(scales), dtype)
        return added.node("DequantizeLinear", layer.name, *parts, axis=axis)

    operands = [add_constant(weights / np.expand_dims(scales, other_axes), I8, scales, layer.axis)]
    if layer.bias is not None:
        operands.append(
            add_constant(layer.bias / (scales * qparams.scale), I32, scales * qparams.scale, 0)
        )
    return operands
