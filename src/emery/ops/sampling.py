"""Operators that read an image at positions which another tensor gives."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, FLOATS, NUMBERS
from emery.base.errors import DimensionMismatchError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import check_choice, check_positive, check_rank, check_shape, common_dtype
from emery.ops.registry import composite, operator
from emery.ops.spatial import conv_type
from emery.ops.special import widened
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers, sliding_window

_CUBIC = -0.75

# Along one axis: a position in the image, and its weight.
Tap = tuple[ndarray, ndarray]


def weighted_samples(images: ndarray, taps: Sequence[Sequence[Tap]]) -> ndarray:
    """[batch][channels][*points], from [batch][channels][*space]. Outside it, an image is zero."""
    batch, channels, *sides = images.shape
    rows = np.moveaxis(images, 1, -1).reshape(batch * math.prod(sides), channels)
    total: Any = 0
    for corner in itertools.product(*taps):
        row = np.arange(batch).reshape(-1, *[1] * (corner[0][0].ndim - 1))
        share: Any = 1
        for (at, weight), side in zip(corner, sides, strict=True):
            inside = (at >= 0) & (at < side)
            row = row * side + np.where(inside, at, 0).astype(np.intp)
            share = share * np.where(inside, weight, 0)
        total = total + np.where(share[..., None] == 0, 0, rows[row] * share[..., None])
    return np.moveaxis(total, -1, 1)


def linear_taps(places: ndarray) -> list[Tap]:
    first = np.floor(places)
    return [(first, first + 1 - places), (first + 1, places - first)]


def _cubic_taps(places: ndarray) -> list[Tap]:
    def weight(distance: ndarray, is_near: bool) -> ndarray:
        if is_near:
            return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    first = np.floor(places)
    return [(first + k, weight(np.abs(first + k - places), k in (0, 1))) for k in (-1, 0, 1, 2)]


def _confined(places: ndarray, side: int, padding_mode: str, align_corners: int) -> ndarray:
    if padding_mode == "reflection":
        low, span = (0.0, side - 1) if align_corners else (-0.5, side)
        places = low + span - np.abs((places - low) % (2 * span) - span) if span else places * 0
    return places if padding_mode == "zeros" else np.clip(places, 0, side - 1)


def _grid_sample_type(
    context: InferenceContext, x: Value, grid: Value, *, mode: str, padding_mode: str, **_: int
) -> TensorType:
    check_choice("mode", mode, ("linear", "nearest", "cubic", "bilinear", "bicubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank(x, 3)
    check_rank(grid, x.rank, x.rank)
    common_dtype([grid], FLOATS)
    check_shape(context, grid, x.shape[0], *grid.shape[1:-1], x.rank - 2)
    return TensorType(common_dtype([x], NUMBERS), (*x.shape[:2], *grid.shape[1:-1]))


@operator("GridSample", _grid_sample_type, cost=costs.unforeseeable)
def grid_sample(
    x: ndarray,
    grid: ndarray,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> ndarray:
    taps = []
    for side, unit in zip(x.shape[2:], np.moveaxis(widened(grid), -1, 0)[::-1], strict=True):
        places = (unit + 1) / 2 * (side - 1) if align_corners else ((unit + 1) * side - 1) / 2
        if mode.endswith("cubic"):
            rule = side, padding_mode, align_corners
            taps.append([(_confined(at, *rule), weight) for at, weight in _cubic_taps(places)])
            continue
        places = _confined(places, side, padding_mode, align_corners)
        nearest = [(np.rint(places), np.ones_like(places))]
        taps.append(nearest if mode == "nearest" else linear_taps(places))
    return weighted_samples(widened(x), taps)


@composite("AffineGrid")
def affine_grid(build: GraphBuilder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    check_rank(theta, 3, 3)
    common_dtype([theta], FLOATS)
    rank = size.size - 2 if isinstance(size.size, int) else theta.shape[1]
    if not isinstance(rank, int) or rank not in (2, 3):
        raise DimensionMismatchError(f"{size!r} must have 4 or 5 elements")
    with build.requiring("AffineGrid") as context:
        check_shape(context, theta, theta.shape[0], rank, rank + 1)
        check_shape(context, size, rank + 2)
    real = F64 if theta.dtype == F64 else F32
    columns = Term(build, theta).cast(real).reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = columns.select(rank, rank + 2)
    for axis in range(rank):
        side = Term(build, size).select(2 + axis)
        at, count = arange(build, side.value).cast(real), side.cast(real)
        unit = at * 2 / (count - 1).op("Max", 1) - 1 if align_corners else (at * 2 + 1) / count - 1
        grid += unit.reshape(*unit.shape, *[1] * (rank - axis)) * columns.select(
            rank - 1 - axis, rank + 2
        )
    return grid.cast(theta.dtype).value


def _deform_type(
    context: InferenceContext,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int,
    **attributes: Any,
) -> TensorType:
    check_positive(offset_group=offset_group)
    common_dtype([x, offset, mask], FLOATS)
    result = conv_type(context, x, weights, bias, auto_pad="NOTSET", **attributes)
    (batch, _, *places), taps = result.shape, offset_group * math.prod(weights.shape[2:])
    check_shape(context, offset, batch, taps * len(places), *places)
    check_shape(context, mask, batch, taps, *places)
    return result


@operator("DeformConv", _deform_type, cost=costs.unforeseeable)
def deform_conv(
    x: ndarray,
    weights: ndarray,
    offset: ndarray,
    bias: ndarray | None = None,
    mask: ndarray | None = None,
    *,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    offset_group: int = 1,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    (batch, channels, *sides), (filters, depth, *kernel) = x.shape, weights.shape
    window: Any = sliding_window(
        tuple(sides),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad="NOTSET",
    )
    images, taps, points = batch * offset_group, window.tap_count, math.prod(window.output_shape)
    shifts = widened(offset).reshape(images, taps, window.rank, points)
    tap_at, result_at = (
        np.indices(s).reshape(window.rank, -1) for s in (kernel, window.output_shape)
    )
    places = (
        (
            tap_at[axis, :, None] * window.dilations[axis]
            + result_at[axis] * window.strides[axis]
            - window.pads_before[axis]
        ).astype(shifts.dtype)
        + shifts[:, :, axis]
        for axis in range(window.rank)
    )
    grouped = widened(x).reshape(images, channels // offset_group, *sides)
    columns = weighted_samples(grouped, list(map(linear_taps, places)))
    if mask is not None:
        columns = columns * widened(mask).reshape(images, 1, taps, points)
    matrices = widened(weights).reshape(group, filters // group, depth * taps)
    result = (matrices @ columns.reshape(batch, group, depth * taps, points)).reshape(
        batch, filters, points
    )
    return (result if bias is None else result + widened(bias)[:, None]).reshape(
        batch, filters, *window.output_shape
    )
