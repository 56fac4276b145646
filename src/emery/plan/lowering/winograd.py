"""When Winograd's convolution pays, and its three steps."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.base.window import Window
from emery.ir.graph import Value
from emery.jit.target import Target
from emery.kernels.formula import Formula, Leaf, Term
from emery.kernels.panels import panel_order
from emery.kernels.product import Product
from emery.kernels.tile import choose_tile
from emery.kernels.winograd import WinogradInput, WinogradOutput, patch_grid, transform_weights
from emery.plan.epilogue import Epilogue
from emery.plan.steps import Steps
from emery.plan.views import Buffer, View

# The cost model, in cycles of one core. Weights are taken to come from main memory.
_WEIGHT_BYTES_PER_CYCLE = 5
_TRANSFORM_CYCLES_PER_ELEMENT = 0.7
_LEAST_GAIN = 1.1
_TYPICAL_SIDE = 32  # Of an image whose size is symbolic.
# Planes start this many elements off a power of two apart, or they would share cache sets.
_PLANE_SKEW = 16


def best_outputs(target: Target, weights: Value, window: Window) -> int | None:
    """The m of the fastest F(m×m, 3×3) for one image, or None if direct convolution is."""
    if weights.array is None or window.taps != (3, 3):
        return None
    if window.strides != (1, 1) or window.dilations != (1, 1):
        return None
    filters, channels = weights.array.shape[:2]
    sides = [size if isinstance(size, int) else _TYPICAL_SIDE for size in window.result]

    def product_cycles(matrices: int, rows: int) -> float:
        elements = matrices * channels * filters
        multiplying = elements * rows / (2 * target.lanes)
        return max(multiplying, elements * F32.itemsize / _WEIGHT_BYTES_PER_CYCLE)

    def winograd_cycles(outputs: int) -> float:
        planes, patches = (outputs + 2) ** 2, math.prod(-(-side // outputs) for side in sides)
        transforming = planes * patches * (channels + filters) * _TRANSFORM_CYCLES_PER_ELEMENT
        return product_cycles(planes, patches) + transforming

    best = min((2, 4), key=winograd_cycles)
    pays = winograd_cycles(best) * _LEAST_GAIN < product_cycles(9, math.prod(sides))
    return best if pays else None


def lower(
    steps: Steps,
    source: View,
    weights: Value,
    window: Window,
    epilogue: Epilogue,
    outputs: int,
    flops: Size,
) -> None:
    assert weights.array is not None
    filters, channels = weights.array.shape[:2]
    source, batch, count = steps.dense_rows(source), source.shape[0], (outputs + 2) ** 2
    patches = dim.product(patch_grid(batch, window, outputs))

    def planes(width: int) -> View:
        whole = Buffer(F32, (count, patches * width + _PLANE_SKEW)).view
        return replace(whole, shape=(count, patches, width), strides=(whole.strides[0], width, 1))

    inputs, products = planes(channels), planes(filters)
    zeros = steps.constant(np.zeros(channels, F32))
    before = WinogradInput(outputs, batch, channels, window, source.strides[:-1], inputs.strides[0])
    steps.run(before, [source, zeros, inputs], "Winograd input")

    tile = choose_tile(steps.target, filters)
    shape = (count, -(-filters // tile.columns), channels, tile.columns)
    right = steps.made_at_load(F32, shape, partial(_store_weights, weights.array, outputs))
    product = Product(
        batch=(count,),
        rows=(patches,),
        depth=channels,
        columns=filters,
        left=inputs.strides[:-1],
        right=right.strides[:1],
        packed=True,
        tile=tile,
        epilogue=Formula((Term(Leaf.RESULT, F32),), (products.access,)),
    )
    steps.run(product, [inputs, right, products], "Winograd product", flops)

    formula, operands = epilogue.finish()
    after = WinogradOutput(outputs, batch, filters, window, products.strides[0], formula)
    steps.run(after, [products, *operands], "Winograd output")


def _store_weights(weights: np.ndarray, outputs: int, stored: np.ndarray) -> None:
    taps = panel_order(weights.transpose(2, 3, 1, 0), stored.shape[-1])
    transform_weights(taps.reshape(9, -1), outputs, stored.reshape(len(stored), -1))
