"""Translate the nodes of an optimized graph to the oneDNN ops that have the same meaning."""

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
    """The kind, inputs and attributes of a oneDNN op."""

    kind: str
    inputs: list[Value]
    attributes: dict[str, Any]


def translate_all(nodes: Iterable[Node]) -> dict[Node, Translation]:
    """Translate the nodes that oneDNN can be trusted with.

    oneDNN fuses elementwise ops onto whatever it runs before them, and not always correctly. In
    both 3.2 and 3.13, an operand that broadcasts gives wrong results once the library has permuted
    or merged axes, and some fusions onto other ops crash the process. So an elementwise op is
    offered only alone or in the epilogue of a MatMul or convolution, and only with operands of the
    simplest shapes.
    """
    translations: dict[Node, Translation] = {}
    in_gemm_chain: set[Node] = set()
    for node in nodes:
        rule = _RULES.get(node.op.name)
        if not rule or node.output.dtype != F32 or not 1 <= node.output.rank <= MAX_NDIMS:
            continue
        producers = [value.producer for value in node.operands if value.producer in translations]
        is_elementwise = Trait.ELEMENTWISE in node.op.traits
        if is_elementwise and not (
            in_gemm_chain.issuperset(producers) and _has_safe_operands(node)
        ):
            continue
        if translation := rule(node):
            translations[node] = translation
            if translation.kind in ("convolution", "matmul") or (is_elementwise and producers):
                in_gemm_chain.add(node)
    return translations


def _has_safe_operands(node: Node) -> bool:
    """Whether every operand has the result's shape, or is a constant scalar or MatMul bias."""
    shape = node.output.shape

    def is_safe(value: Value, position: int) -> bool:
        is_bias = node.op.name == "Add" and value.shape == shape[-1:] and _reads_a_matmul(node)
        is_scalar = value.size == 1 and (position > 0 or node.op.name in ("Add", "Mul"))
        return value.shape == shape or (value.is_constant and (is_scalar or is_bias))

    return all(map(is_safe, node.operands, itertools.count()))


def _reads_a_matmul(node: Node) -> bool:
    return any(value.producer and value.producer.op.name == "MatMul" for value in node.operands)


def _direct_rule(kind: str, *attribute_names: str) -> Callable[[Node], Translation]:
    """A rule that passes the operands and the named attributes on unchanged."""

    def rule(node: Node) -> Translation:
        attributes = {name: node.attributes[name] for name in attribute_names}
        return Translation(kind, node.operands, attributes)

    return rule


def _window_attributes(node: Node, **overrides: Any) -> dict[str, Any] | None:
    """oneDNN's attributes for an NHWC sliding window. None for over 3 axes or symbolic pads."""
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
    kernel_shape = node.attributes["kernel_shape"] or node.operands[1].shape[2:]
    attributes = _window_attributes(node, kernel_shape=kernel_shape)
    conv_attributes = {"groups": node.attributes["group"], "weights_format": "OIX"}
    return (
        Translation("convolution", node.operands, attributes | conv_attributes)
        if attributes
        else None
    )


def _pool(node: Node) -> Translation | None:
    attributes, kernel_shape = _window_attributes(node), node.attributes["kernel_shape"]
    may_overhang = node.attributes["ceil_mode"] or node.attributes["allows_small_input"]
    if not attributes or may_overhang or max(attributes.pop("dilations")) > 1:
        return None
    # oneDNN rejects a window that can be entirely in the padding.
    if any(
        pad >= n
        for side in ("pads_begin", "pads_end")
        for pad, n in zip(attributes[side], kernel_shape, strict=True)
    ):
        return None
    attributes["kernel"] = kernel_shape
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
        v.scalar if v else default for v, default in zip(limits, (-math.inf, math.inf), strict=True)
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
    **{name: _direct_rule(kind) for name, kind in (_BINARY | _UNARY).items()},
    "LeakyRelu": _direct_rule("leaky_relu", "alpha"),
    "Elu": _direct_rule("elu", "alpha"),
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
