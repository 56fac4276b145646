"""Fold a convolution's neighbors into it: BatchNorm's scale and shift, and zero padding."""

import numpy as np

from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import pad_amounts, permutation

RULES = Rules()


def _per_filter(constant: Value, result: Value) -> np.ndarray | None:
    """`constant` as one number per filter, if that is how it broadcasts over `result`."""
    array = constant.array
    if array is None or array.ndim > result.rank or not np.isfinite(array).all():
        return None
    shape = (1,) * (result.rank - array.ndim) + array.shape
    filters = result.shape[1]
    if shape[1] != array.size or not isinstance(filters, int) or array.size not in (1, filters):
        return None
    return np.broadcast_to(array.ravel(), filters)


@RULES.on("Mul", "Add")
def fold_scale_and_shift(rewriter: Rewriter, node: Node) -> Value | None:
    if node.output.dtype != F32:
        return None
    for result, constant in (node.operands, node.operands[::-1]):
        conv = result.producer
        if not conv or conv.op.name != "Conv" or not rewriter.has_one_use(result):
            continue
        x, weights, *stored = conv.operands
        vector = _per_filter(constant, result)
        if vector is None or weights.array is None:
            continue
        bias = stored[0].array if stored else np.zeros_like(vector)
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
    if node.attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    padded, *rest = node.operands
    pad, order = padded.producer, None
    if pad and pad.op.name == "Transpose":  # In formats that have channels last.
        order = permutation(pad.attributes["perm"], padded.rank)
        pad = pad.operands[0].producer
    if not pad or pad.op.name != "Pad" or pad.attributes["mode"] != "constant":
        return None
    x, fill = pad.operands[0], pad.optional_input(2)
    margins = pad_amounts(x, pad.operands[1], pad.optional_input(3))
    if margins and order:
        margins = [margins[axis] for axis in order]
    own_fill = rest[1].scalar if node.op.name == "LowPrecisionConv" and rest[1:] else 0
    if own_fill is None or own_fill != (fill.scalar if fill else 0):
        return None
    if margins is None or margins[:2] != [(0, 0), (0, 0)]:
        return None
    added = [margin[side] for side in (0, 1) for margin in margins[2:]]
    if not all(isinstance(size, int) and size >= 0 for size in added):
        return None
    x = rewriter.transpose(x, order) if order else x
    own = node.attributes["pads"] if node.attributes["auto_pad"] == "NOTSET" else None
    pads = tuple(a + b for a, b in zip(added, own or [0] * len(added), strict=True))
    attributes = node.attributes | {"pads": pads, "auto_pad": "NOTSET"}
    return rewriter.op(node.op.name, x, *rest, **attributes)
