"""Which axes of its inputs an operator mixes. Along any other, it treats each position alone."""

from collections.abc import Callable, Collection

from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ops.reduction import reduced_axes

# For a node and the number of one of its inputs. None stands for all that input's axes.
Mixed = Callable[[Node, int], Collection[int] | None]


def _first_only(axes: Callable[[Node, Value], Collection[int] | None]) -> Mixed:
    return lambda node, number: None if number else axes(node, node.operands[0])


def _reduced(node: Node, x: Value) -> Collection[int] | None:
    return reduced_axes(x, node.optional_input(1), node.attributes["noop_with_empty_axes"])


def _given_axis(position: int, usual: int | None = None) -> Callable[..., list[int] | None]:
    def axes(node: Node, _: Value) -> list[int] | None:
        given = node.optional_input(position)
        axis = given.scalar if given else usual
        return None if axis is None else [int(axis)]

    return axes


def _factors(node: Node, number: int) -> list[int] | None:
    if number > 1:
        return None
    return [-2] if number == 1 and node.operands[1].rank > 1 else [-1]


def _gemm(node: Node, number: int) -> list[int]:
    if number > 1:
        return []
    return [-1 if number == bool(node.attributes["transB" if number else "transA"]) else -2]


def _fourier(node: Node, x: Value) -> list[int] | None:
    axes = _given_axis(2, -2)(node, x)
    return axes and [*axes, -1]


def _levels(node: Node, _: Value) -> list[int]:
    return [] if node.operands[1].size == 1 else [node.attributes["axis"]]


def _looked_up(node: Node, number: int) -> list[int]:
    return [] if number else [node.attributes["axis"]]


def _recurrent(_: Node, number: int) -> list[int] | None:
    """Sequences are independent of each other."""
    return {0: [0, 2], 2: [1], 3: [1], 5: []}.get(number)


_ALONG_AXIS = _first_only(lambda node, _: [node.attributes["axis"]])
_FROM_AXIS = _first_only(lambda node, x: range(node.attributes["axis"] % x.rank, x.rank))
_ALL_BUT_BATCH = _first_only(lambda _, x: range(1, x.rank))
_CHANNELS = _first_only(lambda *_: [1])
_WINDOWS = "Conv ConvInteger MaxPool AveragePool LpPool InstanceNormalization STFT"
_TABLE: dict[str, Mixed] = {
    name: mixed
    for names, mixed in {
        "Transpose": lambda *_: [],
        "Softmax LogSoftmax Hardmax ArgMax ArgMin TopK LogCumSumExp Split": _ALONG_AXIS,
        "Concat": lambda node, _: [node.attributes["axis"]],
        "LayerNormalization": _FROM_AXIS,
        "BatchNormalization LRN": _CHANNELS,
        f"{_WINDOWS} GlobalAveragePool GlobalMaxPool GlobalLpPool": _ALL_BUT_BATCH,
        "CumSum CumProd": _first_only(_given_axis(1)),
        "DFT": _first_only(_fourier),
        "MatMul MatMulInteger": _factors,
        "LowPrecisionMatMul BlockQuantizedMatMul": _first_only(lambda *_: [-1]),
        "Gemm": _gemm,
        "QuantizeLinear DequantizeLinear": _first_only(_levels),
        "Gather": _looked_up,
        "Recurrence": _recurrent,
    }.items()
    for name in names.split()
}


def mixed_axes(node: Node, number: int) -> set[int] | None:
    """Of the input with this number, or None if the operator is not one that is known here."""
    value = node.inputs[number]
    assert value
    if node.op.name in _TABLE:
        mixed = _TABLE[node.op.name](node, number)
    elif Trait.REDUCTION in node.op.traits:
        mixed = _first_only(_reduced)(node, number)
    elif Trait.ELEMENTWISE in node.op.traits and node.op.is_pure:
        mixed = []
    else:
        return None
    return {axis % max(value.rank, 1) for axis in (range(value.rank) if mixed is None else mixed)}
