"""Remove what does nothing, and give what remains one spelling."""

import functools

from emery.base.dtypes import F32, FLOATS
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter
from emery.ops.movement import pad_margins, permutation, slice_cuts


def drop_no_op(_: Rewriter, node: Node) -> Value | None:
    x = node.operands[0]
    if node.op.name == "Mul" and x.scalar == 1:
        x = node.operands[1]
    if len(node.outputs) != 1 or x.type != node.output.type:
        return None
    return x if _changes_nothing(node) else None


def _changes_nothing(node: Node) -> bool:
    """Given that the result has the type of the input."""
    x = node.operands[0]
    match node.op.name:
        case "Cast" | "Expand" | "Tile" | "Split":
            return True
        case "Concat" | "Sum" | "Mean" | "Min" | "Max" | "Clip":
            return len(node.inputs) == 1
        case "Mul":
            return x.scalar == 1 or node.operands[1].scalar == 1
        case "Div" | "Pow":
            return node.operands[1].scalar == 1
        case "Transpose":
            return permutation(node.attributes["perm"], x.rank) == tuple(range(x.rank))
        case "Slice":
            cuts = slice_cuts(node.inputs)
            return cuts is not None and all(cut.step == 1 for cut in cuts)
        case "Pad":
            margins = pad_margins(x, node.operands[1], node.optional_input(3))
            return margins is not None and all(margin == (0, 0) for margin in margins)
    return Trait.RESHAPE in node.op.traits


def merge_reshapes(rewriter: Rewriter, node: Node) -> Value | None:
    """Flatten, Squeeze, Unsqueeze and chains of them become one Reshape to explicit sizes."""
    if Trait.RESHAPE not in node.op.traits:
        return None
    x = node.operands[0]
    if x.producer and Trait.RESHAPE in x.producer.op.traits:
        x = x.producer.operands[0]
    elif node.op.name == "Reshape":
        return None
    return rewriter.reshape(x, node.output.shape)


def merge_transposes(rewriter: Rewriter, node: Node) -> Value | None:
    inner = node.operands[0].producer
    if node.op.name != "Transpose" or not inner or inner.op.name != "Transpose":
        return None
    first, second = (permutation(n.attributes["perm"], node.output.rank) for n in (inner, node))
    return rewriter.transpose(inner.operands[0], [first[axis] for axis in second])


def pair_up_variadic(rewriter: Rewriter, node: Node) -> Value | None:
    name, count = node.op.name, len(node.inputs)
    if name not in ("Sum", "Mean") and (name not in ("Min", "Max") or count <= 2):
        return None
    binary = name if name in ("Min", "Max") else "Add"
    result = functools.reduce(lambda a, b: rewriter.op(binary, a, b), node.operands)
    if name == "Mean":
        return rewriter.op("Div", result, rewriter.constant(count, result.dtype))
    return result


def multiply_small_powers(rewriter: Rewriter, node: Node) -> Value | None:
    if node.op.name != "Pow":
        return None
    x, exponent = node.operands
    if x.dtype not in FLOATS or x.shape != node.output.shape:
        return None
    if exponent.scalar == -1:
        return rewriter.op("Reciprocal", x)
    if exponent.scalar not in (2, 3):
        return None
    square = rewriter.op("Mul", x, x)
    return square if exponent.scalar == 2 else rewriter.op("Mul", square, x)


def multiply_by_reciprocal(rewriter: Rewriter, node: Node) -> Value | None:
    """Where that is exact, or the dividend is a sum of products and so already less exact."""
    if node.op.name != "Div":
        return None
    x, divisor = node.operands
    if x.dtype not in FLOATS or divisor.array is None or divisor.scalar is None:
        return None
    is_product = x.dtype == F32 and x.producer and x.producer.op.name == "MatMul"
    is_ordinary = min(_POWERS_OF_TWO) < abs(divisor.scalar) < max(_POWERS_OF_TWO)
    if divisor.scalar not in _POWERS_OF_TWO and not (is_product and is_ordinary):
        return None
    return rewriter.op("Mul", x, rewriter.constant(1 / divisor.array, x.dtype))


# Their reciprocals are exact in every float type.
_POWERS_OF_TWO = frozenset(2.0**exponent for exponent in range(-12, 13))

RULES = (
    drop_no_op,
    merge_reshapes,
    merge_transposes,
    pair_up_variadic,
    multiply_small_powers,
    multiply_by_reciprocal,
)
