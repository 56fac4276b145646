"""When Winograd's convolution pays, and its three steps."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32
from emery.base.window import Window
from emery.ir.graph import Node
from emery.jit.target import Target
from emery.kernels.formula import Formula, Leaf, Term
from emery.kernels.panels import panel_order
from emery.kernels.product import Product
from emery.kernels.tile import choose_tile
from emery.kernels.winograd import Tiling, WinogradInput, WinogradOutput, over_patches
from emery.plan.epilogue import Epilogue
from emery.plan.steps import Steps
from emery.plan.strips import even_length, in_strips
from emery.plan.views import Buffer, View, dense_strides

Tilings = tuple[Tiling, ...]

_UNTOUCHED = Tiling(1, 1)
_BY_TAPS = {
    1: [],
    2: [Tiling(3, 2), Tiling(4, 2)],
    3: [Tiling(2, 3), Tiling(4, 3)],
    5: [Tiling(2, 5), Tiling(4, 5)],
}
_IN_PARTS = [Tiling(4, 4)]
_MOST_ERROR_GROWTH = 5.5
_MOST_AXES = 3  # Every combination of their tilings is tried.
# A deep stack that makes a waveform magnifies early rounding errors a hundredfold and more.
_MOST_LATER_CONVOLUTIONS = 11
# Each later layer may magnify an error, so a deep network's first layers can cause most of it.
_DEEP_NETWORK, _FIRST_LAYERS, _MOST_FIRST_ERROR_GROWTH = 32, 6, 2.0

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


def _typical(steps: Steps, size: Size) -> int:
    sizes = {n: steps.typical_sizes.get(n, _TYPICAL_SYMBOL) for n in dim.symbols_of([size])}
    return max(dim.evaluate(size, sizes), 1)


def best_tilings(
    steps: Steps, node: Node, window: Window, least_gain: float = _LEAST_GAIN
) -> Tilings | None:
    """The fastest tiling of each axis for one image, if it beats direct convolution."""
    weights = node.operands[1].array
    later = steps.convolutions_after[node]
    is_early = window.rank == 1 and later > _MOST_LATER_CONVOLUTIONS
    if weights is None or set(window.strides) != {1} or is_early or window.rank > _MOST_AXES:
        return None
    typical = replace(window, result=tuple(_typical(steps, size) for size in window.result))
    # The planes are at least as long as the dilation, however short the result is.
    if any(map(operator.gt, window.dilations, dim.static_shape(typical.result))):
        return None
    is_first = later > max(_DEEP_NETWORK, steps.most_convolutions_after - _FIRST_LAYERS)
    growth = _MOST_FIRST_ERROR_GROWTH if is_first else _MOST_ERROR_GROWTH
    return steps.once(_fastest, steps.target, typical, *weights.shape[:2], least_gain, growth)


def _fastest(
    target: Target, window: Window, filters: int, channels: int, least_gain: float, growth: float
) -> Tilings | None:
    vectors = sum(-(-count // target.lanes) + 1 for count in (channels, filters))
    columns = -(-filters // target.lanes) * target.lanes

    def cycles(tilings: Tilings) -> float:
        patches, planes = over_patches(window, tilings), math.prod(t.side for t in tilings)
        rows, depth = math.prod(dim.static_shape(patches.result)), patches.tap_count * channels
        multiplying = rows * (depth + _TILE_OVERHEAD_DEPTH) / (2 * target.lanes)
        product = columns * max(multiplying, depth * F32.itemsize / _WEIGHT_BYTES_PER_CYCLE)
        axes = sum(tiling != _UNTOUCHED for tiling in tilings)
        return planes * (product + rows * vectors * axes * _TRANSFORM_CYCLES_PER_VECTOR)

    direct = (_UNTOUCHED,) * window.rank
    choices = ([_UNTOUCHED, *_BY_TAPS.get(taps, _IN_PARTS)] for taps in window.taps)
    best = min((c for c in itertools.product(*choices) if _is_usable(c, growth)), key=cycles)
    return best if cycles(best) * least_gain < cycles(direct) else None


@functools.cache
def _is_usable(tilings: Tilings, most_growth: float) -> bool:
    transformed = [tiling for tiling in tilings if tiling != _UNTOUCHED]
    return len(transformed) <= 2 and math.prod(t.error_growth for t in transformed) <= most_growth


def lower(
    steps: Steps,
    source: View,
    weights: np.ndarray,
    window: Window,
    epilogue: Epilogue,
    tilings: Tilings,
    flops: Size,
) -> None:
    (filters, channels), source = weights.shape[:2], steps.dense_rows(source)
    tile, patches = choose_tile(steps.target, filters), steps.once(over_patches, window, tilings)
    planes = math.prod(tiling.side for tiling in tilings)
    shape = (planes, -(-filters // tile.columns), patches.tap_count * channels, tile.columns)
    right = steps.made_at_load(F32, shape, functools.partial(_store_weights, weights, tilings))
    zeros = steps.constant(np.zeros(channels, F32))
    formula, operands = epilogue.finish()

    def run(source: View, window: Window, operands: list[View], new: Callable[..., View]) -> None:
        batch, patches = source.shape[0], steps.once(over_patches, window, tilings)

        def new_planes(grid: Shape, width: int) -> View:
            strides = steps.once(_plane_strides, inner := (batch, *grid, width))
            return View(new(F32, (planes, strides[0])).buffer, (planes, *inner), strides)

        inputs, products = new_planes(patches.source, channels), new_planes(patches.result, filters)
        before = WinogradInput(
            tilings, batch, channels, window, source.strides[:-1], inputs.strides[0]
        )
        steps.run(before, [source, zeros, inputs], "Winograd input")
        run_length = patches.taps[-1] if patches.dilations[-1] == 1 else 1
        product = Product(
            batch=(planes,),
            rows=products.shape[1:-1],
            depth=channels * run_length,
            columns=filters,
            left=inputs.strides[:-1],
            right=right.strides[:1],
            packed=True,
            tile=tile,
            epilogue=Formula((Term(Leaf.RESULT, F32),), (products.access,)),
            window=replace(patches, taps=(*patches.taps[:-1], patches.taps[-1] // run_length)),
        )
        steps.run(product, [inputs, right, products], "Winograd product", flops)
        after = WinogradOutput(tilings, batch, filters, window, products.strides[0], formula)
        steps.run(after, [products, *operands], "Winograd output")

    patch_bytes = planes * (channels + filters) * F32.itemsize
    count = math.prod(_typical(steps, size) for size in patches.result)
    is_large = count * patch_bytes > 4 * _STRIP_BYTES
    if not is_large or math.prod(shape) * F32.itemsize > _MOST_REREAD_BYTES:
        run(source, window, operands, lambda *type_: Buffer(*type_).view)
        return
    most = max(_STRIP_BYTES // patch_bytes, 2 * _LEAST_STRIP_PATCHES)
    lengths = steps.once(_strip_lengths, window, tilings, most)
    with in_strips(
        steps, (source.shape[0], *window.result), (1, *lengths), flops, "Winograd"
    ) as strip:
        image, *spans = strip.spans
        pads = tuple(pad - span.start for pad, span in zip(window.pads_before, spans, strict=True))
        part = replace(window, result=tuple(span.length for span in spans), pads_before=pads)
        run(source.cut(0, *image), part, list(map(strip.of, operands)), strip.temporary)


def _plane_strides(plane: Shape) -> Shape:
    return (dim.product(plane) + _PLANE_SKEW, *dense_strides(plane))


def _strip_lengths(window: Window, tilings: Tilings, most: int) -> Shape:
    """Whole patches on each axis, at most `most` in all, and few enough to give threads a share."""
    patches = over_patches(window, tilings)
    share = dim.maximum(dim.product(patches.result) // _LEAST_STRIPS, _LEAST_STRIP_PATCHES)
    room, lengths = dim.minimum(share, most), []
    for axis in reversed(range(window.rank)):
        step = window.dilations[axis]
        # Where the axes before this one overlap from strip to strip, they need room too.
        wanted = room // (4 if max(patches.taps[:axis], default=1) > 1 else 1)
        count = even_length(patches.result[axis] // step, dim.maximum(wanted // step, 1)) * step
        lengths.append(count * tilings[axis].outputs)
        room = dim.maximum(room // count, 1)
    return tuple(reversed(lengths))


def _store_weights(weights: np.ndarray, tilings: Tilings, stored: np.ndarray) -> None:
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
    panels = panel_order(ordered, stored.shape[-1], depth_axes=rank + 1)
    np.matmul(matrix, panels.reshape(matrix.shape[1], -1), out=stored.reshape(len(stored), -1))
