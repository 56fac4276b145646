"""MaxUnpool and Col2Im, which spread contiguous planes out into larger ones.

A unit clears one plane of the output and then fills it, while it is still in cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import vector_loop
from emery.backends.cpu.kernels.pixel_loop import steps_before
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import Index
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import contiguous_strides


def _clear(code: KernelBuilder, row: Pointer, length: Index) -> None:
    code.call_void("llvm.memset.p0.i64", row, "i8 0", length * row.dtype.itemsize, "i1 false")


@dataclass(frozen=True)
class Unpool:
    """Scatter values by flat indices. Operands: values, indices, a flag for each plane, output.

    An index that leaves its own plane is skipped, since another thread may be writing there, and
    sets the plane's flag. The kernel with `is_fallback` follows: if a flag is set, it does all the
    work again in one unit, so that the last of several values for an element wins.
    """

    dtype: np.dtype
    index_dtype: np.dtype
    planes: Size
    values: Size  # The count in each plane, as is the next.
    outputs: Size
    is_fallback: bool = False

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, self.index_dtype, BOOL, self.dtype])
        return self._fallback(code) if self.is_fallback else self._by_plane(code)

    def _by_plane(self, code: KernelBuilder) -> Kernel:
        values, indices, flags, output = code.operands
        count, size = code.argument(self.values), code.argument(self.outputs)
        for plane in code.loop(code.end, code.begin):
            start = plane * size
            _clear(code, output + start, size)
            flags[plane] = 0
            for position in code.loop((plane + 1) * count, plane * count):
                index = indices[position].to(I64)
                is_own = (index - start).in_range(size)
                with code.if_(is_own):
                    output[index] = values[position]
                with code.if_(~is_own):
                    flags[plane] = 1
        cycles = 2 * self.values + self.outputs // code.target.lanes
        return code.kernel("unpool", self.planes, cycles)

    def _fallback(self, code: KernelBuilder) -> Kernel:
        values, indices, flags, output = code.operands
        size = code.argument(self.planes * self.outputs)
        for plane in code.loop(code.argument(self.planes)):
            with code.if_(flags[plane]):
                for position in code.loop(code.argument(self.planes * self.values)):
                    output[code.checked_index(indices[position], size)] = values[position]
                code.ret()
        return code.kernel("unpool_fallback", 1, 1)


@dataclass(frozen=True)
class Col2Im:
    """Add [plane][*taps][*blocks] into [plane][*image]. Operands: the columns and the output.

    The window slides over the image, and its output pixels are the blocks.
    """

    dtype: np.dtype
    planes: Size
    window: Window

    def generate(self, target: Target) -> Kernel:
        code, window = KernelBuilder(target, [self.dtype] * 2), self.window
        pixels, blocks = dim.product(window.input_shape), dim.product(window.output_shape)
        columns, output = code.operands
        step = window.strides[-1]
        for plane in code.loop(code.end, code.begin):
            image = output + plane * code.size(pixels)
            _clear(code, image, code.size(pixels))
            for tap, starts in self._taps(code, window.rank):
                column = columns + (plane * window.tap_count + tap) * code.size(blocks)
                ranges = [self._blocks_inside(code, *item) for item in enumerate(starts)]
                first, stop = ranges[-1]
                for block, pixel in self._rows(code, starts, ranges[:-1]):
                    source, row = column + block, image + (pixel + starts[-1])
                    if step == 1:
                        for lanes in vector_loop(code, stop - first, first):
                            lanes.store(row, lanes.load(row) + lanes.load(source))
                        continue
                    for position in code.loop(stop, first):
                        row[position * step] += source[position]
        cycles = (window.tap_count * blocks * (4 if step == 1 else 16) + pixels) // 16
        return code.kernel("col2im", self.planes, cycles)

    def _taps(self, code: KernelBuilder, axes: int) -> Iterator[tuple[Index, list[Index]]]:
        """Loop over taps, giving each one's index, and where it is in the first block."""
        if not axes:
            yield 0, []
            return
        window, axis = self.window, axes - 1
        for index, starts in self._taps(code, axis):
            for tap in code.loop(window.kernel_shape[axis]):
                start = tap * window.dilations[axis] - code.size(window.pads_before[axis])
                yield index * window.kernel_shape[axis] + tap, [*starts, start]

    def _blocks_inside(self, code: KernelBuilder, axis: int, start: Index) -> tuple[Index, Index]:
        """The range of an axis's blocks in which a tap is inside the image."""
        step, count = self.window.strides[axis], code.size(self.window.output_shape[axis])
        size = code.size(self.window.input_shape[axis])
        return steps_before(-start, step, count), steps_before(size - start, step, count)

    def _rows(
        self, code: KernelBuilder, starts: list[Index], ranges: list[tuple[Index, Index]]
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over rows of blocks, giving each one's offset in a column and in the image."""
        if not ranges:
            yield 0, 0
            return
        window, axis, (first, stop) = self.window, len(ranges) - 1, ranges[-1]
        block_stride = code.size(contiguous_strides(window.output_shape)[axis])
        pixel_stride = code.size(contiguous_strides(window.input_shape)[axis])
        for block, pixel in self._rows(code, starts, ranges[:-1]):
            for row in code.loop(stop, first):
                position = row * window.strides[axis] + starts[axis]
                yield block + row * block_stride, pixel + position * pixel_stride
