"""Find the range of f32 values, so that they can be quantized as the model runs."""

import functools
import operator
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import UNROLL, StridedLoop, axis_strides, reduce_lanes, vector_block_loop
from emery.backends.cpu.microkernels.operand_types import BLOCK_TAIL_WORDS, WORD_BYTES
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I8, I32, ROUNDING_MAGIC
from emery.codegen.expr import fma, intrinsic, maximum, minimum, select
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

_I8_MAX = 127
_MIN_ABSMAX = 1e-30  # Its reciprocal is still finite.


@dataclass(frozen=True)
class MinMax:
    """Operands: dense `rows` of `length`, and for each `chunk` of each its least and its greatest.

    Zero is always between them. Both are NaN if an element is not finite.
    """

    rows: Size
    length: Size
    chunk: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32])
        count = dim.maximum(dim.ceil_divide(self.length, self.chunk), 1)
        source, output = code.operands
        strides = [(self.length, 0), axis_strides(1, 2, self.chunk), (2 * count, 2)]
        chunks, zero = StridedLoop(code, (self.rows, count), strides), code.constant(0, F32, target.lanes)
        for row, start, place in chunks.iterate(code.begin, code.end):
            lows, highs, flaws = ([code.variable(zero) for _ in range(UNROLL)] for _ in range(3))
            length = minimum(code.size(self.length) - start, code.size(self.chunk))
            for block in vector_block_loop(code, length, start, UNROLL):
                for lanes, low, high, flaw in zip(block, lows, highs, flaws, strict=False):
                    x = lanes.load(source + row)
                    low.value, high.value = minimum(low.value, x), maximum(high.value, x)
                    flaw.value = fma(x, 0.0, flaw.value)
            spoilt = functools.reduce(operator.add, (part.value for part in flaws))
            for at, (parts, combine) in enumerate([(lows, minimum), (highs, maximum)]):
                extreme = reduce_lanes(functools.reduce(combine, (p.value for p in parts)), combine)
                output[place + at] = extreme + reduce_lanes(spoilt, operator.add)
        return code.kernel("extremes", chunks.count, 2 * self.chunk // target.lanes + 40)


@dataclass(frozen=True)
class QuantizeBlocks:
    """Operands: `count` dense blocks of `size`, and the left factor that `BlockFactors` describes.

    For weights `in_nibbles`, the even ones of every eight levels come before the odd ones.
    """

    count: Size
    block_size: int
    is_for_4_bits: bool

    def generate(self, target: Target) -> Kernel:
        code, lanes = KernelBuilder(target, [F32, I8]), max(target.lanes, 8)
        order = [at + k for at in range(0, lanes, 8) for k in (0, 2, 4, 6, 1, 3, 5, 7)]
        for number in code.loop(code.end, code.begin):
            source = code.operands[0] + number * self.block_size
            output = code.operands[1] + number * (self.block_size + BLOCK_TAIL_WORDS * WORD_BYTES)
            # As integers, magnitudes keep their order and a NaN is the greatest.
            peaks, sums = (code.variable(code.constant(0, I32, lanes)) for _ in range(2))
            for at in code.loop(self.block_size, step=lanes):
                magnitudes = intrinsic("fabs", (source + at).load(lanes)).bitcast(I32)
                peaks.value = maximum(peaks.value, magnitudes)
            peak = reduce_lanes(peaks.value, maximum).bitcast(F32)
            gain = select(peak > _MIN_ABSMAX, _I8_MAX / peak, 0)
            for at in code.loop(self.block_size, step=lanes):
                shifted = (source + at).load(lanes) * gain + ROUNDING_MAGIC
                levels = shifted.bitcast(I32) - code.constant(ROUNDING_MAGIC, F32).bitcast(I32)
                sums.value += levels
                (output + at).store((levels.shuffle(order) if self.is_for_4_bits else levels).to(I8))
            tail = output + self.block_size
            tail.to(F32)[0] = peak / _I8_MAX
            tail.to(I32)[1] = reduce_lanes(sums.value, operator.add)
        return code.kernel("quantise_blocks", self.count, 6 * self.block_size // lanes + 30)
