"""Convolution with very few filters. Vectors run along each window, not across the filters."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_loop
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32
from emery.base.window import Window
from emery.codegen.expr import fma, minimum
from emery.codegen.target import Target
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class FewFilterConv:
    """Operands: the source, weights as [filter][taps][depth], and the epilogue's.

    `source` holds the strides of the batch and spatial axes. Each tap reads `depth` contiguous
    elements. The window has no padding. A unit is one vector of neighboring pixels.
    """

    batch: Size
    k: int
    out_channels: int
    window: Window
    source_strides: Shape
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32, *self.epilogue.dtypes])
        window = self.window
        run = target.lanes
        (*outer, width), (source, weights, *_) = window.output_shape, code.operands
        space = (self.batch, *outer, dim.ceil_divide(width, run))
        *corners, pitch = (
            self.source_strides[0],
            *(a * b for a, b in zip(self.source_strides[1:], window.strides, strict=True)),
        )
        rows = [corners, *(strides[:-2] for strides in self.epilogue.strides)]
        runs = StridedLoop(code, space, [axis_strides(window.rank, len(space), run), *((*s, 0) for s in rows)])
        reach = tuple(a * b for a, b in zip(self.source_strides[1:], window.dilations, strict=True))
        numbers = tuple(
            dim.product(window.kernel_shape[axis + 1 :]) * self.k for axis in range(window.rank)
        )
        for first, corner, *offsets in runs.iterate(code.begin, code.end):
            left = code.index(code.size(width) - first)
            # Pixels past the end repeat the last one, and are never stored.
            pixels = [
                source + (corner + (minimum(left - 1, at) + first) * code.size(pitch))
                for at in range(run)
            ]
            stored = Lanes(code, first, run, code.iota(run, I32) < minimum(left, run).to(I32))
            for number in code.loop(self.out_channels):
                totals = [code.variable(code.constant(0, F32, run)) for _ in pixels]
                own = weights + number * (window.tap_count * self.k)
                for step, tap in StridedLoop(code, window.kernel_shape, [reach, numbers]).iterate():
                    for lanes in vector_loop(code, self.k):
                        factor = lanes.load(own + tap)
                        for total, pixel in zip(totals, pixels, strict=True):
                            total.value = fma(lanes.load(pixel + step), factor, total.value)
                pairs = list(zip(offsets, self.epilogue.strides, strict=True))
                places = [start + number * code.size(strides[-1]) for start, strides in pairs]
                sums = horizontal_sums([total.value for total in totals])
                self.epilogue.store(stored, places, sums, [strides[-2] for _, strides in pairs])
        return code.kernel("dots", runs.count, self.out_channels * (window.tap_count * self.k + 40))
