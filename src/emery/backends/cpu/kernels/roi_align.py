"""RoiAlign, vectorized over channels, and the kernels that make NHWC of what it reads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeGuard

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
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, intrinsic, minimum, select
from emery.codegen.masks import first_lane, last_lane
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_WORD_BITS = 64


def has_few_channels(channels: Size) -> TypeGuard[int]:
    return isinstance(channels, int) and channels <= tuning.ROI_SCALAR_CHANNELS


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
    # The last row stands in for missing ones, so there is no branch. Its own store comes last.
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
    """Operands: the regions, the images, and the result. A unit is a region.

        for each bin, and each block of channels:
            for each of the bin's taps along y, and each along x:
                accumulate the pixel's channels, times both weights

    The channels must be contiguous, unless they are so few that each is a scalar. For an NCHW
    result, a vector's width of bins go to scratch, and are transposed from there.
    """

    regions: Regions
    channels: Size
    strides: Shape  # Of the images: [image][y][x][channel].
    writes_nhwc: bool

    def generate(self, target: Target) -> Kernel:
        code, sampling = self.regions.builder(target, F32, F32), self.regions.sampling
        images, result = code.operands[2:]
        channels, bins = code.size(self.channels), math.prod(sampling.bins)
        image_stride, row_stride, column_stride = map(code.argument, self.strides[:3])
        is_direct = self.writes_nhwc or has_few_channels(self.channels)
        tile_size = 0 if is_direct else target.lanes * self.channels
        result_stride = bins if is_direct and not self.writes_nhwc else 1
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
                                values = lanes.load(pixel, self.strides[3])
                                total.value = self._accumulate(total.value, values, y, x)
                    for total, lanes in zip(totals, block, strict=True):
                        lanes.store(destination, total.value, result_stride)
        cycles = bins * (50 + 16 * self.channels // target.lanes)
        scratch_bytes = tile_size * F32.itemsize + tap_table_bytes(sampling)
        return code.kernel("roi_align", self.regions.count, cycles, scratch_bytes)

    def _accumulate(self, total: Expr, values: Expr, y: Tap, x: Tap) -> Expr:
        if not self.regions.sampling.takes_maximum:
            return fma(values, y.weight * x.weight, total)
        weights = select(values < 0, y.least_weight * x.least_weight, y.weight * x.weight)
        return nan_propagating_max(total, values * weights)

    def _channel_blocks(self, code: KernelBuilder) -> Iterator[list[Lanes]]:
        if has_few_channels(self.channels):
            return iter([[Lanes(code, channel, 1) for channel in range(self.channels)]])
        unroll = tuning.ROI_VECTORS
        if isinstance(self.channels, int):
            vectors = max(self.channels // code.target.lanes, 1)
            unroll = vectors // math.ceil(vectors / tuning.ROI_VECTORS)
        count, multiple = code.size(self.channels), known_divisor(self.channels)
        return vector_block_loop(code, count, unroll=unroll, multiple=multiple)

    def _bins(self, code: KernelBuilder, pooled: Pointer) -> Iterator[tuple[Index, Pointer]]:
        """Loop over a region's bins, giving the place for each one's channels."""
        channels, bins = code.size(self.channels), math.prod(self.regions.sampling.bins)
        if self.writes_nhwc or has_few_channels(self.channels):
            for index in code.loop(bins):
                yield index, pooled + index * (channels if self.writes_nhwc else 1)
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


def mark_words(width: Size) -> Size:
    """The i64 words that hold a bit for each pixel of a row."""
    return dim.ceil_divide(width, _WORD_BITS)


@dataclass(frozen=True)
class MarkSampledPixels:
    """Operands: the regions, and [image][y][word] bits that say which pixels they sample."""

    regions: Regions

    def generate(self, target: Target) -> Kernel:
        code, sampling = self.regions.builder(target, I64), self.regions.sampling
        marks, row_marks = code.operands[2], code.scratch.to(I64)
        height, width = sampling.image_shape
        words, row_count = code.argument(mark_words(width)), code.argument(height)
        for word in code.loop(code.argument(self.regions.images) * row_count * words):
            marks[word] = 0
        rows, columns = tables = tap_tables(code, sampling, row_marks + words)
        for _, image in self.regions.loop(code, 0, code.argument(self.regions.count), tables):
            for word in code.loop(words):
                row_marks[word] = 0
            for x in columns.taps(0, sampling.bins[1]):
                row_marks[x.pixel // _WORD_BITS] |= code.index(1) << x.pixel % _WORD_BITS
            for y in rows.taps(0, sampling.bins[0]):
                for word in code.loop(words):
                    marks[(image * row_count + y.pixel) * words + word] |= row_marks[word]
        scratch_bytes = mark_words(width) * I64.itemsize + tap_table_bytes(sampling)
        return code.kernel("mark_sampled_pixels", 1, 1, scratch_bytes)


def _set_bits(bits: Expr, count: int) -> list[Expr]:
    """The positions of the lowest `count` bits that are set. The highest repeats if need be."""
    positions, highest = [], last_lane(bits)
    for _ in range(count):
        positions.append(minimum(first_lane(bits), highest))
        bits &= bits - 1
    return positions


@dataclass(frozen=True)
class CopyMarkedPixels:
    """Copy some pixels to NHWC. Operands: their marks, NCHW images, and the copy. A unit is a row.

    A tile of pixels and channels is transposed whole, unless few of its pixels are marked.
    """

    shape: Shape
    strides: Shape  # Of the images, whose rows are contiguous.

    def generate(self, target: Target) -> Kernel:
        code, lanes = KernelBuilder(target, [I64, F32, F32]), target.lanes
        marks, images, copy = code.operands
        sparse_limit = lanes // tuning.ROI_SPARSE_RATIO
        channels, height, width = map(code.argument, self.shape[1:])
        image_stride, channel_stride, row_stride = map(code.argument, self.strides[:3])
        for row in code.loop(code.end, code.begin):
            row_marks = marks + row * code.argument(mark_words(self.shape[3]))
            pixels = images + row // height * image_stride + code.index(row) % height * row_stride
            for x in code.loop(width, step=lanes):
                bits = row_marks[x // _WORD_BITS] >> code.index(x) % _WORD_BITS & (2**lanes - 1)
                source, result = pixels + x, copy + (row * width + x) * channels
                is_dense = intrinsic("ctpop", bits) > sparse_limit
                with code.if_(is_dense):
                    for first in code.loop(channels, step=lanes):
                        shape = minimum(channels - first, lanes), minimum(width - x, lanes)
                        tile = source + first * channel_stride, channel_stride
                        _transpose_tile(code, tile, (result + first, channels), shape)
                with code.if_(bits.ne(0) & ~is_dense):
                    marked = _set_bits(bits, sparse_limit)
                    for channel in code.loop(channels):
                        line = source + channel * channel_stride
                        for pixel in marked:
                            result[pixel * channels + channel] = line[pixel]
        cycles = dim.product(self.shape[1::2]) // 2
        return code.kernel("copy_marked_pixels", dim.product(self.shape[::2]), cycles)
