"""Winograd convolution, F(m, r): m outputs of r taps from m+r-1 multiplications, not m·r.

One or two axes are transformed. Each point of a Winograd tile has a plane, [tile][channel].

    input:  for Winograd tile:                  # one unit
                fill an indirection buffer with its pixels, or the row of padding
                for vector of channels:
                    planes[:, tile] = input transform(pixels)
    GEMM:   for plane:
                products[plane] = planes[plane] @ transformed weights[plane]
    output: for Winograd tile:                  # one unit
                for vector of channels:
                    pixels = output transform(products[:, tile])
                for pixel that is inside the output:
                    output[pixel] = epilogue(pixel)

A filter longer than r is split into parts of r taps. That needs m = r: each part then reads the
next tile, and the GEMM becomes a convolution over tiles. Along an axis with dilation d, d tiles
interleave.

Quantized layers take integer transforms, which are exact: u8 pixels give planes of i16, and the
products are i32.

The transforms take their sizes as arguments, which costs them little, so layers share their code.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    StridedLoop,
    axis_strides,
    channel_loop,
    strided_offset,
    vector_block_loop,
)
from emery.backends.cpu.kernels.winograd_matrices import WinogradTransform, tile_window
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I16, I32, I64, U8
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, fma, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


def _multiply_by_constant(matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """Emit `matrix @ values`, skipping the work for the matrix's zeros and ones."""

    def combination(row: list[float]) -> Expr:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = value if factor == 1 else value * factor
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = fma(value, factor, total) if value.is_float else value * factor + total
        return total

    return [combination(row) for row in matrix.tolist()]


def _apply_transform(
    vector: Lanes,
    dtype: np.dtype,
    matrices: Sequence[np.ndarray],
    load: Callable[[Index], Expr],
    store: Callable[[Index, Expr], None],
) -> None:
    """Apply each matrix along its axis of a tile of vectors, indexed in row-major order.

    All but one or two are the 1 x 1 identity. The first of two is applied to the tile's columns.
    """
    *first, last = (matrix for matrix in matrices if matrix.size > 1)
    results, width = last.shape
    lines = len(first[0]) if first else 1
    code, lanes = vector.code, vector.width
    if first:
        intermediate = code.stack_array(dtype, lines * width * lanes)
        for column in code.loop(width):
            values = [load(column + row * width) for row in range(first[0].shape[1])]
            for row, value in enumerate(_multiply_by_constant(first[0], values)):
                (intermediate + column * lanes + row * width * lanes).store(value)
    for line in code.loop(lines):
        indices = (line * width + column for column in range(width))
        values = [(intermediate + n * lanes).load(lanes) if first else load(n) for n in indices]
        for column, value in enumerate(_multiply_by_constant(last, values)):
            store(line * results + column, value)


def _tile_loop(
    code: KernelBuilder, grid: Shape, transforms: Sequence[WinogradTransform], window: Window
) -> Iterator[tuple[Index, Index, list[Index]]]:
    """Loop over this call's Winograd tiles, giving each one's index, image and first pixel."""
    rank = len(grid)
    tile_strides = tuple(dim.product(grid[axis + 1 :]) for axis in range(rank))
    tiles = StridedLoop(
        code, grid, [tile_strides, *(axis_strides(axis, rank) for axis in range(rank))]
    )
    for index, image, *coordinates in tiles.iterate(code.begin, code.end):
        axes = zip(coordinates, transforms, window.dilations, strict=True)
        yield (
            index,
            image,
            [
                tile + tile // code.size(d) * code.size(d) * (transform.outputs - 1)
                for tile, transform, d in axes
            ],
        )


def _pixel_loop(
    code: KernelBuilder,
    corner: Sequence[Index],
    sizes: Sequence[int],
    window: Window,
    limits: Shape,
) -> Iterator[tuple[Index, list[Index], Expr | None]]:
    """Loop over a tile's pixels, giving each one's index, position, and whether it is in bounds."""
    if not sizes:
        yield 0, [], None
        return
    axis = len(sizes) - 1
    for index, position, exists in _pixel_loop(code, corner, sizes[:-1], window, limits):
        for point in code.loop(sizes[axis]):
            coordinate = code.index(corner[axis] + point * code.size(window.dilations[axis]))
            fits = coordinate.in_range(code.size(limits[axis]))
            yield (
                index * sizes[axis] + point,
                [*position, coordinate],
                fits if exists is None else exists & fits,
            )


@dataclass(frozen=True)
class WinogradInput:
    """The input transform. Operands: the source, a row of padding, and the planes.

    `source_strides` are those of the batch and spatial axes. Channels are contiguous.
    """

    transforms: tuple[WinogradTransform, ...]
    batch: Size
    channels: int
    window: Window
    source_strides: Shape
    plane_stride: Size

    def generate(self, target: Target) -> Kernel:
        dtypes = [U8, U8, I16] if self.transforms[0].is_integer else [F32] * 3
        code = KernelBuilder(target._replace(embeds_sizes=False), dtypes)
        window, width = self.window, target.lanes
        if dtypes[-1] == I16:  # Twice as many fit a vector, but AVX2 cannot mask them.
            width = math.gcd(2 * width, self.channels)
        source, padding, planes = code.operands
        sizes = [transform.tile_size for transform in self.transforms]
        grid = (self.batch, *tile_window(window, self.transforms).input_shape)
        pixels = code.stack_array(I64, math.prod(sizes))
        for tile, image, first in _tile_loop(code, grid, self.transforms, window):
            corner = [
                start - code.argument(pad)
                for start, pad in zip(first, window.pads_before, strict=True)
            ]
            for pixel_index, position, exists in _pixel_loop(
                code, corner, sizes, window, window.input_shape
            ):
                assert exists is not None
                pixel = source + strided_offset(code, (image, *position), self.source_strides)
                pixels[pixel_index] = select(exists, pixel.address, padding.address)
            count = code.size(self.channels)
            for (lanes,) in vector_block_loop(code, count, width=width, multiple=self.channels):
                self._transform(code, lanes, pixels, planes + tile * code.size(self.channels))
        return code.kernel(
            "winograd_input", dim.product(grid), _cycles(self.transforms, self.channels, target)
        )

    def _transform(
        self, code: KernelBuilder, lanes: Lanes, pixels: Pointer, planes: Pointer
    ) -> None:
        stride = code.size(self.plane_stride)
        ahead = code.size(
            self.source_strides[-1] * self.transforms[-1].outputs * tuning.WINOGRAD_PREFETCH_TILES
        )

        def load(index: Index) -> Expr:
            pixel = code.pointer(pixels[index], code.operands[0].dtype)
            (pixel + ahead + lanes.start).prefetch()
            return lanes.load(pixel).to(planes.dtype)

        _apply_transform(
            lanes,
            planes.dtype,
            [transform.matrices.input for transform in self.transforms],
            load=load,
            store=lambda index, value: lanes.store(planes + index * stride, value),
        )


@dataclass(frozen=True)
class WinogradOutput:
    """The output transform. Operands: the planes of the GEMM's results, and the epilogue's."""

    transforms: tuple[WinogradTransform, ...]
    batch: Size
    out_channels: int
    window: Window
    plane_stride: Size
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        dtype = I32 if self.transforms[0].is_integer else F32
        code = KernelBuilder(target._replace(embeds_sizes=False), [dtype, *self.epilogue.dtypes])
        window, channels = self.window, self.out_channels
        planes, *epilogue_operands = code.operands
        epilogue = self.epilogue.bind(epilogue_operands)
        sizes = [transform.outputs for transform in self.transforms]
        grid = (self.batch, *tile_window(window, self.transforms).output_shape)
        for tile, image, corner in _tile_loop(code, grid, self.transforms, window):
            for lanes in channel_loop(code, channels):
                self._transform(code, lanes, planes + tile * code.size(channels), math.prod(sizes))
            for pixel_index, position, exists in _pixel_loop(
                code, corner, sizes, window, window.output_shape
            ):
                assert exists is not None
                with code.if_(exists):
                    offsets = [
                        strided_offset(code, (image, *position), s)
                        for s in self.epilogue.row_strides
                    ]
                    for lanes in channel_loop(code, channels):
                        vector = _output_vector(code, lanes, math.prod(sizes), pixel_index)
                        result = self._divide(vector.to(dtype).load(lanes.width))
                        epilogue.store(lanes, offsets, result)
                        epilogue.prefetch(
                            lanes, offsets, sizes[-1] * tuning.WINOGRAD_PREFETCH_TILES
                        )
        scratch = math.prod(sizes) * dim.round_up(channels, target.lanes) * F32.itemsize
        return code.kernel(
            "winograd_output",
            dim.product(grid),
            _cycles(self.transforms, channels, target),
            scratch,
        )

    def _transform(self, code: KernelBuilder, lanes: Lanes, planes: Pointer, pixels: int) -> None:
        stride = code.size(self.plane_stride)
        _apply_transform(
            lanes,
            planes.dtype,
            [transform.matrices.output for transform in self.transforms],
            load=lambda index: lanes.load(planes + index * stride),
            store=lambda index, value: (
                _output_vector(code, lanes, pixels, index).to(value.dtype).store(value)
            ),
        )

    def _divide(self, multiple: Expr) -> Expr:
        """Divide exactly by the integer matrices' divisor, even if `multiple` wrapped around."""
        divisor = math.prod(transform.divisor for transform in self.transforms)
        if divisor == 1:
            return multiple
        shift = (divisor & -divisor).bit_length() - 1
        return multiple * pow(divisor >> shift, -1, 2**32) >> shift


def _output_vector(code: KernelBuilder, lanes: Lanes, pixels: int, pixel: Index) -> Pointer:
    """Where a pixel's vector of channels is, in scratch memory that is [vector][pixel][lane]."""
    return code.scratch + lanes.start * pixels + pixel * lanes.width


def _cycles(transforms: Sequence[WinogradTransform], channels: int, target: Target) -> int:
    return (
        5
        * math.prod(transform.tile_size for transform in transforms)
        * (channels // target.lanes + 1)
    )
