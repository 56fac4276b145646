"""Resizing, cropping and the choice of boxes."""

from emery.base.dtypes import F32, I32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import arithmetic, images
from emery.formats.common.operands import sizes
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.operators.registry import converts
from emery.ops.checks import check_choice, check_rank
from emery.ops.terms import Term, arange

_CUBIC_STEPS = 1024  # TensorFlow looks its weights up in a table of this length.


@converts("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
def _resize(
    x: Term,
    size: Term,
    *,
    node: Node,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Term:
    check_rank(x.value, 4, 4)
    if node.kind == "ResizeNearestNeighbor":
        return images.nearest(x, size, align_corners, half_pixel_centers)
    resize = images.bilinear if node.kind == "ResizeBilinear" else _bicubic
    return resize(x.cast(F32), size, align_corners, half_pixel_centers)


def _bicubic(x: Term, size: Term, aligns_corners: bool, by_centers: bool) -> Term:
    """By centers it has another curve, and leaves out what lies beyond the edges."""
    slope = -0.5 if by_centers else -0.75
    for axis in (2, 1):
        places = images.source_places(x, size, axis, aligns_corners, by_centers) - by_centers / 2
        before, last = places.op("Floor"), x.build.size(x.shape[axis] - 1)
        fraction = ((places - before) * _CUBIC_STEPS).op("Round") / _CUBIC_STEPS
        weights, rows = [], []
        for tap in range(-1, 3):
            d, at = (fraction - tap).op("Abs"), before.cast(I64) + tap
            near = ((slope + 2) * d - (slope + 3)) * d * d + 1
            weight = near if tap in (0, 1) else ((d - 5) * d + 8) * d * slope - 4 * slope
            weight = ((at >= 0) & (at <= last)).where(weight, 0) if by_centers else weight
            weights.append(weight.op("Unsqueeze", [*range(1, 4 - axis)]))
            rows.append(x.op("Gather", at.op("Min", last).op("Max", 0), axis=axis))
        total = arithmetic.total(*weights)
        x = arithmetic.total(*(row * (w / total) for row, w in zip(rows, weights, strict=True)))
    return x


@converts("CropAndResize")
def _crop(
    x: Term,
    boxes: Term,
    owners: Term,
    size: Term,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Term:
    check_choice("method", method, ("bilinear", "nearest"))
    build, (batch, height, width, depth) = x.build, x.shape
    taps, outside = [], []
    for axis, (length, extent) in enumerate(zip(sizes(size, 2), (height, width), strict=True)):
        start, end = (boxes.select(axis + side, 1).op("Unsqueeze", [1]) for side in (0, 2))
        last, gaps = (Term(build, build.size(n - 1)).cast(F32) for n in (extent, length))
        spread = start * last + arange(build, length).cast(F32) * ((end - start) * last / gaps)
        places = (gaps > 0).where(spread, (start + end) * 0.5 * last).op("Unsqueeze", [2 - axis])
        outside.append((places < 0) | (places > last))
        places = places.op("Max", 0).op("Min", last)
        if method == "nearest":
            taps.append([((places + 0.5).op("Floor"), places * 0 + 1)])
        else:
            share = places - places.op("Floor")
            taps.append([(places.op("Floor"), 1 - share), (places.op("Ceil"), share)])
    pixels = x.reshape(batch * height * width, depth)
    first_rows = owners.cast(I64).op("Unsqueeze", [1, 2]) * build.size(height)
    parts = (
        pixels.op(
            "Gather", (first_rows + row.cast(I64)) * build.size(width) + column.cast(I64)
        ).cast(F32)
        * (down * across).op("Unsqueeze", [3])
        for row, down in taps[0]
        for column, across in taps[1]
    )
    is_outside = (outside[0] | outside[1]).op("Unsqueeze", [3])
    return is_outside.where(extrapolation_value, arithmetic.total(*parts))


def _survivors(boxes: Term, scores: Term, most: Term, *thresholds: Term | float) -> Term:
    rows = boxes.op("Unsqueeze", [0]), scores.op("Unsqueeze", [0, 1])
    limits = [t if isinstance(t, Term) else boxes.build.constant(t, F32) for t in thresholds]
    return boxes.op_on("NonMaxSuppression", *rows, most.cast(I64), *limits).select(2, 1).cast(I32)


def _padded(x: Term, most: Term, pads: bool) -> Term:
    if not pads:
        return x
    zeros = x.op_on("Expand", x.build.constant(0, x.value.dtype), most.cast(I64).reshape(1))
    places = arange(x.build, x.shape[0]).op("Unsqueeze", [1])
    return zeros.op("ScatterND", places, x)


@converts("NonMaxSuppression")
def _suppress(boxes: Term, scores: Term, most: Term, *, iou_threshold: float = 0.5) -> Term:
    return _survivors(boxes, scores, most, iou_threshold)


@converts(
    "NonMaxSuppressionV2",
    "NonMaxSuppressionV3",
    "NonMaxSuppressionV4",
    outputs="selected_indices valid_outputs",
)
def _suppress_by_inputs(
    boxes: Term, scores: Term, most: Term, *thresholds: Term, pad_to_max_output_size: bool = False
) -> list[Term]:
    chosen = _survivors(boxes, scores, most, *thresholds)
    return [_padded(chosen, most, pad_to_max_output_size), chosen.op("Size").cast(I32)]


@converts("NonMaxSuppressionV5", outputs="selected_indices selected_scores valid_outputs")
def _suppress_with_scores(
    boxes: Term,
    scores: Term,
    most: Term,
    overlap: Term,
    least: Term,
    softness: Term,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Term]:
    if softness.value.scalar != 0:
        raise UnsupportedOperatorError("it suppresses softly")
    chosen = _survivors(boxes, scores, most, overlap, least)
    both = (_padded(x, most, pad_to_max_output_size) for x in (chosen, scores.op("Gather", chosen)))
    return [*both, chosen.op("Size").cast(I32)]
