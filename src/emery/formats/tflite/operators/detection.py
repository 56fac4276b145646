"""NMS, and the custom operator that ends an SSD: it decodes boxes, and keeps the best."""

from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.base.errors import ModelError
from emery.formats.common.detection import pad_selection, select_boxes
from emery.formats.tflite.flexbuffer import read_numbers
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators.registry import converts
from emery.ops.checks import check_rank, require_static
from emery.ops.terms import Term

_COUNTS = ("max_detections", "max_classes_per_detection", "detections_per_class", "num_classes")


class _Options(NamedTuple):
    """The operator's options, with the values that LiteRT gives to missing ones."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    num_classes: int = 0
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


class _Detections(NamedTuple):
    """The boxes that were kept, best first. Each has a row of classes, and one of their scores."""

    boxes: Term
    classes: Term
    scores: Term


def _read_options(operator: TfliteOperator) -> _Options:
    numbers = read_numbers(operator.options["custom"], _Options._field_defaults)
    options = _Options._make(numbers.values())
    for name in _COUNTS:
        is_unused = name == "detections_per_class" and not options.use_regular_nms
        if not (is_unused or 0 < numbers[name] < 2**31):
            raise ModelError(f"its option {name} is {numbers[name]}")
    if not 0 < options.nms_iou_threshold <= 1:
        raise ModelError(f"its option nms_iou_threshold is {options.nms_iou_threshold}")
    return options


def _decode_boxes(encodings: Term, anchors: Term, options: _Options) -> Term:
    """Turn (y, x, height, width) relative to the anchors into (ymin, xmin, ymax, xmax)."""
    # One coordinate at a time, so that vectors run along the anchors.
    offsets, anchors = encodings.transpose(1, 0), anchors.transpose(1, 0)
    build, sizes = encodings.build, anchors.slice(0, 2, 4)
    center_scales = build.constant([[options.y_scale], [options.x_scale]], F32)
    size_scales = build.constant([[options.h_scale], [options.w_scale]], F32)
    centers = offsets.slice(0, 0, 2) / center_scales * sizes + anchors.slice(0, 0, 2)
    halves = (offsets.slice(0, 2, 4) / size_scales).op("Exp") * 0.5 * sizes
    return (centers - halves).op("Concat", centers + halves, axis=0).transpose(1, 0)


def _suppress(boxes: Term, scores: Term, limit: int, options: _Options) -> Term:
    """Apply NMS to scores of [class][anchor], and return a row of (class, anchor) for each box."""
    # A score that equals the threshold passes here, unlike in ONNX.
    with np.errstate(over="ignore"):
        min_score = np.nextafter(np.float32(options.nms_score_threshold), -np.inf)
    thresholds = (boxes.build.constant(x, F32) for x in (options.nms_iou_threshold, min_score))
    boxes, scores = (x.op("Unsqueeze", [0]) for x in (boxes, scores))
    return boxes.op("NonMaxSuppression", scores, [limit], *thresholds).slice(1, 1, 3)


def _fast_nms(boxes: Term, scores: Term, options: _Options) -> _Detections:
    """Suppress boxes by their best scores, whatever their classes."""
    best = scores.op("ReduceMax", [1], keepdims=1).transpose(1, 0)
    kept = _suppress(boxes, best, options.max_detections, options).select(1, 1)
    count = min(options.max_classes_per_detection, options.num_classes)
    top_scores, classes = scores.op("Gather", kept).op_outputs("TopK", [count])
    return _Detections(boxes.op("Gather", kept), classes, top_scores)


def _regular_nms(boxes: Term, scores: Term, options: _Options) -> _Detections:
    """Suppress the boxes of each class, and then take the best of all classes."""
    by_class = scores.transpose(1, 0)
    limit = min(options.detections_per_class, options.max_detections)
    kept = _suppress(boxes, by_class, limit, options)
    count = dim.minimum(kept.shape[0], options.max_detections)
    top_scores, ranks = by_class.op("GatherND", kept).op_outputs("TopK", boxes.build.sizes([count]))
    best = kept.op("Gather", ranks)
    classes, anchors = best.slice(1, 0, 1), best.select(1, 1)
    return _Detections(boxes.op("Gather", anchors), classes, top_scores.reshape(count, 1))


def _pad_to(x: Term, *shape: Size) -> Term:
    """Append zeros to the leading axes, until they have these sizes."""
    ends = [size - present for size, present in zip(shape, x.shape, strict=False)]
    return x.op("Pad", x.build.sizes([*[0] * len(ends), *ends]), None, [*range(len(ends))])


@converts("custom 'TFLite_Detection_PostProcess'")
def _detection_post_process(
    operator: TfliteOperator, encodings: Term, scores: Term, anchors: Term
) -> list[Term]:
    """Return the boxes, classes and scores, padded with zeros, and the number of detections."""
    options = _read_options(operator)
    for x, rank in ((encodings, 3), (scores, 3), (anchors, 2)):
        check_rank(x.value, rank, rank)
    anchor_count, columns = anchors.shape[0], require_static(scores.shape[2], "the class count")
    if columns - options.num_classes not in (0, 1):  # The first column may be the background.
        raise ModelError(f"it has {options.num_classes} classes, but scores for {columns}")
    # Any further numbers are keypoints.
    if (width := require_static(encodings.shape[2], "the size of a box's encoding")) < 4:
        raise ModelError(f"a box is encoded in {width} numbers, but needs 4")
    encodings, anchors = encodings.reshape(anchor_count, width), anchors.reshape(anchor_count, 4)
    boxes = _decode_boxes(encodings, anchors, options)
    scores = scores.reshape(anchor_count, columns).slice(1, columns - options.num_classes, columns)
    found = (_regular_nms if options.use_regular_nms else _fast_nms)(boxes, scores, options)
    count, class_count = found.classes.shape
    repeated = found.boxes.reshape(count, 1, 4).op("Expand", [1, class_count, 1])
    rows = options.max_detections * options.max_classes_per_detection
    shape = (
        (rows, 1)
        if options.use_regular_nms
        else (options.max_detections, options.max_classes_per_detection)
    )
    padded = (_pad_to(x.cast(F32), *shape) for x in (repeated, found.classes, found.scores))
    total = Term(boxes.build, boxes.build.sizes([count])).cast(F32)
    return [*(x.reshape(1, rows, *x.shape[2:]) for x in padded), total]


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(
    operator: TfliteOperator, boxes: Term, scores: Term, max_output_size: Term, *thresholds: Term
) -> list[Term]:
    selected = select_boxes(boxes, scores, max_output_size, *thresholds)
    kept = (
        [selected] if operator.opcode.endswith("V4") else [selected, scores.op("Gather", selected)]
    )
    return [*(pad_selection(x, max_output_size) for x in kept), selected.op("Size")]
