"""Opset adapters: convert each version of an ONNX operator to the one form that the IR has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emery.base.dim import product
from emery.base.dtypes import F32, I64, OBJECT
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import element_type
from emery.formats.onnx.undefined_forms import REDUCTIONS, apply_operator, drop_empty_attributes
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from emery.ops.checks import resolve_axis
from emery.ops.normalization import inverse_root_mean_square, layer_statistics, to_stash_type
from emery.ops.scan import scan_opset8
from emery.ops.terms import Term


@dataclass
class OnnxNode:
    """A node that is being converted. Whatever an adapter leaves in `attributes` goes to the IR."""

    builder: GraphBuilder
    op_type: str
    opset: int
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs_used: list[bool]

    def emit(self, op_type: str | None = None) -> list[Value]:
        """Add the node to the IR, as `op_type` if that is given, and return its results."""
        op = OPERATORS[op_type or self.op_type]
        for name, default in op.dtype_attributes.items():
            if type(code := self.attributes.get(name)) is int:
                self.attributes[name] = element_type(code) if code else default
        if "result_count" in op.signature.parameters:  # Skip the trailing outputs that are unused.
            self.attributes["result_count"] = max(np.flatnonzero(self.outputs_used), default=0) + 1
        if "outputs_used" in op.signature.parameters:
            self.attributes["outputs_used"] = self.outputs_used
        return apply_operator(self.builder, op.name, self.inputs, self.attributes)

    def drop(self, *names: str) -> None:
        """Discard attributes that have no effect on inference."""
        for name in names:
            self.attributes.pop(name, None)

    def attribute_to_input(self, name: str, position: int, dtype: np.dtype = I64) -> None:
        """Move an attribute to the input that replaces it in later opsets. Both are accepted."""
        if name in self.attributes:
            self.inputs += [None] * (position + 1 - len(self.inputs))
            if self.inputs[position] is not None:
                raise ModelError(f"{name!r} is given both as an attribute and as an input")
            self.inputs[position] = self.builder.constant(self.attributes.pop(name), dtype)

    def operand(self, position: int) -> Value:
        if position >= len(self.inputs) or self.inputs[position] is None:
            raise ModelError(f"input {position} is missing")
        return self.inputs[position]

    def graph(self, name: str) -> Any:
        if not callable(self.attributes.get(name)):
            raise ModelError(f"the attribute {name!r} must be a graph")
        return self.attributes[name]

    def uses_output(self, position: int) -> bool:
        return any(self.outputs_used[position : position + 1])


# An adapter either edits the node and returns None, or builds the results itself.
Adapter = Callable[[OnnxNode], list[Value] | None]
ADAPTERS: dict[str, Adapter] = {}


def is_supported(op_type: str) -> bool:
    if op_type in ADAPTERS:
        return True
    operator = OPERATORS.get(op_type)
    return bool(operator and Trait.INTERNAL not in operator.traits)


def convert(node: OnnxNode) -> list[Value]:
    """Add a node to the IR, through its operator's adapter if there is one."""
    if node.opset < 6:
        node.drop("consumed_inputs")
    drop_empty_attributes(node.op_type, node.attributes)
    results = ADAPTERS[node.op_type](node) if node.op_type in ADAPTERS else None
    return results or node.emit()


def _adapts(*op_types: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(op_types, adapter))
        return adapter

    return register


_CONSTANT_DTYPES: dict[str, np.dtype | None] = {
    "value": None,
    "sparse_value": None,
    **dict.fromkeys(("value_float", "value_floats"), F32),
    **dict.fromkeys(("value_int", "value_ints"), I64),
    **dict.fromkeys(("value_string", "value_strings"), OBJECT),
}


@_adapts("Constant")
def _constant(node: OnnxNode) -> list[Value]:
    if len(node.attributes) != 1:
        raise ModelError("it must have exactly one attribute")
    ((name, elements),) = node.attributes.items()
    if name not in _CONSTANT_DTYPES:
        raise UnsupportedOperatorError(f"the attribute {name!r} is not supported")
    if _CONSTANT_DTYPES[name] is None and not isinstance(elements, np.ndarray):
        raise ModelError("its value is not a tensor")
    return [node.builder.constant(elements, _CONSTANT_DTYPES[name])]


@_adapts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> list[Value]:
    fill = np.asarray(node.attributes.pop("value", F32.type(0))).reshape(())
    node.inputs.insert(0, node.builder.constant(fill))
    return node.emit("Expand")


@_adapts("Cast")
def _cast(node: OnnxNode) -> None:
    if node.opset < 6 and isinstance(name := node.attributes.get("to"), str):
        node.attributes["to"] = onnx.TensorProto.DataType.Value(name.upper())


@_adapts("Dropout")
def _dropout(node: OnnxNode) -> list[Value]:
    node.drop("ratio", "is_test")
    result, mask = node.emit()
    return [result, mask if node.opset >= 10 else node.builder.cast(mask, result.dtype)]


@_adapts("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor")
def _broadcast_from_axis(node: OnnxNode) -> None:
    if node.opset < 7 and node.attributes.pop("broadcast", 0) and "axis" in node.attributes:
        _align_second_input(node, node.attributes.pop("axis"))


@_adapts("PRelu")
def _slope_per_channel(node: OnnxNode) -> None:
    if node.opset < 7 and node.operand(1).rank == 1 < node.operand(0).rank:
        _align_second_input(node, 1)


def _align_second_input(node: OnnxNode, axis: int) -> None:
    """Apply legacy broadcasting: the second input's axes match the first's from `axis` on."""
    first, second = node.operand(0), node.operand(1)
    trailing = first.rank - resolve_axis(axis, first.rank) - second.rank
    node.inputs[1] = node.builder.reshape(second, (*second.shape, *[1] * trailing))


@_adapts("Gemm")
def _gemm(node: OnnxNode) -> None:
    if node.opset < 7:
        node.drop("broadcast")


@_adapts("Clip")
def _clip(node: OnnxNode) -> None:
    node.attribute_to_input("min", 1, node.operand(0).dtype)
    node.attribute_to_input("max", 2, node.operand(0).dtype)


@_adapts("Pad")
def _pad(node: OnnxNode) -> None:
    node.attribute_to_input("pads", 1)
    node.attribute_to_input("paddings", 1)
    node.attribute_to_input("value", 2, node.operand(0).dtype)


@_adapts("Slice")
def _slice(node: OnnxNode) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), 1):
        node.attribute_to_input(name, position)


@_adapts("Reshape")
def _reshape(node: OnnxNode) -> None:
    node.attribute_to_input("shape", 1)


@_adapts("Concat")
def _concat(node: OnnxNode) -> None:
    if node.opset < 4:
        node.attributes.setdefault("axis", 1)


@_adapts("Split")
def _split(node: OnnxNode) -> None:
    node.attribute_to_input("split", 1)
    count = len(node.outputs_used)
    if node.attributes.setdefault("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {node.attributes['num_outputs']}, but it has {count}")


@_adapts("Squeeze", "Unsqueeze", *REDUCTIONS)
def _axes_as_input(node: OnnxNode) -> None:
    node.attribute_to_input("axes", 1)


@_adapts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: OnnxNode) -> list[Value] | None:
    if node.opset >= 13:
        return None
    # Until opset 13, the axes from `axis` on were flattened into one.
    x = node.operand(0)
    axis = resolve_axis(node.attributes.pop("axis", 1), x.rank)
    if axis == x.rank - 1:
        return None
    node.inputs[0] = node.builder.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return [node.builder.reshape(node.emit()[0], x.shape)]


@_adapts("MaxPool")
def _max_pool(node: OnnxNode) -> list[Value]:
    storage_order = node.attributes.pop("storage_order", 0)
    results = node.emit()
    if node.uses_output(1):
        node.attributes = OPERATORS["MaxPool"].bind(node.inputs, node.attributes)
        node.attributes["storage_order"] = storage_order
        return [*results, *node.emit("MaxPoolIndices")]
    return results


@_adapts("BatchNormalization")
def _batch_normalization(node: OnnxNode) -> list[Value] | None:
    node.drop("is_test")
    build, x = node.builder, node.operand(0)
    momentum = node.attributes.pop("momentum", 0.9)
    # Until opset 14, a node is in training mode if its statistics outputs are used.
    is_training = node.attributes.pop(
        "training_mode", node.opset < 14 and any(node.outputs_used[1:])
    )
    # MXNet wrote `spatial=0` beside statistics for each channel.
    fits_channels = x.rank > 1 and (
        x.shape[1] == node.operand(1).size or not isinstance(x.shape[1], int)
    )
    is_per_channel = fits_channels and node.operand(1).rank == 1
    if not (node.attributes.pop("spatial", 1) or is_per_channel) or x.rank == 1:
        # Each position has its own statistics, so treat each as a channel.
        node.inputs = [
            build.op("Flatten", x),
            *(build.op("Reshape", v, [-1]) for v in node.inputs[1:]),
        ]
    statistics = []
    if is_training:
        batch = to_stash_type(build, node.operand(0))
        axes = [0, *range(2, batch.value.rank)]
        mean = batch.op("ReduceMean", axes)
        variance = ((batch - mean) * (batch - mean)).op("ReduceMean", axes)
        for position, observed in ((3, mean), (4, variance)):
            running = Term(build, node.operand(position))
            observed = observed.reshape(*running.shape).cast(running.value.dtype)
            statistics.append((running * momentum + observed * (1 - momentum)).value)
            node.inputs[position] = observed.value
    (result,) = node.emit()
    result = result if result.shape == x.shape else build.reshape(result, x.shape)
    return [result, *statistics, *node.inputs[3:]] if is_training else [result]


@_adapts("LayerNormalization")
def _layer_normalization(node: OnnxNode) -> list[Value]:
    dtype = element_type(node.attributes.pop("stash_type", 1))
    x, scale = Term(node.builder, node.operand(0)), node.operand(1)
    if scale.dtype != x.value.dtype:  # onnxruntime's own form, whose result has the scale's dtype.
        node.inputs = [value and to_stash_type(node.builder, value).value for value in node.inputs]
    results = [node.builder.cast(node.emit()[0], scale.dtype)]
    if not any(node.outputs_used[1:]):
        return results
    axis, epsilon = node.attributes.get("axis", -1), node.attributes.get("epsilon", 1e-5)
    return [*results, *layer_statistics(x.cast(dtype), axis, epsilon)]


@_adapts("SimplifiedLayerNormalization")
def _simplified_layer_normalization(node: OnnxNode) -> list[Value]:
    """Adapt onnxruntime's name for RMSNormalization, which it puts in the default domain."""
    results = node.emit("RMSNormalization")
    dtype = node.attributes.get("stash_type", F32)
    x = to_stash_type(node.builder, node.operand(0))
    axis, epsilon = node.attributes.get("axis", -1), node.attributes.get("epsilon", 1e-5)
    return [*results, inverse_root_mean_square(x, axis, epsilon).cast(dtype).value]


@_adapts("GroupNormalization")
def _group_normalization(node: OnnxNode) -> None:
    if node.opset < 21 and node.operand(0).rank > 1:  # Scale and bias were per group.
        channels = node.operand(0).shape[1]
        for position in (1, 2):
            column = Term(node.builder, node.operand(position)).op("Unsqueeze", [1])
            per_channel = column.op("Expand", [channels // column.shape[0]])
            node.inputs[position] = per_channel.reshape(channels).value


@_adapts("Upsample", "Resize")
def _resize(node: OnnxNode) -> list[Value] | None:
    if node.op_type == "Resize" and node.opset > 10:
        return None
    if "height_scale" in node.attributes:
        scales = (node.attributes.pop(f"{axis}_scale") for axis in ("height", "width"))
        node.attributes["scales"] = (1, 1, *scales)
    node.attribute_to_input("scales", 1, F32)
    node.inputs.insert(1, None)  # Later opsets have `roi` before `scales`.
    mode = str(node.attributes.get("mode", "nearest")).removeprefix("bi")  # As in "bilinear".
    node.attributes |= {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    node.attributes["nearest_mode"] = "simple"
    return node.emit("Resize")


@_adapts("Scatter")
def _scatter(node: OnnxNode) -> list[Value]:
    return node.emit("ScatterElements")


@_adapts("TopK")
def _top_k(node: OnnxNode) -> None:
    node.attribute_to_input("k", 1)


@_adapts("RoiAlign")
def _roi_align(node: OnnxNode) -> None:
    if node.opset < 16:
        node.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


@_adapts("DFT")
def _dft(node: OnnxNode) -> None:
    if node.opset < 20:
        node.attributes.setdefault("axis", 1)
        node.attribute_to_input("axis", 2)


@_adapts("HammingWindow")
def _hamming_window(node: OnnxNode) -> None:
    if node.opset < 29:
        node.attributes |= {"alpha": 25 / 46, "beta": 21 / 46}


@_adapts("RNN", "GRU", "LSTM")
def _recurrent(node: OnnxNode) -> None:
    if node.opset < 7:
        node.drop("output_sequence")


@_adapts("Loop")
def _loop(node: OnnxNode) -> None:
    """Adapt a body that declares its iteration number or condition as a one-element vector."""
    body = node.graph("body")

    def adapted_body(build: GraphBuilder, arguments: Sequence[Value]) -> list[Value]:
        pairs = zip(arguments[:2], body.declarations, strict=False)
        first = [build.reshape(x, [1]) if len(item.axes or ()) == 1 else x for x, item in pairs]
        return body(build, [*first, *arguments[len(first) :]])

    node.attributes["body"] = adapted_body


@_adapts("Scan")
def _scan(node: OnnxNode) -> list[Value] | None:
    if node.opset >= 9:
        return None
    node.attributes["scan_input_directions"] = node.attributes.pop("directions", None)
    inputs = [node.operand(position) for position in range(1, max(len(node.inputs), 2))]
    return scan_opset8(node.builder, node.inputs[0], inputs, **node.attributes)
