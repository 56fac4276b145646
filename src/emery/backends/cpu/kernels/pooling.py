"""NHWC pooling by Lp norms, and the indices of max pooling, one output pixel at a time.

Each kernel's operands are the source and the epilogue's. Channels are contiguous.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    axis_strides,
    known_divisor,
    strided_offset,
    vector_loop,
)
from emery.backends.cpu.kernels.pixel_loop import Pixel, PixelLoop
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, I64, lowest
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen import vector_math
from emery.codegen.expr import Expr, intrinsic, maximum, select
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, contiguous_strides


@dataclass(frozen=True)
class _Pool:
    batch: Size
    channels: Size
    window: Window
    source: Access
    epilogue: Formula


@dataclass(frozen=True)
class LpPool(_Pool):
    """The Lp norm of each channel's window."""

    p: float

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, *self.epilogue.dtypes])
        epilogue = self.epilogue.bind(code.operands[1:])
        pixels = PixelLoop(
            code, self.batch, self.window, self.source.strides[:-1], self.epilogue.row_strides
        )
        multiple = known_divisor(self.channels)
        for pixel in pixels.iterate():
            for lanes in vector_loop(code, code.size(self.channels), multiple=multiple):
                epilogue.store(lanes, pixel.offsets, self._norm(pixels, pixel, lanes))
        tap_cycles = 3 if self.p <= 2 else 20
        cycles = (pixels.costed_taps + 4) * tap_cycles + self.epilogue.cycles
        return code.kernel("lp_pool", pixels.count, (self.channels // target.lanes + 1) * cycles)

    def _norm(self, pixels: PixelLoop, pixel: Pixel, lanes: Lanes) -> Expr:
        code, p = lanes.code, self.p

        def reduce(combine: Callable[[Expr, Expr], Expr], dtype: np.dtype) -> Expr:
            total = code.variable(code.constant(0, dtype, lanes.width))
            for _, offset in pixels.taps(pixel):
                x = lanes.load(code.operands[0] + (pixel.corner + offset))
                total.value = combine(total.value, intrinsic("fabs", x))
            return total.value

        if p in (1, 2):  # In f64, no square of an f32 overflows.
            total = reduce(lambda total, x: total + _power(x.to(F64), p), F64)
            return (intrinsic("sqrt", total) if p == 2 else total).to(F32)
        absmax = reduce(maximum, F32)
        scale = select((absmax > 0) & (absmax < math.inf), absmax, 1)
        total = reduce(lambda total, x: total + _power(x / scale, p).to(F64), F64)
        return _power(total.to(F32), 1 / p) * scale


def _power(x: Expr, p: float) -> Expr:
    if p in range(1, tuning.MAX_MULTIPLIED_POWER + 1):
        return functools.reduce(operator.mul, [x] * int(p))
    return vector_math.power(x, x.code.constant(p, F32, x.lanes))


@dataclass(frozen=True)
class MaxPoolIndices(_Pool):
    """The flat NCHW index of each window's first maximum, or of its first NaN.

    With `is_column_major`, the first spatial axis varies fastest in the index.
    """

    is_column_major: bool

    def generate(self, target: Target) -> Kernel:
        window, dtype = self.window, self.source.dtype
        code = KernelBuilder(target, [dtype, *self.epilogue.dtypes])
        source, epilogue = code.operands[0], self.epilogue.bind(code.operands[1:])
        plane = dim.product(window.input_shape)
        order = slice(None, None, -1 if self.is_column_major else 1)
        index_strides = contiguous_strides(window.input_shape[order])[order]
        tap_strides = tuple(map(operator.mul, index_strides, window.dilations))
        images = axis_strides(0, 1 + window.rank, self.channels * plane)
        pixels = PixelLoop(
            code, self.batch, window, self.source.strides[:-1], [images, *self.epilogue.row_strides]
        )
        multiple = known_divisor(self.channels)
        for pixel in pixels.iterate():
            image, *offsets = pixel.offsets
            corner = code.index(strided_offset(code, pixel.starts, index_strides))
            # The first tap stands if no value is above the lowest. With no tap, the index is -1.
            first = code.index(strided_offset(code, [r[0] for r in pixel.tap_ranges], tap_strides))
            for start, stop in pixel.tap_ranges:
                first = select(code.index(start) < stop, first, -1 - corner)
            for lanes in vector_loop(code, code.size(self.channels), multiple=multiple):
                best = code.variable(code.constant(lowest(dtype), dtype, lanes.width))
                found = code.variable(first.splat(lanes.width))
                for tap, offset in pixels.taps(pixel, tap_strides):
                    x = lanes.load(source + (pixel.corner + offset))
                    is_better = ~(x <= best.value) & best.value.eq(best.value)
                    best.value = select(is_better, x, best.value)
                    found.value = select(is_better, code.index(tap), found.value)
                planes = code.iota(lanes.width, I64) * code.size(plane)
                start = corner + image + lanes.start * code.size(plane)
                epilogue.store(lanes, offsets, found.value + planes + start)
        cycles = 3 * pixels.costed_taps + 4 + self.epilogue.cycles
        vectors = self.channels // target.lanes + 1
        return code.kernel("max_pool_indices", pixels.count, vectors * cycles)
