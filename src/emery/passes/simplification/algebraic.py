"""Remove what does nothing, and give what remains one spelling."""

import functools
from collections.abc import Callable

from emery.base.dtypes import F32, FLOATS
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import axis_slices, pad_amounts, permutation

RULES = Rules()

# Their reciprocals are exact in every float type.
_POWERS_OF_TWO = frozenset(2.0**exponent for exponent in range(-12, 13))


def _steps_by_one(node: Node) -> bool:
    cuts = axis_slices(node.inputs)
    return cuts is not None and all(cut.step == 1 for cut in cuts)


def _has_no_margins(node: Node) -> bool:
    margins = pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    return margins is not None and all(margin == (0, 0) for margin in margins)


def _keeps_order(node: Node) -> bool:
    rank = node.output.rank
    return permutation(node.attributes["perm"], rank) == tuple(range(rank))


# Whether a node changes nothing, given that its result has the type of its input.
_IS_IDLE: dict[str, Callable[[Node], bool]] = {
    name: test
    for names, test in {
        "Cast Expand Tile Split": lambda _: True,
        "Concat Sum Mean Min Max Clip": lambda node: len(node.inputs) == 1,
        "Mul": lambda node: any(value.scalar == 1 for value in node.operands),
        "Div Pow": lambda node: node.operands[1].scalar == 1,
        "Transpose": _keeps_order,
        "Slice": _steps_by_one,
        "Pad": _has_no_margins,
    }.items()
    for name in names.split()
}


@RULES.on(Trait.RESHAPE, *_IS_IDLE)
def drop_no_op(_: Rewriter, node: Node) -> Value | None:
    x = node.operands[0]
    if node.op.name == "Mul" and x.scalar == 1:
        x = node.operands[1]
    if len(node.outputs) != 1 or x.type != node.output.type:
        return None
    return x if Trait.RESHAPE in node.op.traits or _IS_IDLE[node.op.name](node) else None


@RULES.on(Trait.RESHAPE)
def merge_reshapes(rewriter: Rewriter, node: Node) -> Value | None:
    """Flatten, Squeeze, Unsqueeze and chains of them become one Reshape to explicit sizes."""
    x = node.operands[0]
    if x.producer and Trait.RESHAPE in x.producer.op.traits:
        x = x.producer.operands[0]
    elif node.op.name == "Reshape":
        return None
    return rewriter.reshape(x, node.output.shape)


@RULES.on("Transpose")
def merge_transposes(rewriter: Rewriter, node: Node) -> Value | None:
    inner = node.operands[0].producer
    if not inner or inner.op.name != "Transpose":
        return None
    first, second = (permutation(n.attributes["perm"], node.output.rank) for n in (inner, node))
    return rewriter.transpose(inner.operands[0], [first[axis] for axis in second])


@RULES.on("Sum", "Mean", "Min", "Max")
def pair_up_variadic(rewriter: Rewriter, node: Node) -> Value | None:
    name, count = node.op.name, len(node.inputs)
    if name in ("Min", "Max") and count <= 2:
        return None
    binary = name if name in ("Min", "Max") else "Add"
    result = functools.reduce(lambda a, b: rewriter.op(binary, a, b), node.operands)
    if name == "Mean":
        return rewriter.op("Div", result, rewriter.constant(count, result.dtype))
    return result


@RULES.on("Pow")
def multiply_small_powers(rewriter: Rewriter, node: Node) -> Value | None:
    x, exponent = node.operands
    if x.dtype not in FLOATS or x.shape != node.output.shape:
        return None
    if exponent.scalar == -1:
        return rewriter.op("Reciprocal", x)
    if exponent.scalar not in (2, 3):
        return None
    square = rewriter.op("Mul", x, x)
    return square if exponent.scalar == 2 else rewriter.op("Mul", square, x)


@RULES.on("Div")
def multiply_by_reciprocal(rewriter: Rewriter, node: Node) -> Value | None:
    """Where that is exact, or the dividend is a sum of products and so already less exact."""
    x, divisor = node.operands
    if x.dtype not in FLOATS or divisor.array is None or divisor.scalar is None:
        return None
    is_product = x.dtype == F32 and x.producer and x.producer.op.name == "MatMul"
    is_ordinary = min(_POWERS_OF_TWO) < abs(divisor.scalar) < max(_POWERS_OF_TWO)
    if divisor.scalar not in _POWERS_OF_TWO and not (is_product and is_ordinary):
        return None
    return rewriter.op("Mul", x, rewriter.constant(1 / divisor.array, x.dtype))
