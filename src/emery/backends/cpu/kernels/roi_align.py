"""RoiAlign, vectorized over channels, and the kernels that make NHWC of what it reads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max
from emery.backends.cpu.kernels.loops import Lanes, known_divisor, vector_block_loop
from emery.backends.cpu.kernels.roi_taps import (
    RoiSampling,
    Tap,
    TapTable,
    tap_table_bytes,
    tap_tables,
)
from emery.backends.cpu.kernels.shuffles import transpose_vectors
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

# Tuning
# RoiAlign accumulates this many vectors of channels at once, which share each tap's weight.
ROI_VECTORS = 8


@dataclass(frozen=True)
class Regions:
    """The operands that kernels here begin with: [region][4] corners, and each region's image."""

    count: Size
    images: Size
    index_dtype: np.dtype
    sampling: RoiSampling

    def builder(self, target: Target, *dtypes: np.dtype) -> KernelBuilder:
        return KernelBuilder(target, [F32, self.index_dtype, *dtypes])

    def loop(
        self, code: KernelBuilder, begin: Index, end: Index, tables: list[TapTable]
    ) -> Iterator[tuple[Index, Expr]]:
        """Loop over regions, filling the tap tables for each. Yield its number and its image's."""
        corners, image_indices = code.operands[:2]
        for region in code.loop(end, begin):
            image = code.checked_index(image_indices[region], code.argument(self.images))
            for table in tables:
                table.fill(corners + 4 * region)
            yield region, image


def _transpose_tile(
    code: KernelBuilder,
    source: tuple[Pointer, Index],
    result: tuple[Pointer, Index],
    shape: tuple[Index, Index],
) -> None:
    """Transpose a tile of at most a vector's width on each side. Each place has a row stride."""
    lanes, (rows, columns) = code.target.lanes, shape
    row_mask, column_mask = (code.iota(lanes, I32) < code.index(n).to(I32) for n in shape)
    # The last row stands in for any that are missing, which takes no branch.
    vectors = transpose_vectors(
        [
            (source[0] + minimum(i, rows - 1) * source[1]).load(lanes, column_mask)
            for i in range(lanes)
        ]
    )
    for i in reversed(range(lanes)):
        (result[0] + minimum(i, columns - 1) * result[1]).store(vectors[i], row_mask)


@dataclass(frozen=True)
class RoiAlign:
    """Operands: the regions, images with contiguous channels, and the result. A unit is a region.

        for each bin, and each block of channels:
            for each of the bin's taps along y, and each along x:
                accumulate the pixel's channels, times both weights

    For an NCHW result, a vector's width of bins go to scratch, and are transposed from there.
    """

    regions: Regions
    channels: Size
    strides: Shape  # Of the images: [image][y][x].
    writes_nhwc: bool

    def generate(self, target: Target) -> Kernel:
        code, sampling = self.regions.builder(target, F32, F32), self.regions.sampling
        images, result = code.operands[2:]
        channels, bins = code.size(self.channels), math.prod(sampling.bins)
        image_stride, row_stride, column_stride = map(code.argument, self.strides)
        tile_size = 0 if self.writes_nhwc else target.lanes * self.channels
        rows, columns = tables = tap_tables(code, sampling, code.scratch + code.size(tile_size))
        for region, image in self.regions.loop(code, code.begin, code.end, tables):
            pixels, pooled = images + image * image_stride, result + region * bins * channels
            for index, destination in self._bins(code, pooled):
                for block in self._channel_blocks(code):
                    initial = -math.inf if sampling.takes_maximum else 0
                    totals = [code.variable(code.constant(initial, F32, x.width)) for x in block]
                    for y in rows.taps(index // sampling.bins[1]):
                        row = pixels + y.pixel * row_stride
                        for x in columns.taps(index % sampling.bins[1]):
                            pixel = row + x.pixel * column_stride
                            for total, lanes in zip(totals, block, strict=True):
                                total.value = self._accumulate(total.value, lanes.load(pixel), y, x)
                    for total, lanes in zip(totals, block, strict=True):
                        lanes.store(destination, total.value)
        cycles = bins * (50 + 16 * self.channels // target.lanes)
        scratch_bytes = tile_size * F32.itemsize + tap_table_bytes(sampling)
        return code.kernel("roi_align", self.regions.count, cycles, scratch_bytes)

    def _accumulate(self, total: Expr, values: Expr, y: Tap, x: Tap) -> Expr:
        if not self.regions.sampling.takes_maximum:
            return fma(values, y.weight * x.weight, total)
        weights = select(values < 0, y.least_weight * x.least_weight, y.weight * x.weight)
        return nan_propagating_max(total, values * weights)

    def _channel_blocks(self, code: KernelBuilder) -> Iterator[list[Lanes]]:
        unroll = ROI_VECTORS
        if isinstance(self.channels, int):
            vectors = max(self.channels // code.target.lanes, 1)
            unroll = vectors // math.ceil(vectors / ROI_VECTORS)
        count, multiple = code.size(self.channels), known_divisor(self.channels)
        return vector_block_loop(code, count, unroll=unroll, multiple=multiple)

    def _bins(self, code: KernelBuilder, pooled: Pointer) -> Iterator[tuple[Index, Pointer]]:
        """Loop over a region's bins, giving the place for each one's channels."""
        channels, bins = code.size(self.channels), math.prod(self.regions.sampling.bins)
        if self.writes_nhwc:
            for index in code.loop(bins):
                yield index, pooled + index * channels
            return
        width = code.target.lanes
        for first in code.loop(bins, step=width):
            count = minimum(bins - first, width)
            for index in code.loop(count):
                yield first + index, code.scratch + index * channels
            for channel in code.loop(channels, step=width):
                source, result = code.scratch + channel, pooled + channel * bins + first
                shape = count, minimum(channels - channel, width)
                _transpose_tile(code, (source, channels), (result, bins), shape)


@dataclass(frozen=True)
class FindSampledSpans:
    """Operands: the regions, and for each row of each image the range of x that they sample."""

    regions: Regions

    def generate(self, target: Target) -> Kernel:
        code, sampling = self.regions.builder(target, I64), self.regions.sampling
        spans = code.operands[2]
        height, width = map(code.argument, sampling.image_shape)
        for row in code.loop(code.argument(self.regions.images) * height):
            spans[2 * row], spans[2 * row + 1] = width, 0
        rows, columns = tables = tap_tables(code, sampling, code.scratch)
        for _, image in self.regions.loop(code, 0, code.argument(self.regions.count), tables):
            first, end = code.variable(width), code.variable(0)
            for x in columns.taps(0, sampling.bins[1]):
                first.value = minimum(first.value, x.pixel)
                end.value = maximum(end.value, x.pixel + 1)
            for y in rows.taps(0, sampling.bins[0]):
                span = spans + 2 * (image * height + y.pixel)
                span[0], span[1] = minimum(span[0], first.value), maximum(span[1], end.value)
        return code.kernel("find_sampled_spans", 1, 1, tap_table_bytes(sampling))


@dataclass(frozen=True)
class TransposeSpans:
    """Copy only some spans of rows to NHWC. Operands: the spans, NCHW images, and the copy."""

    shape: Shape
    strides: Shape  # Of the images, whose rows are contiguous.

    def generate(self, target: Target) -> Kernel:
        code, lanes = KernelBuilder(target, [I64, F32, F32]), target.lanes
        spans, images, copy = code.operands
        channels, height, width = map(code.argument, self.shape[1:])
        image_stride, channel_stride, row_stride = map(code.argument, self.strides[:3])
        for row in code.loop(code.end, code.begin):
            first, end = spans[2 * row], spans[2 * row + 1]
            pixels = images + row // height * image_stride + row % height * row_stride
            for channel in code.loop(channels, step=lanes):
                for x in code.loop(end, first, lanes):
                    source = pixels + channel * channel_stride + x
                    result = copy + (row * width + x) * channels + channel
                    shape = minimum(channels - channel, lanes), minimum(end - x, lanes)
                    _transpose_tile(code, (source, channel_stride), (result, channels), shape)
        cycles = dim.product(self.shape[1::2]) // 2
        return code.kernel("transpose_spans", dim.product(self.shape[::2]), cycles)
