"""When Winograd's convolution pays, and its three steps."""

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
from emery.backends.cpu.kernels.winograd import WinogradTransform, WinogradInput, WinogradOutput, tile_window
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.strip_mining import even_length, in_strips
from emery.backends.cpu.weight_packing import pack_panels
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32
from emery.base.window import Window
from emery.codegen.target import Target
from emery.ir.graph import Node
from emery.plan.strides import contiguous_strides
from emery.plan.views import Buffer, View

Transforms = tuple[WinogradTransform, ...]

_IDENTITY = WinogradTransform(1, 1)
_BY_TAPS = {
    1: [],
    2: [WinogradTransform(3, 2), WinogradTransform(4, 2)],
    3: [WinogradTransform(2, 3), WinogradTransform(4, 3)],
    5: [WinogradTransform(2, 5), WinogradTransform(4, 5)],
}
_FOR_OTHER_TAPS = [WinogradTransform(4, 4)]
_MAX_ERROR_GROWTH = 5.5
_MAX_AXES = 3  # Every combination of their tilings is tried.
# A deep stack that makes a waveform magnifies early rounding errors a hundredfold and more.
_MAX_LATER_CONVOLUTIONS = 11
# Each later layer may magnify an error, so a deep network's first layers can cause most of it.
_DEEP_NETWORK, _FIRST_LAYERS, _MAX_FIRST_ERROR_GROWTH = 32, 6, 2.0

# The cost model, in cycles of one core. Weights are taken to come from main memory.
_WEIGHT_BYTES_PER_CYCLE = 5
_TRANSFORM_CYCLES_PER_VECTOR = 2.8  # For each axis transformed.
_TILE_OVERHEAD_DEPTH = 12
_LEAST_GAIN = 1.1
_TYPICAL_SYMBOL = 512

# Planes start this many elements off a power of two apart, or they would share cache sets.
_PLANE_SKEW = 16
# Strips keep the planes in the L2 cache, but each reads all the weights again.
_STRIP_BYTES = 192 * 1024
_LEAST_STRIP_PATCHES = 12
_LEAST_STRIPS = 8
_MOST_REREAD_BYTES = 2**20


def _typical_size(builder: PlanBuilder, size: Size) -> int:
    sizes = {n: builder.typical_sizes.get(n, _TYPICAL_SYMBOL) for n in dim.symbols_of([size])}
    return max(dim.evaluate(size, sizes), 1)


def choose_transforms(
    builder: PlanBuilder, node: Node, window: Window, least_gain: float = _LEAST_GAIN
) -> Transforms | None:
    """The fastest tiling of each axis for one image, if it beats direct convolution."""
    weights = node.operands[1].array
    later = builder.convolutions_after[node]
    is_early = window.rank == 1 and later > _MAX_LATER_CONVOLUTIONS
    if weights is None or set(window.strides) != {1} or is_early or window.rank > _MAX_AXES:
        return None
    typical = replace(
        window, output_shape=tuple(_typical_size(builder, size) for size in window.output_shape)
    )
    # The planes are at least as long as the dilation, however short the result is.
    if any(map(operator.gt, window.dilations, dim.static_shape(typical.output_shape))):
        return None
    is_first = later > max(_DEEP_NETWORK, builder.most_convolutions_after - _FIRST_LAYERS)
    growth = _MAX_FIRST_ERROR_GROWTH if is_first else _MAX_ERROR_GROWTH
    return builder.memoize(_fastest_transforms, builder.target, typical, *weights.shape[:2], least_gain, growth)


def _fastest_transforms(
    target: Target, window: Window, filters: int, channels: int, least_gain: float, growth: float
) -> Transforms | None:
    vectors = sum(-(-count // target.lanes) + 1 for count in (channels, filters))
    columns = -(-filters // target.lanes) * target.lanes

    def cycles(tilings: Transforms) -> float:
        patches, planes = tile_window(window, tilings), math.prod(t.tile_size for t in tilings)
        rows, depth = (
            math.prod(dim.static_shape(patches.output_shape)),
            patches.tap_count * channels,
        )
        multiplying = rows * (depth + _TILE_OVERHEAD_DEPTH) / (2 * target.lanes)
        product = columns * max(multiplying, depth * F32.itemsize / _WEIGHT_BYTES_PER_CYCLE)
        axes = sum(tiling != _IDENTITY for tiling in tilings)
        return planes * (product + rows * vectors * axes * _TRANSFORM_CYCLES_PER_VECTOR)

    direct = (_IDENTITY,) * window.rank
    choices = ([_IDENTITY, *_BY_TAPS.get(taps, _FOR_OTHER_TAPS)] for taps in window.kernel_shape)
    best = min((c for c in itertools.product(*choices) if _is_usable(c, growth)), key=cycles)
    return best if cycles(best) * least_gain < cycles(direct) else None


@functools.cache
def _is_usable(tilings: Transforms, most_growth: float) -> bool:
    transformed = [tiling for tiling in tilings if tiling != _IDENTITY]
    return len(transformed) <= 2 and math.prod(t.error_growth for t in transformed) <= most_growth


def lower(
    builder: PlanBuilder,
    source: View,
    weights: np.ndarray,
    window: Window,
    epilogue: Epilogue,
    tilings: Transforms,
    flops: Size,
) -> None:
    (filters, channels), source = weights.shape[:2], builder.contiguous_rows(source)
    tile, patches = (
        choose_tile(builder.target, filters),
        builder.memoize(tile_window, window, tilings),
    )
    planes = math.prod(tiling.tile_size for tiling in tilings)
    shape = (planes, -(-filters // tile.nr), patches.tap_count * channels, tile.nr)
    right = builder.deferred_constant(F32, shape, functools.partial(_transform_weights, weights, tilings))
    zeros = builder.constant(np.zeros(channels, F32))
    formula, operands = epilogue.build()

    def run(source: View, window: Window, operands: list[View], new: Callable[..., View]) -> None:
        batch, patches = source.shape[0], builder.memoize(tile_window, window, tilings)

        def new_planes(grid: Shape, width: int) -> View:
            strides = builder.memoize(_plane_strides, inner := (batch, *grid, width))
            return View(new(F32, (planes, strides[0])).buffer, (planes, *inner), strides)

        inputs, products = (
            new_planes(patches.input_shape, channels),
            new_planes(patches.output_shape, filters),
        )
        before = WinogradInput(
            tilings, batch, channels, window, source.strides[:-1], inputs.strides[0]
        )
        builder.add_kernel(before, [source, zeros, inputs], "Winograd input")
        run_length = patches.kernel_shape[-1] if patches.dilations[-1] == 1 else 1
        product = Gemm(
            batch=(planes,),
            m=products.shape[1:-1],
            k=channels * run_length,
            n=filters,
            a_strides=inputs.strides[:-1],
            b_strides=right.strides[:1],
            is_b_packed=True,
            tile=tile,
            epilogue=Formula((Instruction(Leaf.RESULT, F32),), (products.access,)),
            window=replace(
                patches,
                kernel_shape=(*patches.kernel_shape[:-1], patches.kernel_shape[-1] // run_length),
            ),
        )
        builder.add_kernel(product, [inputs, right, products], "Winograd product", flops)
        after = WinogradOutput(tilings, batch, filters, window, products.strides[0], formula)
        builder.add_kernel(after, [products, *operands], "Winograd output")

    patch_bytes = planes * (channels + filters) * F32.itemsize
    count = math.prod(_typical_size(builder, size) for size in patches.output_shape)
    is_large = count * patch_bytes > 4 * _STRIP_BYTES
    if not is_large or math.prod(shape) * F32.itemsize > _MOST_REREAD_BYTES:
        run(source, window, operands, lambda *type_: Buffer(*type_).view)
        return
    most = max(_STRIP_BYTES // patch_bytes, 2 * _LEAST_STRIP_PATCHES)
    lengths = builder.memoize(_strip_lengths, window, tilings, most)
    with in_strips(
        builder, (source.shape[0], *window.output_shape), (1, *lengths), flops, "Winograd"
    ) as strip:
        image, *spans = strip.spans
        pads = tuple(pad - span.start for pad, span in zip(window.pads_before, spans, strict=True))
        part = replace(window, output_shape=tuple(span.length for span in spans), pads_before=pads)
        run(source.slice(0, *image), part, list(map(strip.slice, operands)), strip.temporary)


def _plane_strides(plane: Shape) -> Shape:
    return (dim.product(plane) + _PLANE_SKEW, *contiguous_strides(plane))


def _strip_lengths(window: Window, tilings: Transforms, most: int) -> Shape:
    """Whole patches on each axis, at most `most` in all, and few enough to give threads a share."""
    patches = tile_window(window, tilings)
    share = dim.maximum(dim.product(patches.output_shape) // _LEAST_STRIPS, _LEAST_STRIP_PATCHES)
    room, lengths = dim.minimum(share, most), []
    for axis in reversed(range(window.rank)):
        step = window.dilations[axis]
        # Where the axes before this one overlap from strip to strip, they need room too.
        wanted = room // (4 if max(patches.kernel_shape[:axis], default=1) > 1 else 1)
        count = (
            even_length(patches.output_shape[axis] // step, dim.maximum(wanted // step, 1)) * step
        )
        lengths.append(count * tilings[axis].outputs)
        room = dim.maximum(room // count, 1)
    return tuple(reversed(lengths))


def _transform_weights(weights: np.ndarray, tilings: Transforms, stored: np.ndarray) -> None:
    """From [filter][channel][taps] to [plane][panel][parts][channel][filter]."""
    taps, rank = weights.shape[2:], len(tilings)
    missing = [(0, -count % tiling.taps) for count, tiling in zip(taps, tilings, strict=True)]
    padded = np.pad(weights, [(0, 0), (0, 0), *missing]) if np.any(missing) else weights
    split = padded.reshape(
        *weights.shape[:2],
        *(
            n
            for t, size in zip(tilings, padded.shape[2:], strict=True)
            for n in (size // t.taps, t.taps)
        ),
    )
    ordered = split.transpose(*range(3, 2 * rank + 2, 2), *range(2, 2 * rank + 2, 2), 1, 0)
    matrix = functools.reduce(np.kron, (tiling.matrices.weights for tiling in tilings)).astype(F32)
    panels = pack_panels(ordered, stored.shape[-1], depth_axes=rank + 1)
    np.matmul(matrix, panels.reshape(matrix.shape[1], -1), out=stored.reshape(len(stored), -1))
