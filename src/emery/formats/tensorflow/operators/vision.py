"""Resizing, cropping and non-maximum suppression."""

import math

from emery.base.dtypes import F32, I32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import arithmetic, images
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.ops.checks import check_rank
from emery.ops.crop_and_resize import crop_and_resize
from emery.ops.terms import Term, arange

_CUBIC_TABLE_SIZE = 1024  # TensorFlow looks its weights up in a table of this length.


@converts("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
def _resize(
    x: Term,
    size: Term,
    *,
    node: TfNode,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Term:
    check_rank(x.value, 4, 4)
    if node.op_type == "ResizeNearestNeighbor":
        return images.resize_nearest(x, size, align_corners, half_pixel_centers)
    resize = images.resize_bilinear if node.op_type == "ResizeBilinear" else _resize_bicubic
    return resize(x.cast(F32), size, align_corners, half_pixel_centers)


def _resize_bicubic(x: Term, size: Term, align_corners: bool, half_pixel_centers: bool) -> Term:
    """Resize as TensorFlow does.

    With half-pixel centers it uses another cubic coefficient, and ignores taps beyond the edges.
    """
    coefficient = -0.5 if half_pixel_centers else -0.75
    for axis in (2, 1):
        coordinates = (
            images.source_coordinates(x, size, axis, align_corners, half_pixel_centers)
            - half_pixel_centers / 2
        )
        before, last = coordinates.op("Floor"), x.build.size(x.shape[axis] - 1)
        fraction = ((coordinates - before) * _CUBIC_TABLE_SIZE).op("Round") / _CUBIC_TABLE_SIZE
        weights, rows = [], []
        for tap in range(-1, 3):
            d, index = (fraction - tap).op("Abs"), before.cast(I64) + tap
            near = ((coefficient + 2) * d - (coefficient + 3)) * d * d + 1
            weight = (
                near if tap in (0, 1) else ((d - 5) * d + 8) * d * coefficient - 4 * coefficient
            )
            weight = (
                ((index >= 0) & (index <= last)).where(weight, 0) if half_pixel_centers else weight
            )
            weights.append(weight.op("Unsqueeze", [*range(1, 4 - axis)]))
            rows.append(x.op("Gather", index.op("Min", last).op("Max", 0), axis=axis))
        total = arithmetic.add_n(*weights)
        x = arithmetic.add_n(*(row * (w / total) for row, w in zip(rows, weights, strict=True)))
    return x


@converts("CropAndResize")
def _crop_and_resize(
    x: Term,
    boxes: Term,
    box_indices: Term,
    size: Term,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Term:
    return crop_and_resize(x, boxes, box_indices, size, method, extrapolation_value)


def _select_boxes(
    boxes: Term,
    scores: Term,
    max_output_size: Term,
    iou_threshold: Term | float,
    score_threshold: Term | float = -math.inf,
) -> Term:
    """Return the indices of the boxes that non-maximum suppression keeps.

    Unlike in ONNX, a score of NaN or -infinity never passes, even with no threshold.
    """
    thresholds = iou_threshold, score_threshold
    batched = boxes.op("Unsqueeze", [0]), scores.op("Unsqueeze", [0, 1])
    limits = [t if isinstance(t, Term) else boxes.build.constant(t, F32) for t in thresholds]
    return (
        boxes.op_on("NonMaxSuppression", *batched, max_output_size.cast(I64), *limits)
        .select(2, 1)
        .cast(I32)
    )


def _pad_output(x: Term, max_output_size: Term, should_pad: bool) -> Term:
    if not should_pad:
        return x
    zeros = x.op_on(
        "Expand", x.build.constant(0, x.value.dtype), max_output_size.cast(I64).reshape(1)
    )
    indices = arange(x.build, x.shape[0]).op("Unsqueeze", [1])
    return zeros.op("ScatterND", indices, x)


@converts("NonMaxSuppression")
def _nms(boxes: Term, scores: Term, max_output_size: Term, *, iou_threshold: float = 0.5) -> Term:
    return _select_boxes(boxes, scores, max_output_size, iou_threshold)


@converts(
    "NonMaxSuppressionV2",
    "NonMaxSuppressionV3",
    "NonMaxSuppressionV4",
    outputs="selected_indices valid_outputs",
)
def _nms_v2(
    boxes: Term,
    scores: Term,
    max_output_size: Term,
    *thresholds: Term,
    pad_to_max_output_size: bool = False,
) -> list[Term]:
    selected = _select_boxes(boxes, scores, max_output_size, *thresholds)
    return [
        _pad_output(selected, max_output_size, pad_to_max_output_size),
        selected.op("Size").cast(I32),
    ]


@converts("NonMaxSuppressionV5", outputs="selected_indices selected_scores valid_outputs")
def _nms_v5(
    boxes: Term,
    scores: Term,
    max_output_size: Term,
    iou_threshold: Term,
    score_threshold: Term,
    soft_nms_sigma: Term,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Term]:
    if soft_nms_sigma.value.scalar != 0:
        raise UnsupportedOperatorError("Soft-NMS (a nonzero `soft_nms_sigma`) is not supported")
    selected = _select_boxes(boxes, scores, max_output_size, iou_threshold, score_threshold)
    both = (
        _pad_output(x, max_output_size, pad_to_max_output_size)
        for x in (selected, scores.op("Gather", selected))
    )
    return [*both, selected.op("Size").cast(I32)]
