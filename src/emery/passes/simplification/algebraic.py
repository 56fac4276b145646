"""Algebraic simplification: remove no-ops, and put what remains in a canonical form."""

import functools
from collections.abc import Callable

from emery.base import dim
from emery.base.dtypes import F32, FLOATS
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import axis_slices, pad_amounts, permutation

RULES = Rules()

# Their reciprocals are exact in every float type.
_POWERS_OF_TWO = frozenset(2.0**exponent for exponent in range(-12, 13))


def _has_unit_steps(node: Node) -> bool:
    slices = axis_slices(node.inputs)
    return slices is not None and all(axis_slice.step == 1 for axis_slice in slices)


def _has_no_padding(node: Node) -> bool:
    amounts = pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    return amounts is not None and all(amount == (0, 0) for amount in amounts)


def _is_identity_permutation(node: Node) -> bool:
    rank = node.output.rank
    return permutation(node.attributes["perm"], rank) == tuple(range(rank))


# Whether a node is a no-op, given that its result has the type of its input.
_IS_NO_OP: dict[str, Callable[[Node], bool]] = {
    name: test
    for names, test in {
        "Cast Expand Tile Split": lambda _: True,
        "Concat Sum Mean Min Max Clip": lambda node: len(node.inputs) == 1,
        "Mul": lambda node: any(value.scalar == 1 for value in node.operands),
        "Div Pow": lambda node: node.operands[1].scalar == 1,
        "Transpose": _is_identity_permutation,
        "Slice": _has_unit_steps,
        "Pad": _has_no_padding,
    }.items()
    for name in names.split()
}


@RULES.on(Trait.RESHAPE, *_IS_NO_OP)
def drop_no_op(_: Rewriter, node: Node) -> Value | None:
    """Replace a node that changes nothing, such as `x * 1` or a Cast to its own dtype, by x."""
    x = node.operands[0]
    if node.op.name == "Mul" and x.scalar == 1:
        x = node.operands[1]
    result = node.output
    if x.shape != result.shape or len(node.outputs) != 1 or x.type != result.type:
        return None
    return x if Trait.RESHAPE in node.op.traits or _IS_NO_OP[node.op.name](node) else None


@RULES.on(Trait.RESHAPE)
def merge_reshapes(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace Flatten, Squeeze, Unsqueeze and chains of them by one Reshape to explicit sizes."""
    x = node.operands[0]
    if x.producer and Trait.RESHAPE in x.producer.op.traits:
        x = x.producer.operands[0]
    elif node.op.name == "Reshape":
        return None
    return rewriter.reshape(x, node.output.shape)


@RULES.on("Reshape")
def concatenate_flattened_stack(rewriter: Rewriter, node: Node) -> Value | None:
    """Concatenate tensors that are stacked along a new axis, which is then merged with the next.

    Reshape(Concat(Reshape(a), Reshape(b))) -> Concat(a, b)
    """
    stack, shape = node.operands[0], node.output.shape
    concat = stack.producer
    if not concat or concat.op.name != "Concat" or not rewriter.has_one_use(stack):
        return None
    axis = concat.attributes["axis"] % stack.rank
    reshapes = (value.producer for value in concat.operands)
    parts = [n.operands[0] for n in reshapes if n and Trait.RESHAPE in n.op.traits]
    if (
        len(parts) < len(concat.operands)
        or len(shape) <= axis
        or stack.shape[:axis] != shape[:axis]
    ):
        return None
    others = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if others != {(len(shape), shape[:axis], shape[axis + 1 :])}:
        return None
    is_whole = dim.total(part.shape[axis] for part in parts) == shape[axis]
    return rewriter.op("Concat", *parts, axis=axis) if is_whole else None


@RULES.on("Transpose")
def merge_transposes(rewriter: Rewriter, node: Node) -> Value | None:
    """Transpose(Transpose(x)) -> Transpose(x), with the permutations composed."""
    inner = node.operands[0].producer
    if not inner or inner.op.name != "Transpose":
        return None
    first, second = (permutation(n.attributes["perm"], node.output.rank) for n in (inner, node))
    order, x = [first[axis] for axis in second], inner.operands[0]
    return x if order == sorted(order) else rewriter.transpose(x, order)


@RULES.on("Sum", "Mean", "Min", "Max")
def variadic_to_binary(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a variadic operator by a chain of binary ones: Sum(a, b, c) -> (a + b) + c."""
    name, count = node.op.name, len(node.inputs)
    if name in ("Min", "Max") and count <= 2:
        return None
    binary = name if name in ("Min", "Max") else "Add"
    result = functools.reduce(lambda a, b: rewriter.op(binary, a, b), node.operands)
    if name == "Mean":
        return rewriter.op("Div", result, rewriter.constant(count, result.dtype))
    return result


@RULES.on("Pow")
def expand_small_powers(rewriter: Rewriter, node: Node) -> Value | None:
    """Pow(x, 2) -> x * x, Pow(x, 3) -> x * x * x, and Pow(x, -1) -> Reciprocal(x)."""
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
def div_to_mul(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a division by a constant by a multiplication: x / c -> x * (1 / c).

    It applies if that is exact, or if x is a MatMul's result and so has a larger rounding error
    already.
    """
    x, divisor = node.operands
    if x.dtype not in FLOATS or divisor.array is None or divisor.scalar is None:
        return None
    is_matmul = x.dtype == F32 and x.producer and x.producer.op.name == "MatMul"
    is_moderate = min(_POWERS_OF_TWO) < abs(divisor.scalar) < max(_POWERS_OF_TWO)
    if divisor.scalar not in _POWERS_OF_TWO and not (is_matmul and is_moderate):
        return None
    return rewriter.op("Mul", x, rewriter.constant(1 / divisor.array, x.dtype))
