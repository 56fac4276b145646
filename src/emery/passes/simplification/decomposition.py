"""Decompose compound operators into the primitives that have kernels and can be fused."""

import math
from collections.abc import Callable

import numpy as np

from emery.base import dim
from emery.base.dim import Size, product
from emery.base.dtypes import BOOL, F32, F64, U8
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules, on
from emery.ops.movement import axis_slices, pad_amounts
from emery.ops.terms import Term, arange
from emery.ops.windows import convolution_window, sliding_window

RULES = Rules()


def _gemm(rewriter: Rewriter, node: Node) -> Value:
    """Gemm(a, b, c) -> MatMul(a, b) * alpha + c * beta, after any transposes."""
    a, b, *bias = node.operands
    attributes = node.attributes
    if attributes["transA"] and a.rank > 1:
        a = rewriter.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2))
    b = rewriter.transpose(b, (1, 0)) if attributes["transB"] else b
    dtype = node.output.dtype
    result = rewriter.op(
        "Mul", rewriter.op("MatMul", a, b), rewriter.constant(attributes["alpha"], dtype)
    )
    if not bias or attributes["beta"] == 0:
        return result
    return rewriter.op(
        "Add", result, rewriter.op("Mul", *bias, rewriter.constant(attributes["beta"], dtype))
    )


def _scale_channels(rewriter: Rewriter, x: Value, scale: Value, shift: Value) -> Value:
    shape = (x.shape[1], *[1] * (x.rank - 2))
    scale, shift = (rewriter.reshape(rewriter.cast(v, x.dtype), shape) for v in (scale, shift))
    return rewriter.op("Add", rewriter.op("Mul", x, scale), shift)


def _batch_normalization(rewriter: Rewriter, node: Node) -> Value:
    """BatchNormalization(x) -> x * scale + shift, with both derived from the statistics."""
    x, *statistics = node.operands
    # Constant statistics are folded, so double precision costs nothing at run time.
    dtype = F64 if all(value.is_constant for value in statistics) else x.dtype
    gamma, bias, mean, variance = (rewriter.op("Cast", value, to=dtype) for value in statistics)
    epsilon = rewriter.constant(node.attributes["epsilon"], dtype)
    scale = rewriter.op("Div", gamma, rewriter.op("Sqrt", rewriter.op("Add", variance, epsilon)))
    return _scale_channels(
        rewriter, x, scale, rewriter.op("Sub", bias, rewriter.op("Mul", mean, scale))
    )


def _instance_normalization(rewriter: Rewriter, node: Node) -> Value:
    """InstanceNormalization(x) -> LayerNormalization(each channel of x) * scale + bias."""
    x, scale, bias = node.operands
    planes = rewriter.reshape(x, (*x.shape[:2], product(x.shape[2:])))
    normalized = rewriter.op(
        "LayerNormalization", planes, rewriter.constant(1, x.dtype), **node.attributes
    )
    normalized = rewriter.reshape(normalized, x.shape)
    # PyTorch exports GroupNorm through an InstanceNormalization that neither scales nor shifts.
    is_identity_affine = all(
        v.array is not None and (v.array == n).all() for v, n in ((scale, 1), (bias, 0))
    )
    return normalized if is_identity_affine else _scale_channels(rewriter, normalized, scale, bias)


def _local_response_normalization(rewriter: Rewriter, node: Node) -> Value:
    """LRN(x) -> x / (AveragePool(x * x, across channels) * alpha + bias) ** beta."""
    x, size = node.operands[0], node.attributes["size"]
    # The channels become the one spatial axis of the pooling.
    squares = rewriter.reshape(rewriter.op("Mul", x, x), (*x.shape[:2], product(x.shape[2:])))
    pads = ((size - 1) // 2, size // 2)
    mean = rewriter.op(
        "AveragePoolNHWC", squares, kernel_shape=(size,), pads=pads, count_include_pad=1
    )
    alpha, beta, bias = (
        rewriter.constant(node.attributes[k], F32) for k in ("alpha", "beta", "bias")
    )
    base = rewriter.op("Add", rewriter.op("Mul", rewriter.reshape(mean, x.shape), alpha), bias)
    return rewriter.op("Div", x, rewriter.op("Pow", base, beta))


def _deformable_convolution(rewriter: Rewriter, node: Node) -> Value:
    """DeformConv(x) -> Conv(SampleGroups(x, taps + offsets) * mask), with a stride of all taps.

    The samples of each output pixel follow one another along the last spatial axis.
    """
    x, weights, offsets = (Term(rewriter, value) for value in node.operands[:3])
    bias, mask = node.optional_input(3), node.optional_input(4)
    batch, _, *pixels = node.output.shape
    rank, groups = len(pixels), node.attributes["offset_group"]
    window = convolution_window(x.shape[2:], weights.shape, node.attributes)
    channels, taps = weights.shape[1] * node.attributes["group"], window.tap_count
    to_nhwc = (0, *range(2, rank + 2), 1)

    def by_tap(term: Term, width: int) -> Term:
        """Rearrange [batch][group, tap, width][*pixels] as [batch][*pixels][tap][group][width]."""
        split = term.transpose(*to_nhwc).reshape(batch, *pixels, groups, taps, width)
        return split.transpose(*range(rank + 1), rank + 2, rank + 1, rank + 3)

    tap_positions = np.indices(window.kernel_shape).reshape(rank, taps, 1).transpose(1, 2, 0)
    positions = Term(rewriter, rewriter.constant(tap_positions * window.dilations, F32))
    for axis, count in enumerate(pixels):
        corners = arange(rewriter, count) * window.strides[axis] - window.pads_before[axis]
        unit_vector = rewriter.constant(np.eye(rank)[axis], F32)
        positions += corners.cast(F32).reshape(count, *[1] * (rank - axis + 2)) * unit_vector
    images = x.transpose(*to_nhwc).reshape(batch, *x.shape[2:], groups, channels // groups)
    samples = images.op("SampleGroups", by_tap(offsets, rank) + positions)
    if mask:
        samples *= by_tap(Term(rewriter, mask), 1)
    columns = samples.reshape(batch, *pixels[:-1], pixels[-1] * taps, channels)
    row = (*[1] * (rank - 1), taps)
    return (
        columns.transpose(0, rank + 1, *range(1, rank + 1))
        .op(
            "Conv",
            weights.reshape(*weights.shape[:2], *row),
            bias,
            group=node.attributes["group"],
            strides=row,
        )
        .value
    )


def _global_lp_pool(rewriter: Rewriter, node: Node) -> Value | None:
    """GlobalLpPool(x) -> ReduceSum((|x| / m) ** p) ** (1 / p) * m, where m is the absmax."""
    x, p = Term(rewriter, node.operands[0]), node.attributes["p"]
    if not 0 < p < math.inf:
        return None
    axes = [*range(2, x.value.rank)]
    # Dividing by it keeps the powers from overflowing.
    absmax = x.op("ReduceMax", axes).op("Max", -x.op("ReduceMin", axes))
    scale = ((absmax > 0) & (absmax < math.inf)).where(absmax, 1)
    powers = (x.op("Abs") / scale).op("Pow", p)
    return (powers.op("ReduceSum", axes).op("Pow", 1 / p) * scale).value


def _global_pool(rewriter: Rewriter, node: Node) -> Value:
    x = node.operands[0]
    name = "ReduceMax" if node.op.name == "GlobalMaxPool" else "ReduceMean"
    return rewriter.op(name, x, rewriter.sizes(range(2, x.rank)))


def _norm(rewriter: Rewriter, node: Node) -> Value:
    x, *axes = node.operands
    terms = rewriter.op("Abs", x) if node.op.name == "ReduceL1" else rewriter.op("Mul", x, x)
    total = rewriter.op("ReduceSum", terms, *axes, **node.attributes)
    return rewriter.op("Sqrt", total) if node.op.name == "ReduceL2" else total


def _log_sum(rewriter: Rewriter, node: Node) -> Value:
    return rewriter.op("Log", rewriter.op("ReduceSum", *node.operands, **node.attributes))


def _log_sum_exp(rewriter: Rewriter, node: Node) -> Value:
    """ReduceLogSumExp(x) -> Log(ReduceSum(Exp(x - m))) + m, where m is the maximum if finite."""
    (x, *axes), attributes = node.operands, node.attributes | {"keepdims": 1}
    maximum = Term(rewriter, x).op("ReduceMax", *axes, **attributes)
    maximum = maximum.op("IsInf").where(0, maximum)
    total = (Term(rewriter, x) - maximum).op("Exp").op("ReduceSum", *axes, **attributes)
    return (total.op("Log") + maximum).reshape(*node.output.shape).value


_DECOMPOSITIONS: dict[str, Callable[[Rewriter, Node], Value | None]] = {
    "Gemm": _gemm,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "LRN": _local_response_normalization,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "GlobalLpPool": _global_lp_pool,
    "DeformConv": _deformable_convolution,
    "ReduceL1": _norm,
    "ReduceL2": _norm,
    "ReduceSumSquare": _norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}
# These have parts whose kernels take no f64.
_ONLY_F32 = ("LRN", "DeformConv")


@RULES.on(*_DECOMPOSITIONS)
def decompose(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a compound operator by its decomposition."""
    # Other dtypes have no kernels to gain, and would round between the parts.
    if node.output.dtype not in ((F32,) if node.op.name in _ONLY_F32 else (F32, F64)):
        return None
    return _DECOMPOSITIONS[node.op.name](rewriter, node)


@RULES.on("ReduceMax", "ReduceMin")
def reduce_booleans(rewriter: Rewriter, node: Node) -> Value | None:
    """Compute "any" and "all" as the maximum and the minimum of bytes."""
    x, *axes = node.inputs
    if not x or x.dtype != BOOL:
        return None
    reduced = rewriter.op(node.op.name, rewriter.cast(x, U8), *axes, **node.attributes)
    return rewriter.cast(reduced, BOOL)


@RULES.on("Slice")
def count_pooling_indices(rewriter: Rewriter, node: Node) -> Value | None:
    """Compute a slice of the indices of a MaxPool whose window is one pixel: they only count.

    PyTorch exports that to find where each plane starts, since its own indices count from there.
    """
    indices, slices = node.operands[0], axis_slices(node.inputs)
    pool = indices.producer
    if not pool or pool.op.name != "MaxPoolIndices" or pool.attributes["storage_order"]:
        return None
    window = sliding_window(pool.operands[0].shape[2:], **pool.attributes)
    if not slices or window.tap_count != 1 or window.is_padded or max(window.strides) > 1:
        return None
    positions = Term(rewriter, rewriter.size(0))
    for size, (start, step, length) in zip(indices.shape, slices, strict=True):
        outer = positions.reshape(*positions.shape, 1) * rewriter.size(size)
        positions = outer + (arange(rewriter, length) * step + rewriter.size(start))
    return positions.value


@RULES.on("Pad")
def decompose_padding(rewriter: Rewriter, node: Node) -> Value | None:
    """Decompose a Pad in reflect, edge or wrap mode, one axis at a time.

    Pad(x) -> Concat(Gather(x, before), x, Gather(x, after))
    """
    mode = node.attributes["mode"]
    amounts = mode != "constant" and pad_amounts(
        node.operands[0], node.operands[1], node.optional_input(3)
    )
    if not amounts or any(dim.bounds(side)[0] < 0 for amount in amounts for side in amount):
        return None
    x = Term(rewriter, node.operands[0])
    for axis, (before, after) in enumerate(amounts):
        head = _gather_padding(x, axis, -before, before, mode)
        tail = _gather_padding(x, axis, x.shape[axis], after, mode)
        x = x.op_on("Concat", *head, x, *tail, axis=axis)
    return x.value


def _gather_padding(x: Term, axis: int, start: Size, count: Size, mode: str) -> list[Term]:
    """Gather `count` positions of padding from `start` on. The list is empty if there are none."""
    positions = arange(x.build, count) + x.build.size(start)
    padding = x.op("Gather", _source_positions(positions, x.shape[axis], mode), axis=axis)
    return [padding] if count != 0 else []


def _source_positions(positions: Term, size: Size, mode: str) -> Term:
    """Map positions beyond either end of an axis to the positions that they copy."""
    last = positions.build.size(size - 1)
    if mode == "edge":
        return positions.op("Min", last).op("Max", 0)
    period = positions.build.size(dim.maximum(size if mode == "wrap" else 2 * size - 2, 1))
    within = positions.op("Mod", period)
    return within if mode == "wrap" else within.op("Min", within.op_on("Sub", period, within))


# Quantization is lowered before the other decompositions run, and needs to see a Gemm's MatMul.
decompose_gemm = on("Gemm")(decompose)

# The operators that run on the kernels of their parts. `requantization` lowers the last two.
DECOMPOSED_OPERATORS = (*_DECOMPOSITIONS, "QuantizeLinear", "DequantizeLinear")
