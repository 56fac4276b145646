"""Lower MatMulInteger and ConvInteger to the form that the kernels take: u8 times i8 weights.

Zero points become corrections that are added to the accumulators, and so fold into the bias.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emery.base.dtypes import F32, I8, I16, I32, U8
from emery.base.large_arrays import chunks, reduce_in_chunks
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules, on
from emery.ops.terms import Term

RULES = Rules()

# A depthwise kernel accumulates in f32, which must stay exact.
_MAX_DEPTHWISE_TAPS = 2**24 // 255**2


class OutputChannels(NamedTuple):
    """Where the output channels of a GEMM or convolution are in its weights and its result."""

    k_axes: tuple[int, ...]  # The axes of the weights that each output channel sums over.
    shape: tuple[int, ...]  # The shape in which one number per channel broadcasts over the result.

    @classmethod
    def of_matmul(cls, a: Value, weights: np.ndarray) -> OutputChannels:
        *batch, _, n = weights.shape
        return cls((-2,), (*batch, 1, n) if a.rank > 1 else (*batch, n))

    @classmethod
    def of_conv(cls, weights: np.ndarray, *, is_nhwc: bool) -> OutputChannels:
        spatial = () if is_nhwc else (1,) * (weights.ndim - 2)
        return cls(tuple(range(1, weights.ndim)), (len(weights), *spatial))

    def constant(self, builder: GraphBuilder, per_channel: np.ndarray) -> Value:
        """Make a constant of one number per output channel that broadcasts over the result."""
        return builder.constant(per_channel.reshape(self.shape))


def subtract_zero_point(
    accumulators: Term,
    zero_point: Term,
    weights: np.ndarray,
    channels: OutputChannels,
    weight_zero_points: np.ndarray | None = None,
) -> Term:
    """Correct the accumulators of `a @ w`, with `w` the centered weights, for a's zero point.

    (a - zero_point) @ w = a @ w - zero_point * sum(w over K)
    """
    sums = reduce_in_chunks(np.add, weights, channels.k_axes)
    if weight_zero_points is not None:
        sums = sums - weight_zero_points.astype(I32) * I32.type(weights.size // sums.size)
    return accumulators + zero_point.cast(I32) * channels.constant(accumulators.build, -sums)


def _multiply_in_i8(
    multiply: Callable[[np.ndarray], Term],
    sum_inputs: Callable[[], Term],
    weights: np.ndarray,
    zero_points: np.ndarray,
    channels: OutputChannels,
) -> Term:
    """Build `multiply(weights - zero_points)` from i8 weights, though that may exceed their range.

    The centered weights span at most 256 values, so a shift for each channel fits them:

        a @ centered = a @ (centered - shift) + sum(a over K) * shift
    """
    if weights.dtype == I8 and not zero_points.any():
        return multiply(weights)  # They stay in their file.
    highest = reduce_in_chunks(np.maximum, weights, channels.k_axes, -128) - zero_points
    lowest = reduce_in_chunks(np.minimum, weights, channels.k_axes, 255) - zero_points
    shift = np.maximum(highest - 127, 0) + np.minimum(lowest + 128, 0)
    # The differences fit in i8, so they can be taken modulo 256.
    offsets = np.broadcast_to((zero_points + shift).astype(I8), weights.shape)
    shifted = np.empty_like(weights, I8)
    for index in chunks(weights):
        np.subtract(weights[index].view(I8), offsets[index], out=shifted[index])
    accumulators = multiply(shifted)
    if shift.any():
        accumulators += sum_inputs() * channels.constant(accumulators.build, shift)
    return accumulators


def _to_u8(x: Term) -> Term:
    return x.op("FlipSignBit") if x.value.dtype == I8 else x


def _u8_zero_point(rewriter: Rewriter, x: Value, zero_point: Value | None) -> Term:
    """The zero point that `x` has once it is converted to u8."""
    return _to_u8(Term(rewriter, zero_point or rewriter.constant(0, x.dtype)))


def _constant_zero_point(zero_point: Value | None) -> np.ndarray | None:
    """The elements of an optional zero point, or None if they are computed at run time."""
    return zero_point.array if zero_point else np.zeros((), U8)


@RULES.on("MatMulInteger")
def lower_matmul_integer(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMulInteger(a, weights) -> LowPrecisionMatMul(u8 a, i8 weights) + corrections."""
    a, b, a_zero_point, b_zero_point = map(node.optional_input, range(4))
    assert a and b
    if b.array is None:
        return _matmul_of_activations(rewriter, a, b, a_zero_point, b_zero_point)
    weight_zero_points = _constant_zero_point(b_zero_point)
    if b.rank < 2 or not b.size or weight_zero_points is None:
        return None
    if a_zero_point and a_zero_point.size != 1 and a.rank < 2:
        return None
    a_u8 = _to_u8(Term(rewriter, a))
    zero_point = _u8_zero_point(rewriter, a, a_zero_point).cast(I32)
    if zero_point.value.size == 1:
        zero_point = zero_point.reshape()
    elif zero_point.value.rank == 1:  # One for each row.
        zero_point = zero_point.reshape(-1, 1)
    k = b.array.shape[-2]
    if weight_zero_points.size == 1:
        weight_zero_points = weight_zero_points.reshape(())

    def multiply(weights: np.ndarray) -> Term:
        return a_u8.op("LowPrecisionMatMul", rewriter.constant(weights))

    def sum_rows() -> Term:
        return multiply(np.ones((k, 1), I8))

    channels = OutputChannels.of_matmul(a, b.array)
    accumulators = _multiply_in_i8(multiply, sum_rows, b.array, weight_zero_points, channels)
    return subtract_zero_point(
        accumulators, zero_point, b.array, channels, weight_zero_points
    ).value


def _matmul_of_activations(
    rewriter: Rewriter, a: Value, b: Value, a_zero_point: Value | None, b_zero_point: Value | None
) -> Value | None:
    """MatMulInteger(a, b) -> Int8MatMul(u8 a, i8 b) + a correction, if b is not constant."""
    if min(a.rank, b.rank) < 2 or (a_zero_point and a_zero_point.size != 1):
        return None
    a_u8 = _to_u8(Term(rewriter, a))
    zero_point = _u8_zero_point(rewriter, a, a_zero_point).reshape()
    b_i8, i8_zero_point = (
        _to_u8(x).op("FlipSignBit")
        for x in (Term(rewriter, b), _u8_zero_point(rewriter, b, b_zero_point))
    )
    accumulators = a_u8.op("Int8MatMul", b_i8, zero_point)
    if i8_zero_point.value.scalar == 0:
        return accumulators.value
    row_sums = (a_u8.cast(I32) - zero_point.cast(I32)).op("ReduceSum", [-1])
    return (accumulators - row_sums * i8_zero_point.cast(I32)).value


@RULES.on("ConvInteger")
def lower_conv_integer(rewriter: Rewriter, node: Node) -> Value | None:
    """ConvInteger(x, weights) -> LowPrecisionConv(u8 x, i8 weights) + corrections.

    A depthwise convolution takes i16 weights, from which the zero points are subtracted.
    """
    x, w, x_zero_point, w_zero_point = map(node.optional_input, range(4))
    assert x and w
    if w.array is None or not w.size or (x_zero_point and x_zero_point.size != 1):
        return None
    weight_zero_points = _constant_zero_point(w_zero_point)
    if weight_zero_points is None:
        return None
    weight_zero_points = weight_zero_points.reshape(-1, *[1] * (x.rank - 1))
    x_u8 = _to_u8(Term(rewriter, x))
    zero_point = _u8_zero_point(rewriter, x, x_zero_point).reshape()
    out_channels, in_channels, *kernel_shape = w.array.shape
    groups = node.attributes["group"]
    is_depthwise = (
        in_channels == 1 and out_channels == groups > 1 and w.array[0].size <= _MAX_DEPTHWISE_TAPS
    )

    def multiply(weights: np.ndarray) -> Term:
        return x_u8.op(
            "LowPrecisionConv",
            rewriter.constant(weights),
            zero_point,
            is_depthwise=is_depthwise,
            **node.attributes,
        )

    def sum_windows() -> Term:
        sums = multiply(np.ones((groups, in_channels, *kernel_shape), I8))
        if groups > 1:
            group_of_channel = [n * groups // out_channels for n in range(out_channels)]
            return sums.op("Gather", group_of_channel, axis=1)
        return sums

    channels = OutputChannels.of_conv(w.array, is_nhwc=False)
    accumulators = (
        multiply(w.array.astype(I16) - weight_zero_points)
        if is_depthwise
        else _multiply_in_i8(multiply, sum_windows, w.array, weight_zero_points, channels)
    )
    return subtract_zero_point(
        accumulators, zero_point, w.array, channels, weight_zero_points
    ).value


@RULES.on("FlipSignBit")
def cancel_sign_flips(_: Rewriter, node: Node) -> Value | None:
    """FlipSignBit(FlipSignBit(x)) -> x."""
    inner = node.operands[0].producer
    return inner.operands[0] if inner and inner.op.name == "FlipSignBit" else None


@RULES.on("Add")
def merge_integer_biases(rewriter: Rewriter, node: Node) -> Value | None:
    """(x + c1) + c2 -> x + (c1 + c2), and x + 0 -> x, for i32 constants."""
    if node.output.dtype != I32:
        return None
    x, second = node.operands
    if second.array is None:
        return None
    if not second.array.any() and x.type == node.output.type:
        return x
    inner = x.producer
    if not inner or inner.op.name != "Add" or not rewriter.has_one_use(x):
        return None
    source, first = inner.operands
    if first.array is None:
        return None
    return rewriter.op("Add", source, rewriter.op("Add", first, second))


@on("Cast")
def add_depthwise_bias_in_f32(rewriter: Rewriter, node: Node) -> Value | None:
    """Cast(sums + bias) -> Cast(sums) + Cast(bias), for a depthwise kernel, whose sums are floats.

    Both terms are exact in f32, so either form rounds their sum once.
    """
    add = node.operands[0].producer
    if node.output.dtype != F32 or not add or add.op.name != "Add":
        return None
    sums, bias = add.operands
    if not sums.producer or not sums.producer.attributes.get("is_depthwise") or bias.array is None:
        return None
    if (bias.array.astype(F32) != bias.array).any():
        return None
    return rewriter.op("Add", rewriter.cast(sums, F32), rewriter.constant(bias.array, F32))
