"""Write one node of the IR as NNEF operations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from emery.base.dtypes import BOOL, F32, INTEGERS, integer_range, short_name
from emery.base.errors import UnsupportedOperatorError
from emery.formats.nnef.elementwise import NNEF_NAMES
from emery.formats.nnef.writing.text import GraphText, nnef_type_name
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ops.checks import require_static, resolve_axis
from emery.ops.movement import axis_slices, pad_amounts, permutation
from emery.ops.reduction import reduced_axes
from emery.ops.windows import sliding_window

_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
}
_MAX_PADDING_VALUE = 1e15  # The value is written as a literal, and NNEF has none for infinity.


def write_node(text: GraphText, node: Node) -> str:
    """Write a node, and return its result's identifier.

    The message of an UnsupportedOperatorError is a phrase to follow the operator's name.
    """
    name, x = node.op.name, next(iter(node.operands), None)
    if (
        x is None
        or node.new_symbols
        or any(value.boxed for value in (*node.operands, *node.outputs))
    ):
        raise UnsupportedOperatorError("with sizes that depend on data" if node.new_symbols else "")
    if node.output.size == 0:
        raise UnsupportedOperatorError("with an empty result")
    nnef_type_name(node.output.dtype)  # Raises for a dtype that NNEF lacks.
    if Trait.RESHAPE in node.op.traits:
        return text.tensor(x, node.output.shape)
    if name in _MOVEMENT:
        return _MOVEMENT[name](text, node, x)
    if name not in _ARITHMETIC:
        raise UnsupportedOperatorError("")
    allowed = BOOL if name in ("And", "Or", "Not") else F32
    # Where takes any dtypes, and a reduction's other operand is its axes.
    checked = [] if name == "Where" else [x] if name in _REDUCTIONS else node.operands
    for value in checked:
        if value.dtype != allowed:
            raise UnsupportedOperatorError(f"on {short_name(value.dtype)}")
    return _ARITHMETIC[name](text, node, x)


def _require_constant(parameters: Any) -> Any:
    if parameters is None:
        raise UnsupportedOperatorError("with parameters that depend on data")
    return parameters


def _elementwise(text: GraphText, node: Node, _: Value) -> str:
    return text.call(
        NNEF_NAMES[node.op.name],
        *(text.tensor_with_rank(v, node.output.rank) for v in node.operands),
    )


def _reduce(text: GraphText, node: Node, x: Value) -> str:
    if node.attributes.get("select_last_index"):
        raise UnsupportedOperatorError("of the last index")
    if "axis" in node.attributes:
        axes = [resolve_axis(node.attributes["axis"], x.rank)]
    else:
        axes = sorted(
            _require_constant(
                reduced_axes(x, node.optional_input(1), node.attributes["noop_with_empty_axes"])
            )
        )
    result = text.call(f"{_REDUCTIONS[node.op.name]}_reduce", text.tensor(x), axes=axes)
    return result if node.output.rank == x.rank else text.reshape(result, x.rank, node.output.shape)


def _softmax(text: GraphText, node: Node, x: Value) -> str:
    return text.call(
        "softmax", text.tensor(x), axes=[resolve_axis(node.attributes["axis"], x.rank)]
    )


def _matmul(text: GraphText, node: Node, a: Value) -> str:
    b = node.operands[1]
    rank = max(a.rank, b.rank, 2)
    b_shape = b.shape if b.rank > 1 else (*b.shape, 1)
    result = text.call(
        "matmul",
        text.tensor_with_rank(a, rank),
        text.tensor(b, (1,) * (rank - len(b_shape)) + b_shape),
    )
    return result if node.output.rank == rank else text.reshape(result, rank, node.output.shape)


def _convolution(text: GraphText, node: Node, x: Value) -> str:
    weights, *bias = node.operands[1:]
    attributes: Any = node.attributes | {"kernel_shape": weights.shape[2:]}
    window = sliding_window(x.shape[2:], **attributes)
    return text.call(
        "conv",
        text.tensor(x),
        text.tensor(weights),
        *(text.tensor_with_rank(value, 2) for value in bias),
        border="constant",
        padding=list(zip(window.pads_before, window.pads_after, strict=True)),
        stride=list(window.strides),
        dilation=list(window.dilations),
        groups=node.attributes["group"],
    )


def _pool(text: GraphText, node: Node, x: Value) -> str:
    window, source = sliding_window(x.shape[2:], **node.attributes), text.tensor(x)
    declared = [(0, 0), (0, 0), *zip(window.pads_before, window.pads_after, strict=True)]
    padding = []
    for axis, (before, after) in enumerate(declared[2:]):
        extent = (
            (window.output_shape[axis] - 1) * window.strides[axis]
            + (window.kernel_shape[axis] - 1) * window.dilations[axis]
            + 1
        )
        # `ceil_mode` needs extra padding, which never counts in an average.
        extra = max(require_static(extent - before - window.input_shape[axis] - after), 0)
        padding.append(
            (0, extra) if node.attributes.get("count_include_pad") else (before, after + extra)
        )
    if node.attributes.get("count_include_pad") and window.is_padded:
        source = text.call("pad", source, padding=declared)
    return text.call(
        "max_pool" if node.op.name == "MaxPool" else "avg_pool",
        source,
        size=[1, 1, *window.kernel_shape],
        border="ignore",
        padding=[(0, 0), (0, 0), *padding],
        stride=[1, 1, *window.strides],
        dilation=[1, 1, *window.dilations],
    )


def _transpose(text: GraphText, node: Node, x: Value) -> str:
    return text.call(
        "transpose", text.tensor(x), axes=list(permutation(node.attributes["perm"], x.rank))
    )


def _concatenate(text: GraphText, node: Node, x: Value) -> str:
    parts = [text.tensor(value) for value in node.operands if value.size != 0]
    return text.call("concat", parts, axis=resolve_axis(node.attributes["axis"], x.rank))


def _slice(text: GraphText, node: Node, x: Value) -> str:
    result = text.tensor(x)
    for axis, (start, step, length) in enumerate(_require_constant(axis_slices(node.inputs))):
        last = start + step * (length - 1)
        if step == 1 and length != x.shape[axis]:
            result = text.call("slice", result, axes=[axis], begin=[start], end=[last + 1])
        elif step != 1:
            # A backward slice's end is made negative, since -1 would mean the last position.
            end = last + 1 if step > 0 else last - 1 - x.shape[axis]
            result = text.call(
                "slice", result, axes=[axis], begin=[start], end=[end], stride=[step]
            )
    return result


def _pad(text: GraphText, node: Node, x: Value) -> str:
    pads = _require_constant(pad_amounts(x, node.operands[1], node.optional_input(3)))
    fill = node.optional_input(2)
    value = float(_require_constant(fill.scalar)) if fill else 0.0
    result = text.tensor(x)
    if (
        node.attributes["mode"] != "constant"
        or not abs(value) < _MAX_PADDING_VALUE
        or x.dtype != F32
    ):
        raise UnsupportedOperatorError("of this kind")
    for axis, (before, after) in enumerate(pads):
        if min(before, after) < 0:
            span: Any = {"begin": [max(-before, 0)], "end": [x.shape[axis] + min(after, 0)]}
            result = text.call("slice", result, axes=[axis], **span)
    added = [(max(before, 0), max(after, 0)) for before, after in pads]
    return text.call("pad", result, padding=added, value=value) if any(map(any, added)) else result


def _tile(text: GraphText, node: Node, x: Value) -> str:
    return text.call("tile", text.tensor(x), repeats=_require_constant(node.operands[1].sizes))


def _gather(text: GraphText, node: Node, x: Value) -> str:
    axis, indices = resolve_axis(node.attributes["axis"], x.rank), node.operands[1]
    if indices.array is not None:
        non_negative = np.where(indices.array < 0, indices.array + x.shape[axis], indices.array)
        indices = Value(indices.name, indices.dtype, indices.shape, non_negative)
    return text.call("gather", text.tensor(x), text.tensor(indices), axis=axis)


def _cast(text: GraphText, node: Node, x: Value) -> str:
    """Write a cast, unless it needs an integer width or a rounding, which NNEF does not specify."""
    old, new = x.dtype, node.output.dtype
    if old in INTEGERS and new in INTEGERS:
        (low, high), (new_low, new_high) = integer_range(old), integer_range(new)
        if new.itemsize < 4 and not new_low <= low <= high <= new_high:
            raise UnsupportedOperatorError(f"to {short_name(new)}")
    elif new in INTEGERS and old != BOOL:
        raise UnsupportedOperatorError(f"from {short_name(old)} to {short_name(new)}")
    type_name = nnef_type_name(new)
    return (
        text.tensor(x)
        if type_name == nnef_type_name(old)
        else text.call("cast", text.tensor(x), type_name=type_name)
    )


Writer = Callable[[GraphText, Node, Value], str]
_ARITHMETIC: dict[str, Writer] = {
    **dict.fromkeys(NNEF_NAMES, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Softmax": _softmax,
    "MatMul": _matmul,
    "Conv": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
}
_MOVEMENT: dict[str, Writer] = {
    "Transpose": _transpose,
    "Concat": _concatenate,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Gather": _gather,
    "Cast": _cast,
}
