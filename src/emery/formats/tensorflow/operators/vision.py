"""Resizing, cropping and non-maximum suppression."""

from emery.base.dtypes import F32, I32, I64
from emery.formats.common import arithmetic, detection, images
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.ops.checks import check_rank
from emery.ops.crop_and_resize import crop_and_resize
from emery.ops.terms import Term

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


@converts("NonMaxSuppression")
def _nms(boxes: Term, scores: Term, max_output_size: Term, *, iou_threshold: float = 0.5) -> Term:
    return detection.select_boxes(boxes, scores, max_output_size, iou_threshold)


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
    selected = detection.select_boxes(boxes, scores, max_output_size, *thresholds)
    return [
        detection.pad_selection(selected, max_output_size) if pad_to_max_output_size else selected,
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
    selected = detection.select_boxes(
        boxes, scores, max_output_size, iou_threshold, score_threshold, soft_nms_sigma
    )
    both = (
        detection.pad_selection(x, max_output_size) if pad_to_max_output_size else x
        for x in (selected, scores.op("Gather", selected))
    )
    return [*both, selected.op("Size").cast(I32)]
