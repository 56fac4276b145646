"""Operators on boxes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ExecutionError
from emery.base.memory import check_memory_fits
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import (
    INDEX_DTYPES,
    check_choice,
    check_positive,
    check_rank,
    check_scalar,
    check_shape,
    common_dtype,
)
from emery.ops.indexing import checked_indices
from emery.ops.registry import operator
from emery.ops.special import widened
from emery.ops.windows import per_axis


def _suppression_type(
    context: InferenceContext, boxes: Value, scores: Value, *limits: Value | None, **_: int
) -> TensorType:
    common_dtype([boxes, scores], FLOATS)
    check_rank(scores, 3, 3)
    check_shape(context, boxes, scores.shape[0], scores.shape[2], 4)
    for limit in limits:
        check_scalar(context, limit if limit and limit.size != 0 else None)
    return TensorType(I64, (*context.data_dependent_shape(1), 3))


@operator("NonMaxSuppression", _suppression_type, cost=costs.unforeseeable)
def non_max_suppression(
    boxes: ndarray,
    scores: ndarray,
    max_output_boxes_per_class: ndarray | None = None,
    iou_threshold: ndarray | None = None,
    score_threshold: ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> ndarray:
    def setting(given: ndarray | None, default: float) -> Any:
        return default if given is None or not given.size else given.reshape(())

    most, overlap = setting(max_output_boxes_per_class, 0), setting(iou_threshold, 0)
    first, second = widened(boxes[..., :2]), widened(boxes[..., 2:])
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    passing = scores > setting(score_threshold, -np.inf)
    found = [np.empty((0, 3), I64)]
    for image, kind in np.argwhere(passing.any(-1)):
        candidates = np.flatnonzero(passing[image, kind])
        ranked = candidates[np.argsort(-scores[image, kind, candidates], stable=True)]
        kept = ranked[_survivors(corners[image, ranked].T, most, overlap)]
        found.append(np.stack(np.broadcast_arrays(image, kind, kept), -1))
    return np.concatenate(found)


def _survivors(corners: ndarray, most: int, overlap: float) -> list[int]:
    """Of boxes ranked best first, given as a row for each of their four sides."""
    kept: list[int] = []
    numbers, areas = np.arange(corners.shape[1]), (corners[2:] - corners[:2]).prod(0)
    while len(kept) < most and numbers.size:
        kept.append(numbers[0])
        best, rest = corners[:, :1], corners[:, 1:]
        sides = np.minimum(best[2:], rest[2:]) - np.maximum(best[:2], rest[:2])
        shared = np.maximum(sides, 0).prod(0)
        stays = ~(shared / (areas[0] + areas[1:] - shared) > overlap)
        corners, numbers, areas = rest[:, stays], numbers[1:][stays], areas[1:][stays]
    return kept


def _align_type(
    context: InferenceContext,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    **_: float,
) -> TensorType:
    check_choice("mode", mode, ("avg", "max"))
    check_choice(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        ("half_pixel", "output_half_pixel"),
    )
    check_positive(output_height=output_height, output_width=output_width)
    check_rank(x, 4, 4)
    common_dtype([batch_indices], INDEX_DTYPES)
    check_rank(batch_indices, 1, 1)
    check_shape(context, rois, batch_indices.size, 4)
    shape = (rois.shape[0], x.shape[1], output_height, output_width)
    return TensorType(common_dtype([x, rois], FLOATS), shape)


def _bin_weights(
    start: Any, span: Any, bins: int, samples: int, side: int
) -> tuple[ndarray, ndarray]:
    """Along one axis, as [bin][tap]: the pixels that the samples lie between, and their weights."""
    if not np.isfinite(span):
        raise ExecutionError(f"a region's size is {span}")
    count = max(samples if samples > 0 else math.ceil(span / bins), 1)
    check_memory_fits(64 * bins * count)
    places = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count) * (span / bins)
    counts = (places >= -1) & (places <= side) & (samples > 0 or span > 0)
    places = np.clip(np.nan_to_num(places), 0, side - 1)
    low = places.astype(np.intp)
    pixels = np.concatenate([low, np.minimum(low + 1, side - 1)], 1)
    return pixels, np.concatenate([(low + 1 - places) * counts, (places - low) * counts], 1)


@operator("RoiAlign", _align_type, cost=costs.unforeseeable)
def roi_align(
    x: ndarray,
    rois: ndarray,
    batch_indices: ndarray,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> ndarray:
    x, is_centered = widened(x), coordinate_transformation_mode == "half_pixel"
    corners = widened(rois) * spatial_scale - 0.5 * is_centered
    spans = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if is_centered else 1)
    result = np.empty((len(rois), x.shape[1], output_height, output_width), x.dtype)
    pool = _average_of_bins if mode == "avg" else _maximum_of_bins
    for at, image in enumerate(checked_indices(batch_indices, len(x))):
        rows = _bin_weights(corners[at, 1], spans[at, 1], output_height, sampling_ratio, x.shape[2])
        columns = _bin_weights(
            corners[at, 0], spans[at, 0], output_width, sampling_ratio, x.shape[3]
        )
        result[at] = pool(x[image], rows, columns)
    return result


def _average_of_bins(image: ndarray, *axes: tuple[ndarray, ndarray]) -> ndarray:
    matrices, region = [], []
    for pixels, weights in axes:
        first = pixels.min()
        matrix = np.zeros((len(pixels), pixels.max() + 1 - first), image.dtype)
        np.add.at(matrix, (np.arange(len(pixels))[:, None], pixels - first), weights)
        matrices.append(matrix / (pixels.shape[1] // 2))
        region.append(slice(first, pixels.max() + 1))
    return matrices[0] @ image[:, *region] @ matrices[1].T


def _maximum_of_bins(image: ndarray, *axes: tuple[ndarray, ndarray]) -> ndarray:
    """ONNX takes the largest of the weighted corners, not of the interpolated samples."""
    (rows, row_weights), (columns, column_weights) = axes
    check_memory_fits(16 * len(image) * rows.size * columns.size)
    weights = row_weights[:, :, None, None] * column_weights
    return (image[:, rows[:, :, None, None], columns] * weights).max((2, 4))


def _roi_pool_type(
    context: InferenceContext, x: Value, rois: Value, *, pooled_shape: Sequence[int], **_: float
) -> TensorType:
    check_rank(x, 4, 4)
    check_rank(rois, 2, 2)
    check_shape(context, rois, rois.shape[0], 5)
    shape = (rois.shape[0], x.shape[1], *per_axis("pooled_shape", pooled_shape, 2, 1))
    return TensorType(common_dtype([x, rois], FLOATS), shape)


@operator("MaxRoiPool", _roi_pool_type, cost=costs.unforeseeable)
def max_roi_pool(
    x: ndarray, rois: ndarray, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> ndarray:
    scaled = widened(rois[:, 1:]) * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for at, image in enumerate(checked_indices(rois[:, 0].astype(I64), len(x))):
        pooled, is_empty = widened(x[image]), []
        for axis, (first, last), bins in zip(
            (1, 2), corners[at].reshape(2, 2).T[::-1], pooled_shape, strict=True
        ):
            edges = np.arange(bins + 1, dtype=scaled.dtype) * (max(last - first + 1, 1) / bins)
            side = pooled.shape[axis]
            starts, ends = (
                np.clip(e + first, 0, side).astype(I64)
                for e in (np.floor(edges[:-1]), np.ceil(edges[1:]))
            )
            taps = starts[:, None] + np.arange(max((ends - starts).max(), 1))
            taps = np.clip(np.minimum(taps, ends[:, None] - 1), 0, side - 1)
            pooled = np.take(pooled, taps, axis).max(axis + 1)
            is_empty.append(ends <= starts)
        result[at] = np.where(is_empty[0][:, None] | is_empty[1], 0, pooled)
    return result
