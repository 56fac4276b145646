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
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    MAX_F32_SUM_TERMS,
    StridedLoop,
    axis_strides,
    strided_offset,
    vector_block_loop,
)
from emery.base import tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import Index, fma, maximum, minimum
from emery.plan.kernel import Kernel

_MAX_COSTED_TAPS = 2**24  # A larger window is mostly padding, which takes no time.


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
        window, rank = self.window, 1 + self.window.rank
        corners = [
            axis_strides(axis, rank, stride) for axis, stride in enumerate(window.strides, 1)
        ]
        strides = [
            axis_strides(0, rank, self.source_strides[0]),
            *corners,
            *self.epilogue.row_strides,
        ]
        pixels = StridedLoop(code, (self.batch, *window.output_shape), strides)
        dtype = F64 if window.tap_count > MAX_F32_SUM_TERMS and not is_maximum else F32
        identity = code.constant(-math.inf if is_maximum else 0, dtype, target.lanes)
        for image, *offsets in pixels.iterate(code.begin, code.end):
            # The offsets are the window's corner on each axis, and then the epilogue's.
            starts = [o - code.size(p) for o, p in zip(offsets, window.pads_before, strict=False)]
            tap_ranges = [self._tap_range(code, axis, start) for axis, start in enumerate(starts)]
            divisors = self._divisors(code, starts, tap_ranges)
            corner = source + (image + strided_offset(code, starts, self.source_strides[1:]))
            for block in vector_block_loop(
                code, code.size(self.channels), unroll=tuning.VECTOR_UNROLL
            ):
                totals = [code.variable(identity) for _ in block]
                for tap, tap_offset in self._tap_loop(code, tap_ranges):
                    for total, lanes in zip(totals, block, strict=True):
                        x = lanes.load(corner + tap_offset).to(dtype)
                        if weights is not None:
                            weight = lanes.load(weights + tap * code.size(self.channels))
                            total.value = fma(x, weight.to(dtype), total.value)
                        elif is_maximum:
                            total.value = nan_propagating_max(total.value, x)
                        else:
                            total.value = total.value + x
                for total, lanes in zip(totals, block, strict=True):
                    result = total.value
                    for divisor in divisors:
                        result /= code.index(divisor).to(dtype)
                    epilogue.store(lanes, offsets[window.rank :], result.to(F32))
        taps = min(window.tap_count, _MAX_COSTED_TAPS)
        cycles = (self.channels // target.lanes + 2) * (taps + self.epilogue.cycles)
        return code.kernel("depthwise_pixel", pixels.count, cycles)

    def _tap_range(
        self, code: KernelBuilder, axis: int, start: Index, limits: tuple[Size, Size] | None = None
    ) -> tuple[Index, Index]:
        """The range of an axis's taps within `limits` or the input, for a window at `start`."""
        dilation = self.window.dilations[axis]

        def taps_before(limit: Size) -> Index:
            distance = maximum(code.size(limit) - start, 0)
            return minimum((distance + (dilation - 1)) // dilation, self.window.kernel_shape[axis])

        low, high = limits or (0, self.window.input_shape[axis])
        return taps_before(low), taps_before(high)

    def _divisors(
        self, code: KernelBuilder, starts: list[Index], tap_ranges: list[tuple[Index, Index]]
    ) -> list[Index]:
        """What an average divides by: one count, or one per axis if that could overflow."""
        window = self.window
        if self.reduction is WindowReduction.AVERAGE_WITH_PADDING:
            padded = zip(window.pads_before, window.input_shape, window.pads_after, strict=True)
            tap_ranges = [
                self._tap_range(code, axis, starts[axis], (-before, size + after))
                for axis, (before, size, after) in enumerate(padded)
            ]
        elif self.reduction is not WindowReduction.AVERAGE:
            return []
        counts = (stop - first for first, stop in tap_ranges)
        return [math.prod(counts)] if window.tap_count < 2**63 else list(counts)

    def _tap_loop(
        self, code: KernelBuilder, tap_ranges: list[tuple[Index, Index]]
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over taps, giving each one's index and its offset from the window's corner."""
        if not tap_ranges:
            yield 0, 0
            return
        axis, (first, stop) = len(tap_ranges) - 1, tap_ranges[-1]
        stride = code.size(self.window.dilations[axis] * self.source_strides[1 + axis])
        for outer_tap, outer_offset in self._tap_loop(code, tap_ranges[:-1]):
            for tap in code.loop(stop, first):
                yield outer_tap * self.window.kernel_shape[axis] + tap, outer_offset + tap * stride
