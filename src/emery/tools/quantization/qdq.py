"""Write a model with QuantizeLinear and DequantizeLinear around the chosen layers."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from emery.base.dtypes import F32, I8, I32
from emery.tools.quantization.calibration import ActivationQParams
from emery.tools.quantization.sites import Layer, Site, drop_inputs

# Half of the largest bias that passes/quantization/qdq.py puts in an i32 accumulator.
_MAX_BIAS = 2**29
_MIN_SCALE = 1e-18  # For an output channel whose weights are all zero.


class _GraphAdditions:
    """The nodes and initializers of the new graph, with names that the old one does not use."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self._taken = {*_names_in(graph), *(node.name for node in graph.node)}
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def _unique_name(self, stem: str) -> str:
        name = next(n for i in self._counters[stem] if (n := f"{stem}_{i}") not in self._taken)
        self._taken.add(name)
        return name

    def node(self, op_type: str, stem: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name, which starts with `stem`.

        Inputs that are arrays become initializers.
        """
        names = [item if isinstance(item, str) else self.tensor(stem, item) for item in inputs]
        result = self._unique_name(f"{stem}_{op_type}")
        self.nodes.append(helper.make_node(op_type, names, [result], result, **attributes))
        return result

    def tensor(self, stem: str, array: Any) -> str:
        """Add an initializer, and return its name."""
        self.tensors.append(numpy_helper.from_array(np.asarray(array), self._unique_name(stem)))
        return self.tensors[-1].name


def build_qdq_model(
    model: onnx.ModelProto, chosen: Mapping[Site, ActivationQParams]
) -> onnx.ModelProto:
    """Return a copy of the model with the chosen sites in QDQ form, and unused weights removed."""
    result, added = onnx.ModelProto(), _GraphAdditions(model.graph)
    result.CopyFrom(model)
    graph = result.graph
    dequantized: dict[Site, str] = {}
    layers = {layer.position: (site, layer) for site in chosen for layer in site.layers}
    conv_inputs = {site.tensor: site for site in chosen if site.is_conv}

    def dequantize(site: Site) -> str:
        if site not in dequantized:
            dequantized[site] = _add_qdq_pair(added, site.tensor, chosen[site])
        return dequantized[site]

    for position, node in enumerate(graph.node):
        if position in layers:
            site, layer = layers[position]
            operands = [dequantize(site), *_add_quantized_weights(added, layer, chosen[site])]
            node.input[: len(operands)] = operands
        elif node.op_type == "Add":
            # A residual reads the quantized tensor too, so the float one need not be stored.
            node.input[:] = [
                dequantize(conv_inputs[name]) if name in conv_inputs else name
                for name in node.input
            ]
        added.nodes.append(node)
    used = {name for node in added.nodes for name in _names_read_by(node)}
    used |= {output.name for output in graph.output}
    nodes = [node for node in added.nodes if node.op_type != "Constant" or node.output[0] in used]
    tensors = [tensor for tensor in (*graph.initializer, *added.tensors) if tensor.name in used]
    drop_inputs(graph, {tensor.name for tensor in graph.initializer} - used)
    contents = onnx.GraphProto(node=nodes, initializer=tensors)
    del graph.node[:], graph.initializer[:]
    graph.MergeFrom(contents)
    return result


def _add_qdq_pair(added: _GraphAdditions, tensor: str, qparams: ActivationQParams) -> str:
    """Add an activation's smoothing and QDQ pair, and return the dequantized tensor's name."""
    x = tensor
    if qparams.smoothing is not None:
        x = added.node("Mul", tensor, x, 1 / qparams.smoothing)
    parameters = [added.tensor(tensor, item) for item in (qparams.scale, qparams.zero_point)]
    quantized = added.node("QuantizeLinear", tensor, x, *parameters)
    return added.node("DequantizeLinear", tensor, quantized, *parameters)


def _add_quantized_weights(
    added: _GraphAdditions, layer: Layer, qparams: ActivationQParams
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


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (item.g for item in node.attribute if item.HasField("g"))


def _names_read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that a node may read, including all that its subgraphs mention."""
    yield from node.input
    for body in _bodies(node):
        yield from _names_in(body)


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (
        item.name for items in (graph.input, graph.output, graph.initializer) for item in items
    )
    for node in graph.node:
        yield from (*node.output, *_names_read_by(node))
