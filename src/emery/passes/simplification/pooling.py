"""Rewrite the poolings that the NHWC kernels, which vectorize over channels, would run slowly."""

import math

from emery.base import tuning
from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.windows import sliding_window

RULES = Rules()


@RULES.on("MaxPool")
def max_pool_by_shifts(rewriter: Rewriter, node: Node) -> Value | None:
    """Pool few channels with a stride of 1, as when finding a heat map's peaks, along each axis.

    MaxPool(x) -> Max(y[0:n], y[1:n+1], ...) for y = Pad(x, -inf), which is vectorized along rows.
    """
    x, channels = node.operands[0], node.output.shape[1]
    if x.dtype != F32 or not isinstance(channels, int) or channels > tuning.MAX_SHIFTED_CHANNELS:
        return None
    window = sliding_window(x.shape[2:], **node.attributes)
    if {*window.strides, *window.dilations} != {1} or window.tap_count == 1:
        return None
    pads = [*window.pads_before, *window.pads_after]
    for pad, taps in zip(pads, window.kernel_shape * 2, strict=True):
        if not isinstance(pad, int) or not 0 <= pad < taps <= tuning.MAX_FUSED_NODES:
            return None
    x = rewriter.op("Pad", x, pads, rewriter.constant(-math.inf, F32), [*range(2, x.rank)])
    for axis, (taps, size) in enumerate(
        zip(window.kernel_shape, window.output_shape, strict=True), 2
    ):
        shifts = (rewriter.op("UncheckedSlice", x, [n, size], axis=axis) for n in range(taps))
        x = rewriter.op("Max", *shifts)
    return x
