"""Windows that keep channels apart: pooling and depthwise convolution, with channels last."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import MAX_F32_SUM_TERMS, UNROLL, StridedLoop, axis_strides, strided_offset, vector_block_loop
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64
from emery.base.window import Window
from emery.codegen.expr import Index, fma, maximum, minimum
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

_MOST_COSTED_TAPS = 2**24  # A larger window is mostly padding, which takes no time.


class WindowReduction(Enum):
    MAXIMUM = auto()
    AVERAGE = auto()
    AVERAGE_WITH_PADDING = auto()
    WEIGHTED_SUM = auto()


@dataclass(frozen=True)
class DepthwisePixel:
    """Operands: the source; for a weighted sum, weights as [taps][channels]; the epilogue's.

    `source` holds the strides of the batch and spatial axes. Channels are contiguous.
    """

    reduction: WindowReduction
    batch: Size
    channels: Size
    window: Window
    source_strides: Shape
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        weighted = self.reduction is WindowReduction.WEIGHTED_SUM
        is_maximum = self.reduction is WindowReduction.MAXIMUM
        code = KernelBuilder(target, [F32] * (1 + weighted) + self.epilogue.dtypes)
        source, weights = code.operands[:2]
        window, rank = self.window, 1 + self.window.rank
        corners = [axis_strides(axis, rank, stride) for axis, stride in enumerate(window.strides, 1)]
        strides = [axis_strides(0, rank, self.source_strides[0]), *corners, *self.epilogue.row_strides]
        pixels = StridedLoop(code, (self.batch, *window.output_shape), strides)
        dtype = F64 if window.tap_count > MAX_F32_SUM_TERMS and not is_maximum else F32
        start = code.constant(-math.inf if is_maximum else 0, dtype, target.lanes)
        for image, *offsets in pixels.iterate(code.begin, code.end):
            origins = [o - code.size(p) for o, p in zip(offsets, window.pads_before, strict=False)]
            spans = [self._span(code, axis, origin) for axis, origin in enumerate(origins)]
            counted = self._counted_taps(code, origins, spans)
            corner = source + (image + strided_offset(code, origins, self.source_strides[1:]))
            for block in vector_block_loop(code, code.size(self.channels), unroll=UNROLL):
                totals = [code.variable(start) for _ in block]
                for tap, step in self._taps(code, spans):
                    for total, lanes in zip(totals, block, strict=True):
                        x = lanes.load(corner + step).to(dtype)
                        if weighted:
                            weight = lanes.load(weights + tap * code.size(self.channels))
                            total.value = fma(x, weight.to(dtype), total.value)
                        else:
                            total.value = nan_propagating_max(total.value, x) if is_maximum else total.value + x
                for total, lanes in zip(totals, block, strict=True):
                    result = total.value
                    for count in counted:
                        result /= code.index(count).to(dtype)
                    self.epilogue.store(lanes, offsets[window.rank :], result.to(F32))
        taps = min(window.tap_count, _MOST_COSTED_TAPS)
        cycles = (self.channels // target.lanes + 2) * (taps + self.epilogue.cycles)
        return code.kernel("channelwise", pixels.count, cycles)

    def _span(
        self, code: KernelBuilder, axis: int, origin: Index, limits: tuple[Size, Size] | None = None
    ) -> tuple[Index, Index]:
        """The first tap inside `limits` (the data, by default), and the first one past them."""
        dilation = self.window.dilations[axis]

        def taps_before(limit: Size) -> Index:
            distance = maximum(code.size(limit) - origin, 0)
            return minimum((distance + (dilation - 1)) // dilation, self.window.kernel_shape[axis])

        low, high = limits or (0, self.window.input_shape[axis])
        return taps_before(low), taps_before(high)

    def _counted_taps(
        self, code: KernelBuilder, origins: list[Index], spans: list[tuple[Index, Index]]
    ) -> list[Index]:
        """What a sum is divided by: one count, or one for each axis if that could overflow."""
        window = self.window
        if self.reduction is WindowReduction.AVERAGE_WITH_PADDING:
            padded = zip(window.pads_before, window.input_shape, window.pads_after, strict=True)
            spans = [
                self._span(code, axis, origins[axis], (-before, size + after))
                for axis, (before, size, after) in enumerate(padded)
            ]
        elif self.reduction is not WindowReduction.AVERAGE:
            return []
        counts = (stop - first for first, stop in spans)
        return [math.prod(counts)] if window.tap_count < 2**63 else list(counts)

    def _taps(
        self, code: KernelBuilder, spans: list[tuple[Index, Index]]
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over the taps in `spans`: each one's number, and its offset from the corner."""
        if not spans:
            yield 0, 0
            return
        axis, (first, stop) = len(spans) - 1, spans[-1]
        step = code.size(self.window.dilations[axis] * self.source_strides[1 + axis])
        for outer_tap, outer_offset in self._taps(code, spans[:-1]):
            for tap in code.loop(stop, first):
                yield outer_tap * self.window.kernel_shape[axis] + tap, outer_offset + tap * step
