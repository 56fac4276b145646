"""NHWC depthwise convolution and pooling, one output pixel at a time, for any window.

Taps in the padding are skipped. `depthwise_row` is faster for the windows that it takes.

    for image, output pixel:                    # one unit
        clip the window's taps to the input
        for block of channel vectors:
            for tap:
                accumulators = reduce(accumulators, source[pixel, tap], weights[tap])
            output[pixel, block] = epilogue(accumulators / the count, for an average)
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    MAX_F32_SUM_TERMS,
    vector_block_loop,
)
from emery.backends.cpu.kernels.pixel_loop import Pixel, PixelLoop
from emery.base import tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import Index, fma
from emery.plan.kernel import Kernel
from emery.plan.strides import contiguous_strides


class WindowReduction(Enum):
    """How the taps of a window are combined."""

    MAXIMUM = auto()
    AVERAGE = auto()
    AVERAGE_WITH_PADDING = auto()
    WEIGHTED_SUM = auto()


@dataclass(frozen=True)
class DepthwisePixel:
    """Reduce each channel's window. Operands: source, any weights, and the epilogue's.

    Only a weighted sum has weights, as [tap][channel]. `source_strides` are those of the batch and
    spatial axes. Channels are contiguous.
    """

    reduction: WindowReduction
    batch: Size
    channels: Size
    window: Window
    source_strides: Shape
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        is_weighted = self.reduction is WindowReduction.WEIGHTED_SUM
        is_maximum = self.reduction is WindowReduction.MAXIMUM
        code = KernelBuilder(target, [F32] * (1 + is_weighted) + self.epilogue.dtypes)
        source, *rest = code.operands
        weights = rest.pop(0) if is_weighted else None
        epilogue = self.epilogue.bind(rest)
        window = self.window
        pixels = PixelLoop(code, self.batch, window, self.source_strides, self.epilogue.row_strides)
        tap_strides = contiguous_strides(window.kernel_shape, self.channels) if is_weighted else ()
        dtype = F64 if window.tap_count > MAX_F32_SUM_TERMS and not is_maximum else F32
        identity = code.constant(-math.inf if is_maximum else 0, dtype, target.lanes)
        for pixel in pixels.iterate():
            divisors, corner = self._divisors(pixels, pixel), source + pixel.corner
            for block in vector_block_loop(
                code, code.size(self.channels), unroll=tuning.VECTOR_UNROLL
            ):
                totals = [code.variable(identity) for _ in block]
                for tap, tap_offset in pixels.taps(pixel, tap_strides):
                    for total, lanes in zip(totals, block, strict=True):
                        x = lanes.load(corner + tap_offset).to(dtype)
                        if weights is not None:
                            weight = lanes.load(weights + tap)
                            total.value = fma(x, weight.to(dtype), total.value)
                        elif is_maximum:
                            total.value = nan_propagating_max(total.value, x)
                        else:
                            total.value = total.value + x
                for total, lanes in zip(totals, block, strict=True):
                    result = total.value
                    for divisor in divisors:
                        result /= code.index(divisor).to(dtype)
                    epilogue.store(lanes, pixel.offsets, result.to(F32))
        vector_cycles = 2 * pixels.costed_taps + 10 * len(divisors) + self.epilogue.cycles
        cycles = (self.channels // target.lanes + 2) * vector_cycles
        return code.kernel("depthwise_pixel", pixels.count, cycles)

    def _divisors(self, pixels: PixelLoop, pixel: Pixel) -> list[Index]:
        """What an average divides by: one count, or one per axis if that could overflow."""
        window, tap_ranges = self.window, pixel.tap_ranges
        if self.reduction is WindowReduction.AVERAGE_WITH_PADDING:
            padded = zip(window.pads_before, window.input_shape, window.pads_after, strict=True)
            tap_ranges = [
                pixels.tap_range(axis, pixel.starts[axis], -before, size + after)
                for axis, (before, size, after) in enumerate(padded)
            ]
        elif self.reduction is not WindowReduction.AVERAGE:
            return []
        counts = (stop - first for first, stop in tap_ranges)
        return [math.prod(counts)] if window.tap_count < 2**63 else list(counts)
