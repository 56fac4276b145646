"""Fold a convolution's neighbors into it: BatchNorm's scale and shift, and zero padding."""

import numpy as np

from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import pad_amounts, permutation
from emery.ops.windows import convolution_window
from emery.passes.exactness import has_integer_filters

RULES = Rules()


def _per_channel_vector(constant: Value, result: Value) -> np.ndarray | None:
    """The constant as a vector over output channels, if that is how it broadcasts over `result`."""
    array = constant.array
    if array is None or array.ndim > result.rank or not np.isfinite(array).all():
        return None
    shape = (1,) * (result.rank - array.ndim) + array.shape
    channels = result.shape[1]
    if shape[1] != array.size or not isinstance(channels, int) or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.ravel(), channels)


@RULES.on("Mul", "Add")
def fold_scale_and_shift(rewriter: Rewriter, node: Node) -> Value | None:
    """Fold a constant per-channel scale or shift into a convolution's weights and bias.

    Conv(x, w, b) * c -> Conv(x, w * c, b * c)
    Conv(x, w, b) + c -> Conv(x, w, b + c)
    """
    if node.output.dtype != F32:
        return None
    for result, constant in (node.operands, node.operands[::-1]):
        conv = result.producer
        if not conv or conv.op.name != "Conv" or not rewriter.has_one_use(result):
            continue
        x, weights, *optional_bias = conv.operands
        vector = _per_channel_vector(constant, result)
        if vector is None or weights.array is None:
            continue
        if node.op.name == "Mul" and has_integer_filters(weights.array):
            continue  # Their sums are exact only while the scale comes last.
        bias = optional_bias[0].array if optional_bias else np.zeros_like(vector)
        # The cost is the bytes read and written: the weights if they are scaled, and three vectors.
        cost = 2 * weights.array.nbytes if node.op.name == "Mul" else 0
        if bias is None or not rewriter.graph.folding_budget.try_spend(cost + 3 * bias.nbytes):
            continue
        with np.errstate(all="ignore"):
            if node.op.name == "Mul":
                per_weight = vector.reshape(-1, *[1] * (weights.rank - 1))
                weights = rewriter.constant(weights.array * per_weight, name=weights.name)
            bias = bias * vector if node.op.name == "Mul" else bias + vector
        return rewriter.op("Conv", x, weights, rewriter.constant(bias), **conv.attributes)
    return None


@RULES.on("Conv", "LowPrecisionConv")
def fold_padding(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(Pad(x)) -> Conv(x) with larger pads, if the Pad's fill value is the convolution's."""
    if node.attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    padded, *rest = node.operands
    pad, order = padded.producer, None
    if pad and pad.op.name == "Transpose":  # As models from NHWC formats have.
        order = permutation(pad.attributes["perm"], padded.rank)
        pad = pad.operands[0].producer
    if not pad or pad.op.name != "Pad" or pad.attributes["mode"] != "constant":
        return None
    x, fill = pad.operands[0], pad.optional_input(2)
    amounts = pad_amounts(x, pad.operands[1], pad.optional_input(3))
    if amounts and order:
        amounts = [amounts[axis] for axis in order]
    # A Conv pads with zero, and a LowPrecisionConv with its optional third input.
    conv_fill = rest[1].scalar if node.op.name == "LowPrecisionConv" and rest[1:] else 0
    if conv_fill is None or conv_fill != (fill.scalar if fill else 0):
        return None
    if amounts is None or amounts[:2] != [(0, 0), (0, 0)]:
        return None
    added = [amount[side] for side in (0, 1) for amount in amounts[2:]]
    if not all(isinstance(size, int) and size >= 0 for size in added):
        return None
    x = rewriter.transpose(x, order) if order else x
    conv_pads = node.attributes["pads"] if node.attributes["auto_pad"] == "NOTSET" else None
    pads = tuple(a + b for a, b in zip(added, conv_pads or [0] * len(added), strict=True))
    attributes = node.attributes | {"pads": pads, "auto_pad": "NOTSET"}
    return rewriter.op(node.op.name, x, *rest, **attributes)


@RULES.on("Conv")
def drop_taps_in_padding(rewriter: Rewriter, node: Node) -> Value | None:
    """Drop the outer taps that read only padding, as when a dilation exceeds the image."""
    x, weights, *bias = node.operands
    if weights.array is None:
        return None
    window = convolution_window(x.shape[2:], weights.shape, node.attributes)
    if not all(isinstance(pad, int) for pad in window.pads_before + window.pads_after):
        return None
    pads = np.array([window.pads_before, window.pads_after])
    dropped = np.zeros_like(pads)
    for axis, (size, count) in enumerate(zip(x.shape[2:], window.output_shape, strict=True)):
        if not (isinstance(size, int) and isinstance(count, int)):
            continue
        taps, dilation = window.kernel_shape[axis], window.dilations[axis]
        travel, before = (count - 1) * window.strides[axis], pads[0, axis]
        # How far the first tap stays short of the input, and the last tap beyond it.
        gaps = np.array([before - travel, (taps - 1) * dilation - before - (size - 1)])
        unread = np.clip(-(-gaps // dilation), 0, pads[:, axis] // dilation)
        dropped[:, axis] = unread if unread.sum() < taps else 0
    if not dropped.any() or not np.isfinite(weights.array).all():
        return None
    kept = (slice(first, -last or None) for first, last in dropped.T)
    cropped = rewriter.constant(weights.array[:, :, *kept].copy(), name=weights.name)
    pads -= dropped * window.dilations
    changed = {"pads": (*pads.ravel().tolist(),), "auto_pad": "NOTSET", "kernel_shape": None}
    return rewriter.op("Conv", x, cropped, *bias, **node.attributes | changed)
