"""Write a model with QuantizeLinear and DequantizeLinear around the chosen layers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from emery.base.dtypes import F32, I8, I32
from emery.tools.quantization.calibration import Steps
from emery.tools.quantization.sites import Layer, Site, drop_inputs

_LARGEST_BIAS = 2**29
_LEAST_SCALE = 1e-18


class _Additions:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self._taken = {*_names_in(graph), *(node.name for node in graph.node)}

    def _name(self, stem: str) -> str:
        name = next(n for at in itertools.count() if (n := f"{stem}_{at}") not in self._taken)
        self._taken.add(name)
        return name

    def node(self, kind: str, stem: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name is stored."""
        names = [item if isinstance(item, str) else self.tensor(stem, item) for item in inputs]
        result = self._name(f"{stem}_{kind}")
        self.nodes.append(helper.make_node(kind, names, [result], result, **attributes))
        return result

    def tensor(self, stem: str, array: Any) -> str:
        self.tensors.append(numpy_helper.from_array(np.asarray(array), self._name(stem)))
        return self.tensors[-1].name


def quantized_model(model: onnx.ModelProto, chosen: Mapping[Site, Steps]) -> onnx.ModelProto:
    result, added = onnx.ModelProto(), _Additions(model.graph)
    result.CopyFrom(model)
    graph, rounded = result.graph, dict[Site, str]()
    layers = {layer.position: (site, layer) for site in chosen for layer in site.layers}
    images = {site.tensor: site for site in chosen if site.is_image}

    def levels_of(site: Site) -> str:
        if site not in rounded:
            rounded[site] = _through_levels(added, site.tensor, chosen[site])
        return rounded[site]

    for position, node in enumerate(graph.node):
        if position in layers:
            site, layer = layers[position]
            operands = [levels_of(site), *_stored_operands(added, layer, chosen[site])]
            node.input[: len(operands)] = operands
        elif (
            node.op_type == "Add"
        ):  # A residual reads the levels too, so that only they are stored.
            node.input[:] = [
                levels_of(images[name]) if name in images else name for name in node.input
            ]
        added.nodes.append(node)
    read = {name for node in added.nodes for name in _read_by(node)} | {
        x.name for x in graph.output
    }
    nodes = [node for node in added.nodes if node.op_type != "Constant" or node.output[0] in read]
    tensors = [tensor for tensor in (*graph.initializer, *added.tensors) if tensor.name in read]
    drop_inputs(graph, {tensor.name for tensor in graph.initializer} - read)
    whole = onnx.GraphProto(node=nodes, initializer=tensors)
    del graph.node[:], graph.initializer[:]
    graph.MergeFrom(whole)
    return result


def _through_levels(added: _Additions, tensor: str, steps: Steps) -> str:
    x = (
        tensor
        if steps.smoothing is None
        else added.node("Mul", tensor, tensor, 1 / steps.smoothing)
    )
    parameters = [added.tensor(tensor, item) for item in (steps.scale, steps.zero)]
    return added.node(
        "DequantizeLinear",
        tensor,
        added.node("QuantizeLinear", tensor, x, *parameters),
        *parameters,
    )


def _stored_operands(added: _Additions, layer: Layer, steps: Steps) -> list[str]:
    weights = layer.weights
    if steps.smoothing is not None:
        weights = weights * np.expand_dims(steps.smoothing, layer.axis)
    others = tuple(axis for axis in range(weights.ndim) if axis != layer.axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, _LEAST_SCALE)
    if layer.bias is not None:  # A filter of tiny weights needs coarser steps, for its bias to fit.
        scales = np.maximum(scales, np.abs(layer.bias) / steps.scale / _LARGEST_BIAS)
    scales = scales.astype(F32)

    def stored(levels: np.ndarray, dtype: np.dtype, scales: np.ndarray, axis: int) -> str:
        parts = np.rint(levels).astype(dtype), scales, np.zeros(len(scales), dtype)
        return added.node("DequantizeLinear", layer.name, *parts, axis=axis)

    operands = [stored(weights / np.expand_dims(scales, others), I8, scales, layer.axis)]
    if layer.bias is not None:
        operands.append(stored(layer.bias / (scales * steps.scale), I32, scales * steps.scale, 0))
    return operands


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (item.g for item in node.attribute if item.HasField("g"))


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for body in _bodies(node):
        yield from _names_in(body)


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (
        item.name for items in (graph.input, graph.output, graph.initializer) for item in items
    )
    for node in graph.node:
        yield from (*node.output, *_read_by(node))
