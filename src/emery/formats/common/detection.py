"""Non-maximum suppression of one list of boxes."""

import math

from emery.base.dtypes import F32, I32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.ops.terms import Term, arange


def select_boxes(
    boxes: Term,
    scores: Term,
    max_output_size: Term,
    iou_threshold: Term | float,
    score_threshold: Term | float = -math.inf,
    soft_nms_sigma: Term | None = None,
) -> Term:
    """Return the indices of the boxes that non-maximum suppression keeps.

    Unlike in ONNX, a score of NaN or -infinity never passes, even with no threshold.
    """
    if soft_nms_sigma and soft_nms_sigma.value.scalar != 0:
        raise UnsupportedOperatorError("Soft-NMS (a nonzero `soft_nms_sigma`) is not supported")
    thresholds = iou_threshold, score_threshold
    batched = boxes.op("Unsqueeze", [0]), scores.op("Unsqueeze", [0, 1])
    limits = [t if isinstance(t, Term) else boxes.build.constant(t, F32) for t in thresholds]
    return (
        boxes.op_on("NonMaxSuppression", *batched, max_output_size.cast(I64), *limits)
        .select(2, 1)
        .cast(I32)
    )


def pad_selection(x: Term, max_output_size: Term) -> Term:
    """Extend the indices or the scores of the kept boxes with zeros."""
    zeros = x.op_on(
        "Expand", x.build.constant(0, x.value.dtype), max_output_size.cast(I64).reshape(1)
    )
    indices = arange(x.build, x.shape[0]).op("Unsqueeze", [1])
    return zeros.op("ScatterND", indices, x)
