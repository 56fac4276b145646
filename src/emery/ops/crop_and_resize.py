"""CropAndResize, as TensorFlow defines it and onnxruntime copies it, decomposed into Gathers."""

import functools
import operator

import numpy as np

from emery.base.dtypes import F32, I32, I64
from emery.ops.assertions import check_range
from emery.ops.checks import check_choice, check_rank, check_shape
from emery.ops.terms import Term, arange


def crop_and_resize(
    x: Term,
    boxes: Term,
    box_indices: Term,
    size: Term,
    method: str,
    extrapolation_value: float,
    has_exact_ends: bool = False,
) -> Term:
    """Sample boxes of NHWC images at `size` points, in f32. A box is (y1, x1, y2, x2), from 0 to 1.

    In TensorFlow, rounding can put the last point outside the image though the box ends on its
    edge. With `has_exact_ends`, the first and last points are exactly the box's ends.
    """
    check_choice("the method", method, ("bilinear", "nearest"))
    check_rank(x.value, 4, 4)
    build, (batch, height, width, depth) = x.build, x.shape
    with build.requirements_for("Gather") as context:
        check_shape(context, box_indices.value, box_indices.value.size)
        check_shape(context, boxes.value, box_indices.value.size, 4)
        check_shape(context, size.value, 2)
    message = "a box is in image {}, but there are {}"
    images = Term(build, check_range(build, box_indices.value, 0, batch - 1, message, batch))
    message = "a crop has the size {}, but must have a positive one"
    lengths = Term(build, check_range(build, size.value, 1, np.iinfo(I32).max, message))
    taps, inside = [], []  # For each axis: (positions, weights) pairs, and a mask.
    for axis, extent in enumerate((height, width)):
        start, end = (boxes.select(axis + side, 1).op("Unsqueeze", [1]) for side in (0, 2))
        last = Term(build, build.size(extent - 1)).cast(F32)
        points = _space_points(start, end, last, lengths.select(axis), has_exact_ends)
        points = points.op("Unsqueeze", [2 - axis])
        inside.append((points >= 0) & (points <= last))
        taps.append(_taps(inside[-1].where(points, 0), method))
    pixels = x.reshape(batch * height * width, depth)
    first_rows = images.op("Unsqueeze", [1, 2]) * build.size(height)
    parts = (
        pixels.op("Gather", (first_rows + row) * build.size(width) + column).cast(F32)
        * (row_weight * column_weight).op("Unsqueeze", [3])
        for row, row_weight in taps[0]
        for column, column_weight in taps[1]
    )
    is_inside = (inside[0] & inside[1]).op("Unsqueeze", [3])
    return is_inside.where(functools.reduce(operator.add, parts), extrapolation_value)


def _space_points(start: Term, end: Term, last: Term, count: Term, has_exact_ends: bool) -> Term:
    """Return `count` coordinates for each box, from its start to its end. One is at its middle."""
    start, end = start.cast(F32), end.cast(F32)
    steps, intervals = arange(start.build, count.value).cast(F32), (count - 1).cast(F32)
    spaced = start * last + steps * ((end - start) * last / intervals)
    if has_exact_ends:
        spaced = steps.equals(0).where(
            start * last, steps.equals(intervals).where(end * last, spaced)
        )
    return (intervals > 0).where(spaced, (start + end) * 0.5 * last)


def _taps(points: Term, method: str) -> list[tuple[Term, Term]]:
    """Return the positions that each point reads along one axis, with their weights."""
    if method == "nearest":
        return [((points + 0.5).op("Floor").cast(I64), points * 0 + 1)]
    before = points.op("Floor")
    fraction = points - before
    return [(before.cast(I64), 1 - fraction), (points.op("Ceil").cast(I64), fraction)]
