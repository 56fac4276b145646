"""Decide by a cost model when to use Winograd convolution, and with which transforms."""

import functools
import itertools
import math
import operator
from dataclasses import replace

import numpy as np

from emery.backends.cpu.kernels.winograd_matrices import (
    WinogradTransform,
    max_integer_result,
    tile_window,
)
from emery.backends.cpu.microkernels.multipliers import Int16Dot
from emery.backends.cpu.microkernels.protocols import WeightFormat, k_per_word
from emery.backends.cpu.microkernels.weight_formats.block_scaled import INT16_WEIGHTS
from emery.backends.cpu.microkernels.weight_formats.dense import F32_WEIGHTS, DenseWeights
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import I16, I32, I64
from emery.base.target import Target, has_pmaddwd
from emery.base.window import Window
from emery.ir.graph import Node
from emery.passes.exactness import has_integer_filters

Transforms = tuple[WinogradTransform, ...]


# The candidates for an axis, as outputs and taps, by the filter's taps.
_BY_TAPS = {1: [], 2: [(3, 2), (4, 2)], 3: [(2, 3), (4, 3)], 5: [(2, 5), (4, 5)]}
_INTEGER_BY_TAPS = {2: [(3, 2)], 3: [(2, 3), (4, 3)], 5: [(2, 5)]}
# A filter of any other length is split into parts, which needs as many outputs as taps.
_OTHER_TAPS = [(4, 4)]
_MAX_ERROR_GROWTH = 5.5  # The limit on the product of the axes' `error_growth`.
_MAX_AXES = 3  # Every combination of their transforms is tried.
# A 1-D convolution with more after it stays direct: a deep stack that generates a waveform
# magnifies early rounding errors a hundredfold or more.
_MAX_LATER_1D_CONVOLUTIONS = 11
# Each later layer may magnify an error, so a deep network's first layers can cause most of it. They
# get a tighter limit. Depths count convolutions.
_DEEP_NETWORK, _FIRST_LAYERS, _MAX_FIRST_ERROR_GROWTH = 32, 6, 2.0


def typical_size(builder: PlanBuilder, size: Size) -> int:
    sizes = {
        n: builder.typical_sizes.get(n, tuning.WINOGRAD_TYPICAL_SIZE)
        for n in dim.symbols_of([size])
    }
    return max(dim.evaluate(size, sizes), 1)


def _typical_window(builder: PlanBuilder, window: Window) -> Window:
    """The window with a typical value for each symbolic size. Its strides must be 1."""
    inputs, outputs = [], []
    for axis, size in enumerate(window.output_shape):
        typical = typical_size(builder, size)
        is_wide = window.rank > 1 and window.dilations[axis] >= tuning.MIN_WIDE_DILATION
        if is_wide and not isinstance(size, int):
            typical = min(typical, tuning.WIDELY_DILATED_MAP_SIZE)
        outputs.append(typical)
        inputs.append(dim.maximum(typical + window.input_shape[axis] - size, 0))
    return replace(window, input_shape=(*inputs,), output_shape=(*outputs,))


def _share_outside_padding(window: Window) -> float:
    """The share of its taps that direct convolution computes, since it skips those in padding.

    Only all the rows of a register tile together can skip a tap, so only dilated axes count.
    """
    share = 1.0
    for axis, dilation in enumerate(window.dilations):
        if dilation > 1:
            size, count, before = dim.static_shape(
                (window.input_shape[axis], window.output_shape[axis], window.pads_before[axis])
            )
            starts = range(-before, window.kernel_shape[axis] * dilation - before, dilation)
            inside = sum(max(min(start + count, size) - max(start, 0), 0) for start in starts)
            share *= inside / (len(starts) * count)
    return share


def choose_transforms(
    builder: PlanBuilder,
    node: Node,
    window: Window,
    direct: WeightFormat = F32_WEIGHTS,
    min_gain: float = tuning.MIN_WINOGRAD_GAIN,
) -> Transforms | None:
    """Choose each axis's transform by its cost for one image, or None for direct convolution.

    `direct` is the format that direct convolution would have. For floats, transforms that would
    magnify rounding errors too much for this layer's depth are left out, and a convolution that
    may have to be exact gets none.
    """
    weights = node.operands[1].array
    if weights is None or set(window.strides) != {1} or window.rank > _MAX_AXES:
        return None
    if builder.precision == "strict" or set(window.kernel_shape) == {1}:
        return None
    typical = _typical_window(builder, window)
    # The planes are at least as long as the dilation, however short the result is.
    if any(map(operator.gt, window.dilations, dim.static_shape(typical.output_shape))):
        return None
    is_integer = direct.result_dtype == I32
    usable = (
        _exact_transforms(builder.target, weights)
        if is_integer
        else _accurate_transforms(builder, node, window)
    )
    layer = builder.target, typical, *weights.shape[:2]
    transforms = builder.memoize(_fastest_transforms, *layer, direct, usable, min_gain)
    is_exact = transforms is None or (not is_integer and has_integer_filters(weights))
    return None if is_exact else transforms


def transformed_format(direct: WeightFormat) -> WeightFormat:
    """The format of the transformed weights. Those of int8 need 16 bits."""
    return DenseWeights(Int16Dot(), I16) if direct.result_dtype == I32 else direct


def _accurate_transforms(
    builder: PlanBuilder, node: Node, window: Window
) -> tuple[Transforms, ...]:
    later = builder.later_convolutions[node]
    is_early_1d = window.rank == 1 and later > _MAX_LATER_1D_CONVOLUTIONS
    if is_early_1d or node.output in builder.exact_values:
        return ()
    is_first = later > max(_DEEP_NETWORK, builder.max_later_convolutions - _FIRST_LAYERS)
    max_growth = _MAX_FIRST_ERROR_GROWTH if is_first else _MAX_ERROR_GROWTH
    candidates = _candidates(window.kernel_shape, is_integer=False)
    return tuple(each for each in candidates if _error_growth(each) <= max_growth)


def _exact_transforms(target: Target, weights: np.ndarray) -> tuple[Transforms, ...]:
    """The integer transforms that give these i8 filters' sums with any u8 pixels."""
    if not has_pmaddwd(target) or weights.shape[1] % tuning.INTEGER_WINOGRAD_CHANNELS:
        return ()
    filters = weights.reshape(len(weights), -1)
    sums = (bound(filters, 0).sum(1, I64) for bound in (np.minimum, np.maximum))
    largest = 255 * max(abs(each).max() for each in sums)
    candidates = _candidates(weights.shape[2:], is_integer=True)
    return tuple(each for each in candidates if largest < max_integer_result(each))


@functools.cache
def _candidates(kernel_shape: tuple[int, ...], is_integer: bool) -> list[Transforms]:
    """Every choice that transforms one axis or two."""

    def for_axis(taps: int) -> list[WinogradTransform]:
        sizes = _INTEGER_BY_TAPS.get(taps, []) if is_integer else _BY_TAPS.get(taps, _OTHER_TAPS)
        return [WinogradTransform(*each, is_integer) for each in [(1, 1), *sizes]]

    choices = itertools.product(*map(for_axis, kernel_shape))
    return [choice for choice in choices if 1 <= _transformed_axes(choice) <= 2]


def _transformed_axes(transforms: Transforms) -> int:
    return sum(transform.taps > 1 for transform in transforms)


@functools.cache
def _error_growth(transforms: Transforms) -> float:
    return math.prod(transform.error_growth for transform in transforms)


def _fastest_transforms(
    target: Target,
    window: Window,
    out_channels: int,
    channels: int,
    direct: WeightFormat,
    usable: tuple[Transforms, ...],
    min_gain: float,
) -> Transforms | None:
    """Estimate the cycles of every usable choice, and compare the best with direct."""
    inputs, outputs = (dim.ceil_divide(n, target.lanes) + 1 for n in (channels, out_channels))
    n = dim.round_up(out_channels, target.lanes)

    def cycles(transforms: Transforms) -> float:
        weights = transformed_format(direct) if _transformed_axes(transforms) else direct
        tiles = tile_window(window, transforms)
        planes = math.prod(transform.tile_size for transform in transforms)
        m = math.prod(dim.static_shape(tiles.output_shape))
        k = tiles.tap_count * channels
        # A column is bound by two vector instructions a cycle, or by the arrival of its weights.
        iterations = k / weights.multiplier.speedup(target) + tuning.WINOGRAD_OVERHEAD_K
        nbytes = k * weights.panel_dtype.itemsize / k_per_word(weights)
        column = (
            m * iterations / (2 * target.lanes),
            nbytes / tuning.WINOGRAD_WEIGHT_BYTES_PER_CYCLE,
        )
        each_tile = (
            (inputs + outputs) * _transformed_axes(transforms) * tuning.WINOGRAD_TRANSFORM_CYCLES
        )
        if weights == INT16_WEIGHTS:
            each_tile += inputs * tuning.WINOGRAD_QUANTIZING_CYCLES
        return planes * (n * max(column) + m * each_tile)

    if not usable:
        return None
    best, identity = min(usable, key=cycles), (WinogradTransform(1, 1),) * window.rank
    direct_cycles = cycles(identity) * _share_outside_padding(window)
    return best if cycles(best) * min_gain < direct_cycles else None
