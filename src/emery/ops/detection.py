"""Object detection operators: NonMaxSuppression, RoiAlign and MaxRoiPool."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ExecutionError
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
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
from emery.ops.indexing import check_indices
from emery.ops.registry import operator
from emery.ops.special import widen_half
from emery.ops.windows import per_axis_attribute


def _nms_type(
    context: InferenceContext, boxes: Value, scores: Value, *thresholds: Value | None, **_: int
) -> TensorType:
    common_dtype([boxes, scores], FLOATS)
    check_rank(scores, 3, 3)
    check_shape(context, boxes, scores.shape[0], scores.shape[2], 4)
    for threshold in thresholds:
        check_scalar(context, threshold if threshold and threshold.size != 0 else None)
    return TensorType(I64, (*context.data_dependent_shape(1), 3))


@operator("NonMaxSuppression", _nms_type, cost=costs.unbounded)
def non_max_suppression(
    boxes: ndarray,
    scores: ndarray,
    max_output_boxes_per_class: ndarray | None = None,
    iou_threshold: ndarray | None = None,
    score_threshold: ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> ndarray:
    def scalar_or(given: ndarray | None, default: float | None) -> Any:
        return default if given is None or not given.size else given.reshape(())

    max_boxes, max_iou = scalar_or(max_output_boxes_per_class, 0), scalar_or(iou_threshold, 0)
    first, second = widen_half(boxes[..., :2]), widen_half(boxes[..., 2:])
    if center_point_box:  # A box with a negative size overlaps no other.
        corners = np.concatenate([first - second / 2, first + second / 2], -1)
    else:
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    min_score = scalar_or(score_threshold, None)
    passing = np.ones(scores.shape, bool) if min_score is None else scores > min_score
    results = [np.empty((0, 3), I64)]
    for batch_index, class_index in np.argwhere(passing.any(-1)):
        candidates = np.flatnonzero(passing[batch_index, class_index])
        ranked = candidates[np.argsort(-scores[batch_index, class_index, candidates], stable=True)]
        selected = ranked[_greedy_nms(corners[batch_index, ranked].T, max_boxes, max_iou)]
        results.append(np.stack(np.broadcast_arrays(batch_index, class_index, selected), -1))
    return np.concatenate(results)


def _greedy_nms(corners: ndarray, max_boxes: int, max_iou: float) -> list[int]:
    """Run greedy NMS on boxes sorted by descending score, and return the indices selected.

    `corners` is [4][box]: the two minimum coordinates, and then the two maximum ones.
    """
    selected: list[int] = []
    indices, areas = np.arange(corners.shape[1]), (corners[2:] - corners[:2]).prod(0)
    while len(selected) < max_boxes and indices.size:
        selected.append(indices[0])
        best, rest = corners[:, :1], corners[:, 1:]
        sides = np.minimum(best[2:], rest[2:]) - np.maximum(best[:2], rest[:2])
        intersection = np.maximum(sides, 0).prod(0)
        survives = ~(intersection / (areas[0] + areas[1:] - intersection) > max_iou)
        corners, indices, areas = rest[:, survives], indices[1:][survives], areas[1:][survives]
    return selected


def _roi_align_type(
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
    start: Any, roi_size: Any, bins: int, samples: int, size: int
) -> tuple[ndarray, ndarray]:
    """Return the pixels and interpolation weights of each RoiAlign bin along one axis.

    Both are [bin][2 * samples], since each sample is between two pixels.
    """
    if not np.isfinite(start) or not np.isfinite(roi_size):
        raise ExecutionError("a region is not finite")
    if not size:
        raise ExecutionError("a region cannot be sampled from an empty image")
    bin_size = roi_size / bins
    count = max(samples if samples > 0 else math.ceil(bin_size), 1)
    check_memory_fits(64 * bins * count)  # About eight temporaries of 8 bytes per sample.
    # Rounding decides whether a sample on the border counts, so this is onnxruntime's order.
    bin_starts = start + np.arange(bins, dtype=start.dtype)[:, None] * bin_size
    positions = bin_starts + (np.arange(count, dtype=start.dtype) + 0.5) * bin_size / count
    is_valid = (positions >= -1) & (positions <= size) & (samples > 0 or roi_size > 0)
    positions = np.clip(np.nan_to_num(positions), 0, size - 1)
    low = positions.astype(np.intp)
    pixels = np.concatenate([low, np.minimum(low + 1, size - 1)], 1)
    weights = np.concatenate([(low + 1 - positions) * is_valid, (positions - low) * is_valid], 1)
    return pixels, weights


@operator("RoiAlign", _roi_align_type, cost=costs.unbounded)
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
    x = widen_half(x)
    is_centered = coordinate_transformation_mode == "half_pixel"
    corners = widen_half(rois) * spatial_scale - 0.5 * is_centered
    roi_sizes = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if is_centered else 1)
    result = np.empty((len(rois), x.shape[1], output_height, output_width), x.dtype)
    pool = _average_bins if mode == "avg" else _max_bins
    for i, image in enumerate(check_indices(batch_indices, len(x))):
        rows = _bin_weights(
            corners[i, 1], roi_sizes[i, 1], output_height, sampling_ratio, x.shape[2]
        )
        columns = _bin_weights(
            corners[i, 0], roi_sizes[i, 0], output_width, sampling_ratio, x.shape[3]
        )
        result[i] = pool(x[image], rows, columns)
    return result


def _average_bins(image: ndarray, *axes: tuple[ndarray, ndarray]) -> ndarray:
    """Average each bin's samples, along one axis and then the other."""
    for pixels, weights in axes:
        check_memory_fits(16 * len(image) * pixels.size * image.shape[2])
        image = np.einsum("cbtx,bt->cxb", image[:, pixels], weights / (pixels.shape[1] // 2))
    return image


def _max_bins(image: ndarray, *axes: tuple[ndarray, ndarray]) -> ndarray:
    """Take each bin's maximum: as in ONNX, of the weighted corners, not of the samples."""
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
    shape = (rois.shape[0], x.shape[1], *per_axis_attribute("pooled_shape", pooled_shape, 2, 1))
    return TensorType(common_dtype([x, rois], FLOATS), shape)


@operator("MaxRoiPool", _roi_pool_type, cost=costs.unbounded)
def max_roi_pool(
    x: ndarray, rois: ndarray, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> ndarray:
    scaled = widen_half(rois[:, 1:]) * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for i, image in enumerate(check_indices(rois[:, 0].astype(I64), len(x))):
        pooled, is_empty = widen_half(x[image]), []
        for axis, (first, last), bins in zip(
            (1, 2), corners[i].reshape(2, 2).T[::-1], pooled_shape, strict=True
        ):
            edges = np.arange(bins + 1, dtype=scaled.dtype) * (max(last - first + 1, 1) / bins)
            size = pooled.shape[axis]
            starts, ends = (
                np.clip(e + first, 0, size).astype(I64)
                for e in (np.floor(edges[:-1]), np.ceil(edges[1:]))
            )
            taps = starts[:, None] + np.arange(max((ends - starts).max(), 1))
            taps = np.clip(np.minimum(taps, ends[:, None] - 1), 0, size - 1)
            pooled = np.take(pooled, taps, axis).max(axis + 1)
            is_empty.append(ends <= starts)
        result[i] = np.where(is_empty[0][:, None] | is_empty[1], 0, pooled)
    return result
