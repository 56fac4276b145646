"""Write a model with com.microsoft's MatMulNBits in place of the chosen layers."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from emery.base.dtypes import U8
from emery.base.errors import UnsupportedOperatorError
from emery.ops.microsoft.block_quantized import ACCURACY_LEVEL_INT8
from emery.tools.quantization.blocks import BLOCK_SIZE, Blocks, block_shapes, quantize_blocks
from emery.tools.quantization.editing import (
    EditableModel,
    GraphAdditions,
    bodies_of,
    check_names,
    raise_ir_version,
    remove_unused_constants,
)
from emery.tools.quantization.sites import Layer, Site, weight_sites

_DOMAIN = "com.microsoft"
_MIN_IR_VERSION = 4  # The first whose initializers need not be inputs.


class BlockScheme:
    """Weights in blocks of `bits`, which need no calibration.

    Unless `is_reused`, only one matrix at a time is held in its quantized form.
    """

    def __init__(self, model: EditableModel, bits: int, is_reused: bool) -> None:
        self.model, self.sites, self._bits = model, weight_sites(model), bits
        if not self.sites:
            raise UnsupportedOperatorError(
                "the model has no Gemm or MatMul with constant float weights to quantize"
            )
        self.savings = {site: float(site.layers[0].weights.size) for site in self.sites}
        self._blocks = functools.lru_cache(None if is_reused else 1)(self._quantize)

    def apply(self, sites: Sequence[Site]) -> EditableModel:
        """Return a copy of the model with these sites quantized, and unused weights removed."""
        result = self.model.copy()
        added, proto = GraphAdditions(result), result.proto
        operands = {site: self._add_operands(added, site) for site in sites}
        layers = [(layer, operands[site]) for site in sites for layer in site.layers]
        # From the last to the first, so that new nodes move none that is still to be replaced.
        for layer, names in sorted(layers, key=lambda item: item[0].position, reverse=True):
            graph, (*path, index) = proto.graph, layer.position
            for outer, body in zip(path[::2], path[1::2], strict=True):
                graph = bodies_of(graph.node[outer])[body]
            nodes = self._replacement(added, graph.node[index], layer, names)
            del graph.node[index]
            for node in reversed(nodes):
                graph.node.insert(index, node)
        remove_unused_constants(proto.graph)
        raise_ir_version(proto, _MIN_IR_VERSION, proto.ir_version)
        if all(item.domain != _DOMAIN for item in proto.opset_import):
            proto.opset_import.add(domain=_DOMAIN, version=1)
        return result

    def _quantize(self, site: Site) -> Blocks:
        return quantize_blocks(_rows(site.layers[0]), self._bits, site.layers[0].dtype)

    def _add_operands(self, added: GraphAdditions, site: Site) -> list[str]:
        def add(field: str, dtype: np.dtype, shape: tuple[int, ...]) -> str:
            stem = f"{site.tensor}_{field}"
            return added.deferred_tensor(
                stem, dtype, shape, lambda: getattr(self._blocks(site), field)
            )

        n, k = _rows(layer := site.layers[0]).shape
        return [*map(add, Blocks._fields, (U8, layer.dtype, U8), block_shapes(n, k, self._bits))]

    def _replacement(
        self, added: GraphAdditions, node: onnx.NodeProto, layer: Layer, operands: list[str]
    ) -> list[onnx.NodeProto]:
        """Return a MatMulNBits with the layer's name, and the nodes for the rest of a Gemm."""
        check_names(node.name, *node.input, *node.output)
        added.nodes = []
        (n, k), factors = _rows(layer).shape, {item.name: item.f for item in node.attribute}

        def scaled(x: str, factor: str) -> str:
            value = factors.get(factor, 1)
            return x if value == 1 else added.node("Mul", layer.name, x, layer.dtype.type(value))

        product = added.node("MatMulNBits", layer.name, layer.input, *operands, domain=_DOMAIN)
        attributes = {"K": k, "N": n, "bits": self._bits, "block_size": BLOCK_SIZE}
        # With f32 activations, a product of many rows would be slower than the float one.
        attributes["accuracy_level"] = ACCURACY_LEVEL_INT8
        added.nodes[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        added.nodes[0].name = node.name
        product = scaled(product, "alpha")
        if len(node.input) > 2 and node.input[2] and factors.get("beta", 1):
            added.node("Add", layer.name, product, scaled(node.input[2], "beta"))
        added.nodes[-1].output[0] = node.output[0]
        return added.nodes


def _rows(layer: Layer) -> np.ndarray:
    """Return the weights with a row for each output channel."""
    return layer.weights.T if layer.axis else layer.weights
