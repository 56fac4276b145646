"""Decide by a cost model when to use Winograd convolution, and lower it to its three steps."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.gemm import Gemm
from emery.backends.cpu.kernels.winograd import (
    WinogradInput,
    WinogradOutput,
    WinogradTransform,
    tile_window,
)
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.splitting import even_split
from emery.backends.cpu.strip_mining import in_strips
from emery.backends.cpu.weight_packing import pack_panels
from emery.base import dim, host, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32
from emery.base.target import Target
from emery.base.window import Window
from emery.ir.graph import Node
from emery.passes.exactness import has_integer_filters
from emery.plan.strides import contiguous_strides
from emery.plan.views import Buffer, View

Transforms = tuple[WinogradTransform, ...]


_IDENTITY = WinogradTransform(1, 1)
# The candidates for an axis, by its taps.
_BY_TAPS = {
    1: [],
    2: [WinogradTransform(3, 2), WinogradTransform(4, 2)],
    3: [WinogradTransform(2, 3), WinogradTransform(4, 3)],
    5: [WinogradTransform(2, 5), WinogradTransform(4, 5)],
}
# A filter of any other length is split into parts, which needs as many outputs as taps.
_FOR_OTHER_TAPS = [WinogradTransform(4, 4)]
_MAX_ERROR_GROWTH = 5.5  # The limit on the product of the axes' `error_growth`.
_MAX_AXES = 3  # Every combination of their transforms is tried.
# A 1-D convolution with more after it stays direct: a deep stack that generates a waveform
# magnifies early rounding errors a hundredfold or more.
_MAX_LATER_1D_CONVOLUTIONS = 11
# Each later layer may magnify an error, so a deep network's first layers can cause most of it. They
# get a tighter limit. Depths count convolutions.
_DEEP_NETWORK, _FIRST_LAYERS, _MAX_FIRST_ERROR_GROWTH = 32, 6, 2.0


def _typical_size(builder: PlanBuilder, size: Size) -> int:
    sizes = {
        n: builder.typical_sizes.get(n, tuning.WINOGRAD_TYPICAL_SIZE)
        for n in dim.symbols_of([size])
    }
    return max(dim.evaluate(size, sizes), 1)


def _typical_window(builder: PlanBuilder, window: Window) -> Window:
    """The window with a typical value for each symbolic size. Its strides must be 1."""
    inputs, outputs = [], []
    for axis, size in enumerate(window.output_shape):
        typical = _typical_size(builder, size)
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
    builder: PlanBuilder, node: Node, window: Window, min_gain: float = tuning.MIN_WINOGRAD_GAIN
) -> Transforms | None:
    """Choose each axis's transform by its cost for one image, or None for direct convolution.

    Transforms that would magnify rounding errors too much for this layer's depth are left out,
    and a convolution that may have to be exact gets none.
    """
    weights = node.operands[1].array
    later = builder.later_convolutions[node]
    is_early_1d = window.rank == 1 and later > _MAX_LATER_1D_CONVOLUTIONS
    if weights is None or set(window.strides) != {1} or is_early_1d or window.rank > _MAX_AXES:
        return None
    if builder.precision == "strict" or node.output in builder.exact_values:
        return None
    typical = _typical_window(builder, window)
    # The planes are at least as long as the dilation, however short the result is.
    if any(map(operator.gt, window.dilations, dim.static_shape(typical.output_shape))):
        return None
    is_first = later > max(_DEEP_NETWORK, builder.max_later_convolutions - _FIRST_LAYERS)
    max_growth = _MAX_FIRST_ERROR_GROWTH if is_first else _MAX_ERROR_GROWTH
    transforms = builder.memoize(
        _fastest_transforms, builder.target, typical, *weights.shape[:2], min_gain, max_growth
    )
    return None if transforms is None or has_integer_filters(weights) else transforms


def _fastest_transforms(
    target: Target,
    window: Window,
    out_channels: int,
    channels: int,
    min_gain: float,
    max_growth: float,
) -> Transforms | None:
    """Estimate the cycles of every usable choice, and compare the best with direct."""
    vectors = sum(dim.ceil_divide(count, target.lanes) + 1 for count in (channels, out_channels))
    n = dim.round_up(out_channels, target.lanes)

    def cycles(transforms: Transforms) -> float:
        tiles = tile_window(window, transforms)
        planes = math.prod(transform.tile_size for transform in transforms)
        m = math.prod(dim.static_shape(tiles.output_shape))
        k = tiles.tap_count * channels
        # A column is bound by two vector FMAs a cycle, or by the arrival of its weights.
        compute = m * (k + tuning.WINOGRAD_OVERHEAD_K) / (2 * target.lanes)
        gemm = n * max(compute, k * F32.itemsize / tuning.WINOGRAD_WEIGHT_BYTES_PER_CYCLE)
        axes = sum(transform != _IDENTITY for transform in transforms)
        return planes * (gemm + m * vectors * axes * tuning.WINOGRAD_TRANSFORM_CYCLES)

    direct = (_IDENTITY,) * window.rank
    choices = ([_IDENTITY, *_BY_TAPS.get(taps, _FOR_OTHER_TAPS)] for taps in window.kernel_shape)
    best = min((c for c in itertools.product(*choices) if _is_usable(c, max_growth)), key=cycles)
    direct_cycles = cycles(direct) * _share_outside_padding(window)
    return best if cycles(best) * min_gain < direct_cycles else None


@functools.cache
def _is_usable(transforms: Transforms, max_growth: float) -> bool:
    """Whether at most two axes are transformed, and their error growth is within bounds."""
    transformed = [transform for transform in transforms if transform != _IDENTITY]
    return len(transformed) <= 2 and math.prod(t.error_growth for t in transformed) <= max_growth


def lower(
    builder: PlanBuilder,
    source: View,
    weights: np.ndarray,
    window: Window,
    epilogue: Epilogue,
    transforms: Transforms,
    flops: Size,
) -> None:
    """Add the input transform, the GEMM and the output transform, strip-mined if they are large."""
    out_channels, channels = weights.shape[:2]
    source = builder.contiguous_rows(source)
    register_tile = choose_tile(builder.target, out_channels)
    tiles = builder.memoize(tile_window, window, transforms)
    planes = math.prod(transform.tile_size for transform in transforms)
    b_shape = (
        planes,
        dim.ceil_divide(out_channels, register_tile.nr),
        tiles.tap_count * channels,
        register_tile.nr,
    )
    b = builder.deferred_constant(
        F32, b_shape, functools.partial(_transform_weights, weights, transforms)
    )
    zeros = builder.constant(np.zeros(channels, F32))
    formula, operands = epilogue.build()

    def add_steps(
        source: View, window: Window, operands: list[View], allocate: Callable[..., View]
    ) -> None:
        """Add the three steps, for the whole convolution or for one strip of it."""
        batch = source.shape[0]
        tiles = builder.memoize(tile_window, window, transforms)

        def allocate_planes(grid: Shape, width: int) -> View:
            plane = (batch, *grid, width)
            strides = builder.memoize(_plane_strides, plane)
            return View(allocate(F32, (planes, strides[0])).buffer, (planes, *plane), strides)

        inputs = allocate_planes(tiles.input_shape, channels)
        products = allocate_planes(tiles.output_shape, out_channels)
        input_transform = WinogradInput(
            transforms, batch, channels, window, source.strides[:-1], inputs.strides[0]
        )
        builder.add_kernel(input_transform, [source, zeros, inputs], "Winograd input")
        # Neighboring tiles are contiguous, so the parts along the last axis make one longer K.
        merged_taps = tiles.kernel_shape[-1] if tiles.dilations[-1] == 1 else 1
        gemm = Gemm(
            batch=(planes,),
            m=products.shape[1:-1],
            k=channels * merged_taps,
            n=out_channels,
            a_strides=inputs.strides[:-1],
            b_strides=b.strides[:1],
            is_b_packed=True,
            tile=register_tile,
            epilogue=Formula((Instruction(Leaf.RESULT, F32),), (products.access,)),
            window=replace(
                tiles,
                kernel_shape=(*tiles.kernel_shape[:-1], tiles.kernel_shape[-1] // merged_taps),
            ),
        )
        builder.add_kernel(gemm, [inputs, b, products], "Winograd GEMM", flops)
        output_transform = WinogradOutput(
            transforms, batch, out_channels, window, products.strides[0], formula
        )
        builder.add_kernel(output_transform, [products, *operands], "Winograd output")

    tile_bytes = planes * (channels + out_channels) * F32.itemsize
    count = math.prod(_typical_size(builder, size) for size in tiles.output_shape)
    is_large = count * tile_bytes > tuning.MAX_UNSPLIT_WINOGRAD_STRIPS * tuning.WINOGRAD_STRIP_BYTES
    if not is_large or math.prod(b_shape) * F32.itemsize > tuning.MAX_WINOGRAD_STRIP_WEIGHT_BYTES:
        add_steps(source, window, operands, lambda *type_: Buffer(*type_).view)
        return
    max_tiles = max(tuning.WINOGRAD_STRIP_BYTES // tile_bytes, tuning.MIN_WINOGRAD_CACHED_TILES)
    lengths = builder.memoize(_strip_lengths, window, transforms, max_tiles)
    with in_strips(
        builder, (source.shape[0], *window.output_shape), (1, *lengths), flops, "Winograd"
    ) as strip:
        image, *spans = strip.spans
        pads = tuple(pad - span.start for pad, span in zip(window.pads_before, spans, strict=True))
        strip_window = replace(
            window, output_shape=tuple(span.length for span in spans), pads_before=pads
        )
        add_steps(
            source.slice(0, *image), strip_window, list(map(strip.slice, operands)), strip.temporary
        )


def _plane_strides(plane: Shape) -> Shape:
    return (dim.product(plane) + tuning.WINOGRAD_PLANE_SKEW, *contiguous_strides(plane))


def _strip_lengths(window: Window, transforms: Transforms, max_tiles: int) -> Shape:
    """The size of a strip, in whole Winograd tiles: at most `max_tiles`, and fewer for threads."""
    tiles = tile_window(window, transforms)
    for_threads = dim.maximum(
        dim.product(tiles.output_shape) // tuning.MIN_WINOGRAD_STRIPS,
        tuning.MIN_WINOGRAD_STRIP_TILES,
    )
    budget = dim.minimum(for_threads, max_tiles)
    lengths = []
    for axis in reversed(range(window.rank)):
        dilation = window.dilations[axis]
        # If strips overlap along an outer axis, some of the budget is left for that axis.
        overlaps = max(tiles.kernel_shape[:axis], default=1) > 1
        wanted = budget // (tuning.WINOGRAD_OVERLAP_DIVISOR if overlaps else 1)
        _, length = even_split(tiles.output_shape[axis] // dilation, wanted // dilation)
        count = dim.maximum(length, 1) * dilation
        lengths.append(count * transforms[axis].outputs)
        budget = dim.maximum(budget // count, 1)
    return tuple(reversed(lengths))


def _transform_weights(weights: np.ndarray, transforms: Transforms, output: np.ndarray) -> None:
    """Transform weights [N][channel][taps] into `output`, [plane][panel][part][channel][NR]."""
    taps, rank = weights.shape[2:], len(transforms)
    missing = [
        (0, -count % transform.taps) for count, transform in zip(taps, transforms, strict=True)
    ]
    padded = np.pad(weights, [(0, 0), (0, 0), *missing]) if np.any(missing) else weights
    split = padded.reshape(
        *weights.shape[:2],
        *(
            n
            for t, size in zip(transforms, padded.shape[2:], strict=True)
            for n in (size // t.taps, t.taps)
        ),
    )
    # From [N][channel][part, tap of each axis] to [taps][parts][channel][N].
    ordered = split.transpose(*range(3, 2 * rank + 2, 2), *range(2, 2 * rank + 2, 2), 1, 0)
    matrix = functools.reduce(
        np.kron, (transform.matrices.weights for transform in transforms)
    ).astype(F32)
    panels = pack_panels(ordered, output.shape[-1], k_axes=rank + 1)
    np.matmul(matrix, panels.reshape(matrix.shape[1], -1), out=output.reshape(len(output), -1))
    host.release_pages(weights)
