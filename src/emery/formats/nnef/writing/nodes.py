"""Write one node of the IR as NNEF's operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from emery.base.dtypes import BOOL, F32, INTEGERS, integer_range, short_name
from emery.base.errors import UnsupportedOperatorError
from emery.formats.nnef.names import BINARY, UNARY
from emery.formats.nnef.writing.text import Text, element_name
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ops.checks import resolve_axis, static
from emery.ops.movement import axis_slices, pad_amounts, permutation
from emery.ops.reduction import reduced_axes
from emery.ops.windows import sliding_window

_ELEMENTWISE = {own: name for name, own in (UNARY | BINARY).items()} | {"Where": "select"}
_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
}
_LARGEST_PADDING_VALUE = 1e15


def write_node(text: Text, node: Node) -> str:
    """The name of its result. What cannot be written is refused, with words to follow its kind."""
    name, x = node.op.name, next(iter(node.operands), None)
    if (
        x is None
        or node.new_symbols
        or any(value.boxed for value in (*node.operands, *node.outputs))
    ):
        raise UnsupportedOperatorError("with sizes that depend on data" if node.new_symbols else "")
    if node.output.size == 0:
        raise UnsupportedOperatorError("with an empty result")
    element_name(node.output.dtype)
    if Trait.RESHAPE in node.op.traits:
        return text.tensor(x, node.output.shape)
    if name in _MOVES:
        return _MOVES[name](text, node, x)
    if name not in _ARITHMETIC:
        raise UnsupportedOperatorError("")
    allowed = BOOL if name in ("And", "Or", "Not") else F32
    for value in node.operands[: 1 if name in _REDUCTIONS else None] * (name != "Where"):
        if value.dtype != allowed:
            raise UnsupportedOperatorError(f"on {short_name(value.dtype)}")
    return _ARITHMETIC[name](text, node, x)


def _fixed(settings: Any) -> Any:
    if settings is None:
        raise UnsupportedOperatorError("with settings that depend on data")
    return settings


def _elementwise(text: Text, node: Node, _: Value) -> str:
    return text.call(
        _ELEMENTWISE[node.op.name], *(text.of_rank(v, node.output.rank) for v in node.operands)
    )


def _reduce(text: Text, node: Node, x: Value) -> str:
    if node.attributes.get("select_last_index"):
        raise UnsupportedOperatorError("of the last index")
    if "axis" in node.attributes:
        axes = [resolve_axis(node.attributes["axis"], x.rank)]
    else:
        axes = sorted(
            _fixed(reduced_axes(x, node.optional_input(1), node.attributes["noop_with_empty_axes"]))
        )
    result = text.call(f"{_REDUCTIONS[node.op.name]}_reduce", text.tensor(x), axes=axes)
    return (
        result if node.output.rank == x.rank else text.reshaped(result, x.rank, node.output.shape)
    )


def _softmax(text: Text, node: Node, x: Value) -> str:
    return text.call(
        "softmax", text.tensor(x), axes=[resolve_axis(node.attributes["axis"], x.rank)]
    )


def _product(text: Text, node: Node, a: Value) -> str:
    b = node.operands[1]
    rank, columns = max(a.rank, b.rank, 2), b.shape if b.rank > 1 else (*b.shape, 1)
    result = text.call(
        "matmul", text.of_rank(a, rank), text.tensor(b, (1,) * (rank - len(columns)) + columns)
    )
    return result if node.output.rank == rank else text.reshaped(result, rank, node.output.shape)


def _convolution(text: Text, node: Node, x: Value) -> str:
    weights, *bias = node.operands[1:]
    attributes: Any = node.attributes | {"kernel_shape": weights.shape[2:]}
    window = sliding_window(x.shape[2:], **attributes)
    return text.call(
        "conv",
        text.tensor(x),
        text.tensor(weights),
        *(text.of_rank(value, 2) for value in bias),
        border="constant",
        padding=list(zip(window.pads_before, window.pads_after, strict=True)),
        stride=list(window.strides),
        dilation=list(window.dilations),
        groups=node.attributes["group"],
    )


def _pool(text: Text, node: Node, x: Value) -> str:
    window, source = sliding_window(x.shape[2:], **node.attributes), text.tensor(x)
    stated, padding = [(0, 0), (0, 0), *zip(window.pads_before, window.pads_after, strict=True)], []
    for axis, (before, after) in enumerate(stated[2:]):
        reach = (
            (window.output_shape[axis] - 1) * window.strides[axis]
            + (window.kernel_shape[axis] - 1) * window.dilations[axis]
            + 1
        )
        # Rounding the count of windows up needs more padding, which never counts in an average.
        extra = max(static(reach - before - window.input_shape[axis] - after), 0)
        padding.append(
            (0, extra) if node.attributes.get("count_include_pad") else (before, after + extra)
        )
    if node.attributes.get("count_include_pad") and window.is_padded:
        source = text.call("pad", source, padding=stated)
    return text.call(
        "max_pool" if node.op.name == "MaxPool" else "avg_pool",
        source,
        size=[1, 1, *window.kernel_shape],
        border="ignore",
        padding=[(0, 0), (0, 0), *padding],
        stride=[1, 1, *window.strides],
        dilation=[1, 1, *window.dilations],
    )


def _transpose(text: Text, node: Node, x: Value) -> str:
    return text.call(
        "transpose", text.tensor(x), axes=list(permutation(node.attributes["perm"], x.rank))
    )


def _concatenate(text: Text, node: Node, x: Value) -> str:
    parts = [text.tensor(value) for value in node.operands if value.size != 0]
    return text.call("concat", parts, axis=resolve_axis(node.attributes["axis"], x.rank))


def _slice(text: Text, node: Node, x: Value) -> str:
    result = text.tensor(x)
    for axis, (start, step, length) in enumerate(_fixed(axis_slices(node.inputs))):
        last = start + step * (length - 1)
        if step == 1 and length != x.shape[axis]:
            result = text.call("slice", result, axes=[axis], begin=[start], end=[last + 1])
        elif step != 1:
            # Going back it counts from the end, since -1 would mean the last position.
            end = last + 1 if step > 0 else last - 1 - x.shape[axis]
            result = text.call(
                "slice", result, axes=[axis], begin=[start], end=[end], stride=[step]
            )
    return result


def _pad(text: Text, node: Node, x: Value) -> str:
    margins = _fixed(pad_amounts(x, node.operands[1], node.optional_input(3)))
    fill = node.optional_input(2)
    value, result = float(_fixed(fill.scalar)) if fill else 0.0, text.tensor(x)
    if (
        node.attributes["mode"] != "constant"
        or not abs(value) < _LARGEST_PADDING_VALUE
        or x.dtype != F32
    ):
        raise UnsupportedOperatorError("of this kind")
    for axis, (before, after) in enumerate(margins):
        if min(before, after) < 0:
            span: Any = {"begin": [max(-before, 0)], "end": [x.shape[axis] + min(after, 0)]}
            result = text.call("slice", result, axes=[axis], **span)
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    return text.call("pad", result, padding=added, value=value) if any(map(any, added)) else result


def _tile(text: Text, node: Node, x: Value) -> str:
    return text.call("tile", text.tensor(x), repeats=_fixed(node.operands[1].sizes))


def _gather(text: Text, node: Node, x: Value) -> str:
    axis, indices = resolve_axis(node.attributes["axis"], x.rank), node.operands[1]
    if indices.array is not None:
        counted = np.where(indices.array < 0, indices.array + x.shape[axis], indices.array)
        indices = Value(indices.name, indices.dtype, indices.shape, counted)
    return text.call("gather", text.tensor(x), text.tensor(indices), axis=axis)


def _cast(text: Text, node: Node, x: Value) -> str:
    """NNEF does not say how wide its numbers are, or how a float becomes an integer."""
    old, new = x.dtype, node.output.dtype
    if old in INTEGERS and new in INTEGERS:
        (low, high), (least, most) = integer_range(old), integer_range(new)
        if new.itemsize < 4 and not least <= low <= high <= most:
            raise UnsupportedOperatorError(f"to {short_name(new)}")
    elif new in INTEGERS and old != BOOL:
        raise UnsupportedOperatorError(f"from {short_name(old)} to {short_name(new)}")
    element = element_name(new)
    return (
        text.tensor(x)
        if element == element_name(old)
        else text.call("cast", text.tensor(x), element=element)
    )


Writer = Callable[[Text, Node, Value], str]
_ARITHMETIC: dict[str, Writer] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Softmax": _softmax,
    "MatMul": _product,
    "Conv": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
}
_MOVES: dict[str, Writer] = {
    "Transpose": _transpose,
    "Concat": _concatenate,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Gather": _gather,
    "Cast": _cast,
}
