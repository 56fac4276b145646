"""GridSample, AffineGrid and DeformConv: sampling an image at computed coordinates."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, FLOATS, NUMBERS
from emery.base.errors import DimensionMismatchError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import costs
from emery.ops.checks import check_choice, check_positive, check_rank, check_shape, common_dtype
from emery.ops.conv_pool import conv_type, spatial
from emery.ops.registry import composite, operator
from emery.ops.special import widen_half
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers, sliding_window

_CUBIC_COEFF_A = -0.75  # The parameter of Keys' cubic filter. Resize has the same default.

# One interpolation tap along one axis: each point's position in the image, and its weight.
Tap = tuple[ndarray, ndarray]


def _interpolate(images: ndarray, taps: Sequence[Sequence[Tap]]) -> ndarray:
    """Interpolate [batch][channels][*spatial] to [batch][channels][*points].

    `taps` lists the taps of each spatial axis. Positions outside the image read as zero.
    """
    batch, channels, *spatial_shape = images.shape
    if 0 in spatial_shape:
        return np.zeros((batch, channels, *taps[0][0][0].shape[1:]), images.dtype)
    rows = np.moveaxis(images, 1, -1).reshape(batch * math.prod(spatial_shape), channels)
    total: Any = 0
    for corner in itertools.product(*taps):
        row = np.arange(batch).reshape(-1, *[1] * (corner[0][0].ndim - 1))
        corner_weight: Any = 1
        for (position, weight), size in zip(corner, spatial_shape, strict=True):
            inside = (position >= 0) & (position < size)
            row = row * size + np.where(inside, position, 0).astype(np.intp)
            corner_weight = corner_weight * np.where(inside, weight, 0)
        total = total + np.where(
            corner_weight[..., None] == 0, 0, rows[row] * corner_weight[..., None]
        )
    return np.moveaxis(total, -1, 1)


def _linear_taps(coordinates: ndarray) -> list[Tap]:
    first = np.floor(coordinates)
    return [(first, first + 1 - coordinates), (first + 1, coordinates - first)]


def _cubic_taps(coordinates: ndarray) -> list[Tap]:
    def weight(distance: ndarray, is_near: bool) -> ndarray:
        a = _CUBIC_COEFF_A
        if is_near:
            return ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * a

    first = np.floor(coordinates)
    return [
        (first + k, weight(np.abs(first + k - coordinates), k in (0, 1))) for k in (-1, 0, 1, 2)
    ]


def _apply_padding_mode(
    coordinates: ndarray, size: int, padding_mode: str, align_corners: int
) -> ndarray:
    """Map coordinates outside an axis back into it, unless `padding_mode` is zeros."""
    if padding_mode == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        coordinates = (
            low + span - np.abs((coordinates - low) % (2 * span) - span)
            if span
            else coordinates * 0
        )
    return coordinates if padding_mode == "zeros" else np.clip(coordinates, 0, size - 1)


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


@spatial("GridSample", _grid_sample_type, cost=costs.unbounded)
def grid_sample(
    x: ndarray,
    grid: ndarray,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> ndarray:
    taps = []
    for size, normalized in zip(
        x.shape[2:], np.moveaxis(widen_half(grid), -1, 0)[::-1], strict=True
    ):
        coordinates = (
            (normalized + 1) / 2 * (size - 1)
            if align_corners
            else ((normalized + 1) * size - 1) / 2
        )
        if mode.endswith("cubic"):
            padding = size, padding_mode, align_corners
            taps.append(
                [
                    (_apply_padding_mode(position, *padding), weight)
                    for position, weight in _cubic_taps(coordinates)
                ]
            )
            continue
        coordinates = _apply_padding_mode(coordinates, size, padding_mode, align_corners)
        nearest = [(np.rint(coordinates), np.ones_like(coordinates))]
        taps.append(nearest if mode == "nearest" else _linear_taps(coordinates))
    return _interpolate(widen_half(x), taps)


@composite("AffineGrid")
def affine_grid(build: GraphBuilder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    check_rank(theta, 3, 3)
    common_dtype([theta], FLOATS)
    rank = size.size - 2 if isinstance(size.size, int) else theta.shape[1]
    if not isinstance(rank, int) or rank not in (2, 3):
        raise DimensionMismatchError(f"{size!r} must have 4 or 5 elements")
    with build.requirements_for("AffineGrid") as context:
        check_shape(context, theta, theta.shape[0], rank, rank + 1)
        check_shape(context, size, rank + 2)
    compute_dtype = F64 if theta.dtype == F64 else F32
    columns = (
        Term(build, theta).cast(compute_dtype).reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    )
    grid = columns.select(rank, rank + 2)
    for axis in range(rank):
        axis_size = Term(build, size).select(2 + axis)
        index = arange(build, axis_size.value).cast(compute_dtype)
        count = axis_size.cast(compute_dtype)
        normalized = (
            index * 2 / (count - 1).op("Max", 1) - 1
            if align_corners
            else (index * 2 + 1) / count - 1
        )
        along_axis = normalized.reshape(*normalized.shape, *[1] * (rank - axis))
        grid += along_axis * columns.select(rank - 1 - axis, rank + 2)
    return grid.cast(theta.dtype).value


def _deform_conv_type(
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
    batch, _, *spatial_shape = result.shape
    whole_groups = x.shape[1] // offset_group * offset_group
    context.require_equal(x.shape[1], whole_groups, "the channels and a multiple of offset_group")
    taps = offset_group * math.prod(weights.shape[2:])
    check_shape(context, offset, batch, taps * len(spatial_shape), *spatial_shape)
    check_shape(context, mask, batch, taps, *spatial_shape)
    return result


@operator("DeformConv", _deform_conv_type, cost=costs.unbounded)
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
    batch, channels, *spatial_shape = x.shape
    out_channels, group_channels, *kernel = weights.shape
    window: Any = sliding_window(
        tuple(spatial_shape),
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad="NOTSET",
    )
    images = batch * offset_group
    taps = window.tap_count
    points = math.prod(window.output_shape)
    offsets = widen_half(offset).reshape(images, taps, window.rank, points)
    tap_indices, output_indices = (
        np.indices(s).reshape(window.rank, -1) for s in (kernel, window.output_shape)
    )
    coordinates = (
        (
            tap_indices[axis, :, None] * window.dilations[axis]
            + output_indices[axis] * window.strides[axis]
            - window.pads_before[axis]
        ).astype(offsets.dtype)
        + offsets[:, :, axis]
        for axis in range(window.rank)
    )
    grouped = widen_half(x).reshape(images, channels // offset_group, *spatial_shape)
    columns = _interpolate(grouped, list(map(_linear_taps, coordinates)))
    if mask is not None:
        columns = columns * widen_half(mask).reshape(images, 1, taps, points)
    matrices = widen_half(weights).reshape(group, out_channels // group, group_channels * taps)
    result = matrices @ columns.reshape(batch, group, group_channels * taps, points)
    result = result.reshape(batch, out_channels, points)
    if bias is not None:
        result = result + widen_half(bias)[:, None]
    return result.reshape(batch, out_channels, *window.output_shape)


def _sample_groups_type(_: InferenceContext, x: Value, coordinates: Value) -> TensorType:
    return TensorType(x.dtype, (*coordinates.shape[:-1], x.shape[-1]))


@operator("SampleGroups", _sample_groups_type, Trait.INTERNAL, cost=costs.unbounded)
def _sample_groups(x: ndarray, coordinates: ndarray) -> ndarray:
    """Interpolate [batch][*spatial][group][channel] linearly, with zeros around it.

    The coordinates count pixels, and are [batch][*points][group][spatial axis].
    """
    batch, *spatial_shape, groups, channels = x.shape
    points = coordinates.shape[1:-2]
    images = np.moveaxis(x, (-2, -1), (1, 2)).reshape(batch * groups, channels, *spatial_shape)
    by_axis = np.moveaxis(coordinates, (-1, -2), (0, 2))
    by_axis = by_axis.reshape(len(spatial_shape), batch * groups, *points)
    samples = _interpolate(images, list(map(_linear_taps, by_axis)))
    return np.moveaxis(samples.reshape(batch, groups, channels, *points), (1, 2), (-2, -1))
