"""The oneDNN op for a node of an optimized graph, where one has the same meaning."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from emery.base import dim
from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.onednn._logical_tensor import MAX_NDIMS
from emery.ops.windows import sliding_window


class Translation(NamedTuple):
    kind: str
    inputs: list[Value]
    attributes: dict[str, Any]


def translate_all(nodes: Iterable[Node]) -> dict[Node, Translation]:
    """oneDNN fuses elementwise ops onto whatever it runs before them, and not always rightly.

    In 3.2 and 3.13 alike, an operand that broadcasts gives wrong results once the library has
    permuted or merged axes, and some fusions onto other ops end the process. So it is offered an
    elementwise op only alone or after a product, and only with operands of the plainest shapes.
    """
    found: dict[Node, Translation] = {}
    after_product: set[Node] = set()
    for node in nodes:
        rule = _RULES.get(node.op.name)
        if not rule or node.output.dtype != F32 or not 1 <= node.output.rank <= MAX_NDIMS:
            continue
        earlier = [value.producer for value in node.operands if value.producer in found]
        is_elementwise = Trait.ELEMENTWISE in node.op.traits
        if is_elementwise and not (after_product.issuperset(earlier) and _has_plain_operands(node)):
            continue
        if translation := rule(node):
            found[node] = translation
            if translation.kind in ("convolution", "matmul") or (is_elementwise and earlier):
                after_product.add(node)
    return found


def _has_plain_operands(node: Node) -> bool:
    """All have the result's shape, or are a stored number or bias."""
    shape = node.output.shape

    def is_plain(value: Value, position: int) -> bool:
        is_bias = node.op.name == "Add" and value.shape == shape[-1:] and _reads_a_matmul(node)
        is_number = value.size == 1 and (position > 0 or node.op.name in ("Add", "Mul"))
        return value.shape == shape or (value.is_constant and (is_number or is_bias))

    return all(map(is_plain, node.operands, itertools.count()))


def _reads_a_matmul(node: Node) -> bool:
    return any(value.producer and value.producer.op.name == "MatMul" for value in node.operands)


def _plain(kind: str, *attribute_names: str) -> Callable[[Node], Translation]:
    def rule(node: Node) -> Translation:
        attributes = {name: node.attributes[name] for name in attribute_names}
        return Translation(kind, node.operands, attributes)

    return rule


def _window(node: Node, **overrides: Any) -> dict[str, Any] | None:
    x = node.operands[0]
    window = sliding_window(x.shape[1:-1], **node.attributes | overrides)
    if window.rank > 3 or dim.symbols_of(window.pads_before + window.pads_after):
        return None
    return {
        "strides": window.strides,
        "dilations": window.dilations,
        "pads_begin": window.pads_before,
        "pads_end": window.pads_after,
        "data_format": "NXC",
    }


def _convolution(node: Node) -> Translation | None:
    taps = node.attributes["kernel_shape"] or node.operands[1].shape[2:]
    attributes = _window(node, kernel_shape=taps)
    own = {"groups": node.attributes["group"], "weights_format": "OIX"}
    return Translation("convolution", node.operands, attributes | own) if attributes else None


def _pool(node: Node) -> Translation | None:
    attributes, taps = _window(node), node.attributes["kernel_shape"]
    if not attributes or node.attributes["ceil_mode"] or max(attributes.pop("dilations")) > 1:
        return None
    # oneDNN refuses a window that can lie wholly in the padding.
    if any(
        pad >= n
        for side in ("pads_begin", "pads_end")
        for pad, n in zip(attributes[side], taps, strict=True)
    ):
        return None
    attributes["kernel"] = taps
    if node.op.name.startswith("Max"):
        return Translation("max_pool", node.operands, attributes)
    attributes["exclude_pad"] = not node.attributes["count_include_pad"]
    return Translation("avg_pool", node.operands, attributes)


def _matmul(node: Node) -> Translation | None:
    return (
        Translation("matmul", node.operands, {}) if min(v.rank for v in node.operands) > 1 else None
    )


def _clip(node: Node) -> Translation | None:
    x, limits = node.operands[0], (node.optional_input(1), node.optional_input(2))
    low, high = (
        v.scalar if v else far for v, far in zip(limits, (-math.inf, math.inf), strict=True)
    )
    if low is None or high is None or not low <= high or x.shape != node.output.shape:
        return None
    return Translation("clamp", [x], {"min": low, "max": high})


def _gelu(node: Node) -> Translation | None:
    is_exact = node.attributes["approximate"] == "none"
    return Translation("gelu", node.operands, {}) if is_exact else None


def _softmax(node: Node) -> Translation:
    kind = "softmax" if node.op.name == "Softmax" else "log_softmax"
    return Translation(kind, node.operands, {"axis": node.attributes["axis"] % node.output.rank})


def _layer_normalization(node: Node) -> Translation | None:
    x, *affine = node.operands
    is_last_axis = node.attributes["axis"] % x.rank == x.rank - 1 and 2 <= x.rank <= 5
    if not is_last_axis or [value.shape for value in affine] != [x.shape[-1:]] * 2:
        return None
    attributes = {"keep_stats": False, "begin_norm_axis": -1, "epsilon": node.attributes["epsilon"]}
    return Translation("layer_norm", node.operands, attributes)


_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_UNARY = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hard_swish"}
_UNARY |= {"Abs": "abs", "Exp": "exp", "Log": "log", "Sqrt": "sqrt", "Mish": "mish"}

_RULES: dict[str, Callable[[Node], Translation | None]] = {
    **{name: _plain(kind) for name, kind in (_BINARY | _UNARY).items()},
    "LeakyRelu": _plain("leaky_relu", "alpha"),
    "Elu": _plain("elu", "alpha"),
    "Clip": _clip,
    "Gelu": _gelu,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "LayerNormalization": _layer_normalization,
    "MatMul": _matmul,
    "ConvNHWC": _convolution,
    "MaxPoolNHWC": _pool,
    "AveragePoolNHWC": _pool,
}
