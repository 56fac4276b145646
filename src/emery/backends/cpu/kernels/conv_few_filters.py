"""NHWC convolution with very few output channels, which is vectorized along K instead of N.

Each output is a dot product, and a vector of neighboring pixels is finished at once:

    for image, output row, run of `lanes` pixels:       # one unit
        for output channel:
            for tap:
                for vector of K:
                    for pixel in run:                   # unrolled, an accumulator each
                        accumulators[pixel] += source[pixel, tap, k] * weights[channel, tap, k]
            output[run, channel] = epilogue(horizontal sum of each accumulator)
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_loop
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.backends.cpu.microkernels.protocols import WORD_BYTES, Multiplier
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import I32
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import minimum
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class FewFilterConv:
    """Convolution as dot products. Operands: source, weights, and the epilogue's.

    The weights are [output channel][tap][K]. `source_strides` are those of the batch and spatial
    axes. Each tap reads `k` contiguous elements, and the window has no padding. The source and
    the weights have the dtype of the multiplier's A, and the weights' K is padded to whole words.
    """

    batch: Size
    k: int
    out_channels: int
    window: Window
    source_strides: Shape
    epilogue: Formula
    multiplier: Multiplier

    def generate(self, target: Target) -> Kernel:
        multiplier, word = self.multiplier, self.multiplier.accumulator_dtype
        code = KernelBuilder(target, [multiplier.a_dtype, word, *self.epilogue.dtypes])
        words = dim.ceil_divide(self.k * multiplier.a_dtype.itemsize, WORD_BYTES)
        source, weights, *epilogue_operands = code.operands
        epilogue = self.epilogue.bind(epilogue_operands)
        window, run = self.window, target.lanes
        *outer, width = window.output_shape
        space = (self.batch, *outer, dim.ceil_divide(width, run))
        *outer_strides, pixel_stride = (
            self.source_strides[0],
            *(a * b for a, b in zip(self.source_strides[1:], window.strides, strict=True)),
        )
        rows = [outer_strides, *(strides[:-2] for strides in self.epilogue.strides)]
        runs = StridedLoop(
            code,
            space,
            [axis_strides(window.rank, len(space), run), *((*s, 0) for s in rows)],
            is_general=True,
        )
        tap_strides = tuple(
            a * b for a, b in zip(self.source_strides[1:], window.dilations, strict=True)
        )
        weight_strides = tuple(
            dim.product(window.kernel_shape[axis + 1 :]) * words for axis in range(window.rank)
        )
        step = code.argument(pixel_stride)
        for first, corner, *offsets in runs.iterate(code.begin, code.end):
            remaining = code.argument(width) - first
            # Pixels past the end repeat the last one, and are never stored.
            pixels = [
                source + (corner + (minimum(remaining - 1, lane) + first) * step)
                for lane in range(run)
            ]
            run_lanes = Lanes(
                code, first, run, code.iota(run, I32) < minimum(remaining, run).to(I32)
            )
            for channel in code.loop(self.out_channels):
                totals = [code.variable(code.constant(0, word, run)) for _ in pixels]
                channel_weights = weights + channel * (window.tap_count * words)
                taps = StridedLoop(code, window.kernel_shape, [tap_strides, weight_strides])
                for source_offset, weight_offset in taps.iterate():
                    for lanes in vector_loop(code, words):
                        weight = lanes.load(channel_weights + weight_offset)
                        for total, pixel in zip(totals, pixels, strict=True):
                            x = lanes.load((pixel + source_offset).to(word))
                            total.value = multiplier.multiply_add(total.value, [x], [weight])
                pairs = list(zip(offsets, self.epilogue.strides, strict=True))
                channel_offsets = [
                    start + channel * code.argument(strides[-1]) for start, strides in pairs
                ]
                sums = horizontal_sums([total.value for total in totals])
                epilogue.store(
                    run_lanes, channel_offsets, sums, [strides[-2] for _, strides in pairs]
                )
        return code.kernel(
            "conv_few_filters", runs.count, self.out_channels * (window.tap_count * words + 40)
        )
