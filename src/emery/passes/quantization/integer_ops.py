"""Give products of bytes the one form that kernels have: unsigned times stored signed weights.

The zero points become sums that are added afterwards, and so fold into the bias.
"""

from collections.abc import Callable

import numpy as np

from emery.base.dtypes import I8, I16, I32, U8
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.terms import Term

RULES = Rules()

# A depthwise kernel sums in f32, which must stay exact.
_MOST_DEPTHWISE_TAPS = 2**24 // 255**2


def unsigned(x: Term) -> Term:
    return x.op("FlipSignBit") if x.value.dtype == I8 else x


def _zero_point(build: Rewriter, x: Value, given: Value | None) -> Term:
    return unsigned(Term(build, given or build.constant(0, x.dtype)))


def _as_bytes(centered: np.ndarray, depth_axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Weights less their zero points span 256 values. The shift that fits them is returned too."""
    shift = np.maximum(centered.max(depth_axes, keepdims=True, initial=-128) - 127, 0)
    shift += np.minimum(centered.min(depth_axes, keepdims=True, initial=127) + 128, 0)
    return (centered - shift).astype(I8), shift.astype(I32)


def less_zero_point(
    sums: Term,
    zero: Term,
    weights: np.ndarray,
    depth_axes: tuple[int, ...],
    spread: Callable[[np.ndarray], Value],
) -> Term:
    """From sums of levels times weights. `spread` lays a number for each column along them."""
    return sums + zero.cast(I32) * spread(-weights.sum(depth_axes, I32, keepdims=True))


@RULES.on("MatMulInteger")
def integer_matmul(build: Rewriter, node: Node) -> Value | None:
    a, b, a_zero, b_zero = (node.optional_input(at) for at in range(4))
    assert a and b
    zeros = b_zero.array if b_zero else np.zeros((), U8)
    if b.array is None:
        return _of_two_inputs(build, a, b, a_zero, b_zero)
    if b.rank < 2 or not b.size or zeros is None:
        return None
    if a_zero and a_zero.size != 1 and a.rank < 2:
        return None
    left, zero = unsigned(Term(build, a)), _zero_point(build, a, a_zero).cast(I32)
    if zero.value.size == 1:
        zero = zero.reshape()
    elif zero.value.rank == 1:  # One for each row.
        zero = zero.reshape(-1, 1)
    centered = b.array.astype(I16) - zeros

    def multiply(weights: np.ndarray) -> Term:
        return left.op("LowPrecisionMatMul", build.constant(weights))

    def per_column(numbers: np.ndarray) -> Value:
        return build.constant(numbers if a.rank > 1 else numbers.squeeze(-2), I32)

    stored, shift = _as_bytes(centered, (-2,))
    sums = multiply(stored)
    if shift.any():
        sums += multiply(np.ones((b.array.shape[-2], 1), I8)) * per_column(shift)
    return less_zero_point(sums, zero, centered, (-2,), per_column).value


def _of_two_inputs(
    build: Rewriter, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None
) -> Value | None:
    if min(a.rank, b.rank) < 2 or (a_zero and a_zero.size != 1):
        return None
    left, zero = unsigned(Term(build, a)), _zero_point(build, a, a_zero).reshape()
    right, shift = (
        unsigned(x).op("FlipSignBit") for x in (Term(build, b), _zero_point(build, b, b_zero))
    )
    sums = left.op("Int8MatMul", right, zero)
    if shift.value.scalar == 0:
        return sums.value
    return (sums - (left.cast(I32) - zero.cast(I32)).op("ReduceSum", [-1]) * shift.cast(I32)).value


@RULES.on("ConvInteger")
def integer_conv(build: Rewriter, node: Node) -> Value | None:
    x, weights, x_zero, weights_zero = (node.optional_input(at) for at in range(4))
    assert x and weights
    if weights.array is None or not weights.size or (x_zero and x_zero.size != 1):
        return None
    zeros = weights_zero.array if weights_zero else np.zeros((), U8)
    if zeros is None:
        return None
    centered = weights.array.astype(I16) - zeros.reshape(-1, *[1] * (x.rank - 1))
    source, zero = unsigned(Term(build, x)), _zero_point(build, x, x_zero).reshape()
    (filters, depth, *taps), groups = centered.shape, node.attributes["group"]
    is_depthwise = depth == 1 and filters == groups > 1 and centered[0].size <= _MOST_DEPTHWISE_TAPS

    def multiply(filters: np.ndarray) -> Term:
        return source.op(
            "LowPrecisionConv",
            build.constant(filters),
            zero,
            is_depthwise=is_depthwise,
            **node.attributes,
        )

    def per_filter(numbers: np.ndarray) -> Value:
        return build.constant(numbers.reshape(-1, *[1] * len(taps)), I32)

    axes = tuple(range(1, x.rank))
    stored, shift = (centered, np.zeros(())) if is_depthwise else _as_bytes(centered, axes)
    sums = multiply(stored)
    if shift.any():
        totals = multiply(np.ones((groups, depth, *taps), I8))
        if groups > 1:
            totals = totals.op("Gather", [n * groups // filters for n in range(filters)], axis=1)
        sums += totals * per_filter(shift)
    return less_zero_point(sums, zero, centered, axes, per_filter).value


@RULES.on("FlipSignBit")
def cancel_flips(_: Rewriter, node: Node) -> Value | None:
    inner = node.operands[0].producer
    return inner.operands[0] if inner and inner.op.name == "FlipSignBit" else None


@RULES.on("Add")
def merge_offsets(build: Rewriter, node: Node) -> Value | None:
    if node.output.dtype != I32:
        return None
    x, second = node.operands
    if second.array is None:
        return None
    if not second.array.any() and x.type == node.output.type:
        return x
    inner = x.producer
    if not inner or inner.op.name != "Add" or not build.has_one_use(x):
        return None
    source, first = inner.operands
    return None if first.array is None else build.op("Add", source, build.op("Add", first, second))
