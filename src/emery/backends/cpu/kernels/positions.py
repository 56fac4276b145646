"""Kernels that compute the positions along a sequence that a gather or a scatter then uses."""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import vector_loop
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.target import Target
from emery.codegen.expr import maximum, select
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


@dataclass(frozen=True)
class CachePositions:
    """The `count` positions from each batch item's start, in a cache of `length` positions.

    Operands: the starts, and the positions. `count` is at most `length`.
    """

    batch: Size
    count: Size
    length: Size
    starts: Access
    is_circular: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.starts.dtype, I64])
        starts, positions = code.operands
        count, length = code.argument(self.count), code.argument(self.length)
        for item in code.loop(code.end, code.begin):
            start = starts[item * code.size(self.starts.strides[0])].to(I64)
            if self.is_circular:
                start = start.binary("srem", maximum(length, 1))
                start = select(start < 0, start + length, start)
            else:
                is_outside = (count > 0) & ~start.in_range(length - count + 1)
                message = "the update at {} does not fit in a cache of length {}"
                code.fail_if(is_outside, message, start, length)
            for step in code.loop(count):
                position = start + step
                positions[item * count + step] = position - select(position < length, 0, length)
        return code.kernel("cache_positions", self.batch, 2 * self.count + 20)


@dataclass(frozen=True)
class ReversedPositions:
    """The positions that reverse the start of each sequence, and leave the rest of its `count`.

    Operands: the lengths to reverse, and the positions.
    """

    batch: Size
    count: Size
    lengths: Access

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.lengths.dtype, I64])
        lengths, positions = code.operands
        count = code.argument(self.count)
        for item in code.loop(code.end, code.begin):
            length = lengths[item * code.size(self.lengths.strides[0])].to(I64)
            message = "a sequence's length is outside 0 to {}"
            code.fail_if(~length.in_range(count + 1), message, count)
            for lanes in vector_loop(code, count):
                steps = code.iota(lanes.width) + lanes.start
                mirrored = select(steps < length, length - 1 - steps, steps)
                lanes.store(positions + item * count, mirrored)
        return code.kernel("reversed_positions", self.batch, self.count // 4 + 10)
