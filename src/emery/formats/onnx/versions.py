"""Opset history: turn each version of an ONNX operator into the IR's one form of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.base.dim import product
from emery.base.dtypes import BOOL, F32, I64, OBJECT
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.onnx.tensors import element_type
from emery.ir.builder import Builder, blame
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from emery.ops.checks import resolve_axis


@dataclass
class OnnxNode:
    """A node as its file has it. Whatever an adapter leaves in `attributes` goes to the IR."""

    builder: Builder
    op_type: str
    name: str
    opset: int
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs_used: list[bool]

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"

    def emit(self, op_type: str | None = None) -> list[Value]:
        return self.builder.node(op_type or self.op_type, self.inputs, self.attributes).outputs

    def drop(self, *names: str) -> None:
        """Discard attributes that have no effect on inference."""
        for name in names:
            self.attributes.pop(name, None)

    def to_input(self, name: str, position: int, dtype: np.dtype = I64) -> None:
        """Move an attribute to the input that later opsets have in its place. Either works."""
        if name in self.attributes:
            self.inputs += [None] * (position + 1 - len(self.inputs))
            if self.inputs[position] is not None:
                raise ModelError(f"{name!r} is given both as an attribute and as an input")
            self.inputs[position] = self.builder.constant(self.attributes.pop(name), dtype)

    def operand(self, position: int) -> Value:
        if position >= len(self.inputs) or self.inputs[position] is None:
            raise ModelError(f"input {position} is missing")
        return self.inputs[position]

    def uses_output(self, position: int) -> bool:
        return any(self.outputs_used[position : position + 1])


# An adapter either edits the node and returns None, or builds the results itself.
Adapter = Callable[[OnnxNode], list[Value] | None]
_ADAPTERS: dict[str, Adapter] = {}


def is_supported(op_type: str) -> bool:
    operator = OPERATORS.get(op_type)
    return op_type in _ADAPTERS or bool(operator and Trait.INTERNAL not in operator.traits)


def convert(node: OnnxNode) -> list[Value]:
    if node.opset < 6:
        node.drop("consumed_inputs")
    with blame(node):
        results = _ADAPTERS[node.op_type](node) if node.op_type in _ADAPTERS else None
        results = results or node.emit()
        if any(node.outputs_used[len(results) :]):
            raise UnsupportedOperatorError(f"only its first {len(results)} outputs are supported")
    return results


def _adapts(*op_types: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        _ADAPTERS.update(dict.fromkeys(op_types, adapter))
        return adapter

    return register


@_adapts("Constant")
def _constant(node: OnnxNode) -> list[Value]:
    dtypes: dict[str, np.dtype | None] = {"value": None, "value_float": F32, "value_floats": F32}
    dtypes |= {"value_int": I64, "value_ints": I64, "value_string": OBJECT, "value_strings": OBJECT}
    if len(node.attributes) != 1:
        raise ModelError("it must have exactly one attribute")
    ((name, elements),) = node.attributes.items()
    if name not in dtypes:
        raise UnsupportedOperatorError(f"the attribute {name!r} is not supported")
    if name == "value" and not isinstance(elements, np.ndarray):
        raise ModelError("its value is not a tensor")
    return [node.builder.constant(elements, dtypes[name])]


@_adapts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> list[Value]:
    fill = np.asarray(node.attributes.pop("value", np.float32(0))).reshape(())
    node.inputs.insert(0, node.builder.constant(fill))
    return node.emit("Expand")


@_adapts("Cast", "CastLike")
def _cast(node: OnnxNode) -> list[Value]:
    node.drop("saturate", "round_mode")  # They concern only the 8-bit floats.
    if node.op_type == "CastLike":
        node.inputs, node.attributes["to"] = [node.operand(0)], node.operand(1).dtype
    elif isinstance(node.attributes.get("to"), int):
        node.attributes["to"] = element_type(node.attributes["to"])
    return node.emit("Cast")


@_adapts("Dropout")
def _dropout(node: OnnxNode) -> list[Value]:
    node.drop("ratio", "seed", "is_test")
    x, training = node.operand(0), node.inputs[2] if len(node.inputs) > 2 else None
    if training and training.scalar != 0:
        raise UnsupportedOperatorError("training mode is not supported")
    node.inputs = [x]
    results = node.emit("Identity")
    if node.uses_output(1):
        kept = node.builder.constant(1, BOOL if node.opset >= 10 else x.dtype)
        return [*results, node.builder.op("Expand", kept, node.builder.sizes(x.shape))]
    return results


@_adapts("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor")
def _broadcast_from_axis(node: OnnxNode) -> None:
    if node.opset < 7 and node.attributes.pop("broadcast", 0) and "axis" in node.attributes:
        _align_second_input(node, node.attributes.pop("axis"))


@_adapts("PRelu")
def _slope_per_channel(node: OnnxNode) -> None:
    if node.opset < 7 and node.operand(1).rank == 1 < node.operand(0).rank:
        _align_second_input(node, 1)


def _align_second_input(node: OnnxNode, axis: int) -> None:
    first, second = node.operand(0), node.operand(1)
    trailing = first.rank - resolve_axis(axis, first.rank) - second.rank
    node.inputs[1] = node.builder.reshape(second, (*second.shape, *[1] * trailing))


@_adapts("Gemm")
def _gemm(node: OnnxNode) -> None:
    if node.opset < 7:
        node.drop("broadcast")


@_adapts("Clip")
def _clip(node: OnnxNode) -> None:
    node.to_input("min", 1, node.operand(0).dtype)
    node.to_input("max", 2, node.operand(0).dtype)


@_adapts("Pad")
def _pad(node: OnnxNode) -> None:
    node.to_input("pads", 1)
    node.to_input("value", 2, node.operand(0).dtype)


@_adapts("Slice")
def _slice(node: OnnxNode) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        node.to_input(name, position)


@_adapts("Reshape")
def _reshape(node: OnnxNode) -> None:
    node.to_input("shape", 1)


@_adapts("Split")
def _split(node: OnnxNode) -> None:
    node.to_input("split", 1)
    count = len(node.outputs_used)
    if node.attributes.setdefault("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {node.attributes['num_outputs']}, but it has {count}")


_REDUCTIONS = [name for name, operator in OPERATORS.items() if Trait.REDUCTION in operator.traits]


@_adapts("Squeeze", "Unsqueeze", *_REDUCTIONS)
def _axes_as_input(node: OnnxNode) -> None:
    node.to_input("axes", 1)


@_adapts("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> list[Value] | None:
    if node.opset >= 13:
        return None
    # Until opset 13, everything from `axis` on was one vector.
    x = node.operand(0)
    axis = resolve_axis(node.attributes.pop("axis", 1), x.rank)
    if axis == x.rank - 1:
        return None
    node.inputs[0] = node.builder.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return [node.builder.reshape(node.emit()[0], x.shape)]


@_adapts("MaxPool")
def _max_pool(node: OnnxNode) -> None:
    node.drop("storage_order")  # It concerns only the indices output.


@_adapts("BatchNormalization")
def _batch_normalization(node: OnnxNode) -> None:
    node.drop("momentum", "is_test")
    if node.attributes.pop("training_mode", 0) or not node.attributes.pop("spatial", 1):
        raise UnsupportedOperatorError("training mode and spatial=0 are not supported")


@_adapts("LayerNormalization")
def _layer_normalization(node: OnnxNode) -> list[Value]:
    statistics_dtype = element_type(node.attributes.pop("stash_type", 1))
    results = node.emit()
    if not any(node.outputs_used[1:]):
        return results
    build, x = node.builder, node.operand(0)
    axes = build.sizes(range(resolve_axis(node.attributes.get("axis", -1), x.rank), x.rank))
    x = build.op("Cast", x, to=statistics_dtype)
    mean = build.op("ReduceMean", x, axes)
    centred = build.op("Sub", x, mean)
    variance = build.op("ReduceMean", build.op("Mul", centred, centred), axes)
    epsilon = build.constant(node.attributes.get("epsilon", 1e-5), statistics_dtype)
    deviation = build.op("Sqrt", build.op("Add", variance, epsilon))
    return [*results, mean, build.op("Reciprocal", deviation)]
