"""Winograd's convolution, F(m, r): m outputs of r taps from m+r-1 products, instead of m·r.

Three steps: transform each patch of the input into planes of [patch][channel]; multiply each plane
by its own transformed weights; transform the products back. One or two axes are transformed. A
filter longer than r is a sum of parts, each m further on, so the products convolve the patches.
Along an axis with dilation d, d patches interleave.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, strided_offset, vector_loop
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.base.locks import cached_property
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, fma, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

# By the side of a patch: where the polynomials are sampled, beside infinity. Of the points that are
# exact in binary, these were found to magnify rounding errors least.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}

_PATCHES_AHEAD = 2  # Of those that are prefetched.


class TransformMatrices(NamedTuple):
    """outputs = output @ ((weights @ taps) * (input @ patch))"""

    input: np.ndarray
    weights: np.ndarray
    output: np.ndarray


@dataclass(frozen=True)
class WinogradTransform:
    """F(outputs, taps) along one axis. F(1, 1) leaves the axis as it is."""

    outputs: int
    taps: int

    @property
    def tile_size(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def matrices(self) -> TransformMatrices:
        """The Toom-Cook construction."""
        points = np.array(_POINTS[self.tile_size], float)
        others = [np.delete(points, index) for index in range(len(points))]

        def sampling(terms: int) -> np.ndarray:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
        rows = [
            *(np.append(np.poly(rest)[::-1], 0) for rest in others),
            np.atleast_1d(np.poly(points))[::-1],
        ]
        weights = sampling(self.taps) / np.array([*scales, 1])[:, None]
        return TransformMatrices(np.array(rows), weights, sampling(self.outputs).T)

    @property
    def error_growth(self) -> float:
        """The typical rounding error, as a multiple of a direct sum's with as many terms."""
        patch, weights, output = (matrix**2 for matrix in self.matrices)
        return math.sqrt((output @ (patch.sum(1) * weights.sum(1))).mean() / self.taps)


def tile_window(window: Window, tilings: Sequence[WinogradTransform]) -> Window:
    """The convolution that each plane undergoes."""
    parts = tuple(
        -(-taps // tiling.taps) for taps, tiling in zip(window.kernel_shape, tilings, strict=True)
    )
    axes = list(zip(window.output_shape, window.dilations, tilings, strict=True))
    result = tuple(dim.ceil_divide(size, tiling.outputs * d) * d for size, d, tiling in axes)
    source = tuple(
        n + (count - 1) * d for n, count, d in zip(result, parts, window.dilations, strict=True)
    )
    none = (0,) * window.rank
    return Window(source, result, parts, window.strides, window.dilations, none, none)


def _apply(matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """matrix @ values, without the work that its zeros and ones allow to skip."""

    def combination(row: list[float]) -> Expr:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = value if factor == 1 else value * factor
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = fma(value, factor, total)
        return total

    return [combination(row) for row in matrix.tolist()]


def _transform(
    code: KernelBuilder,
    matrices: Sequence[np.ndarray],
    load: Callable[[Index], Expr],
    store: Callable[[Index, Expr], None],
) -> None:
    """Apply each matrix along its axis of a block of vectors, numbered row by row."""
    *first, last = (matrix for matrix in matrices if matrix.size > 1)
    (results, width), lanes, lines = last.shape, code.target.lanes, len(first[0]) if first else 1
    if first:
        half = code.stack_array(F32, lines * width * lanes)
        for column in code.loop(width):
            values = [load(column + row * width) for row in range(first[0].shape[1])]
            for row, value in enumerate(_apply(first[0], values)):
                (half + column * lanes + row * width * lanes).store(value)
    for line in code.loop(lines):
        numbers = (line * width + column for column in range(width))
        values = [(half + n * lanes).load(lanes) if first else load(n) for n in numbers]
        for column, value in enumerate(_apply(last, values)):
            store(line * results + column, value)


def _patches(
    code: KernelBuilder, grid: Shape, tilings: Sequence[WinogradTransform], window: Window
) -> Iterator[tuple[Index, Index, list[Index]]]:
    """Loop over this call's patches: each one's number, its image, and its first position."""
    rank = len(grid)
    numbers = tuple(dim.product(grid[axis + 1 :]) for axis in range(rank))
    walk = StridedLoop(code, grid, [numbers, *(axis_strides(axis, rank) for axis in range(rank))])
    for number, image, *places in walk.iterate(code.begin, code.end):
        axes = zip(places, tilings, window.dilations, strict=True)
        yield number, image, [at + at // d * ((tiling.outputs - 1) * d) for at, tiling, d in axes]


def _places(
    code: KernelBuilder,
    corner: Sequence[Index],
    sides: Sequence[int],
    window: Window,
    limits: Shape,
) -> Iterator[tuple[Index, list[Index], Expr | None]]:
    """Loop over a patch's places: each one's number, its position, and whether it exists."""
    if not sides:
        yield 0, [], None
        return
    axis = len(sides) - 1
    for number, position, exists in _places(code, corner, sides[:-1], window, limits):
        for step in code.loop(sides[axis]):
            at = code.index(corner[axis] + step * window.dilations[axis])
            fits = at.in_range(code.size(limits[axis]))
            yield (
                number * sides[axis] + step,
                [*position, at],
                fits if exists is None else exists & fits,
            )


@dataclass(frozen=True)
class WinogradInput:
    """Operands: the source, a row of zeros, and the planes, `plane_stride` apart.

    `source` holds the strides of the batch and spatial axes. Channels are contiguous.
    """

    transforms: tuple[WinogradTransform, ...]
    batch: Size
    channels: int
    window: Window
    source_strides: Shape
    plane_stride: Size

    def generate(self, target: Target) -> Kernel:
        code, window = KernelBuilder(target, [F32] * 3), self.window
        source, zeros, planes = code.operands
        sides = [tiling.tile_size for tiling in self.transforms]
        grid = (self.batch, *tile_window(window, self.transforms).input_shape)
        pixels = code.stack_array(I64, math.prod(sides))
        for number, image, first in _patches(code, grid, self.transforms, window):
            corner = [
                at - code.size(pad) for at, pad in zip(first, window.pads_before, strict=True)
            ]
            for place, position, exists in _places(code, corner, sides, window, window.input_shape):
                assert exists is not None
                pixel = source + strided_offset(code, (image, *position), self.source_strides)
                pixels[place] = select(exists, pixel.address, zeros.address)
            for lanes in vector_loop(code, self.channels):
                self._transform(code, lanes, pixels, planes + number * self.channels)
        return code.kernel(
            "winograd_input", dim.product(grid), _cycles(self.transforms, self.channels, target)
        )

    def _transform(
        self, code: KernelBuilder, lanes: Lanes, pixels: Pointer, planes: Pointer
    ) -> None:
        stride = code.size(self.plane_stride)
        ahead = code.size(self.source_strides[-1] * self.transforms[-1].outputs * _PATCHES_AHEAD)

        def load(number: Index) -> Expr:
            pixel = code.pointer(pixels[number], F32)
            (pixel + ahead + lanes.start).prefetch()
            return lanes.load(pixel)

        _transform(
            code,
            [tiling.matrices.input for tiling in self.transforms],
            load=load,
            store=lambda number, value: lanes.store(planes + number * stride, value),
        )


@dataclass(frozen=True)
class WinogradOutput:
    """Operands: the planes of products, `plane_stride` apart; the epilogue's."""

    transforms: tuple[WinogradTransform, ...]
    batch: Size
    out_channels: int
    window: Window
    plane_stride: Size
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code, window = KernelBuilder(target, [F32, *self.epilogue.dtypes]), self.window
        sides, filters = [tiling.outputs for tiling in self.transforms], self.out_channels
        grid = (self.batch, *tile_window(window, self.transforms).output_shape)
        for number, image, corner in _patches(code, grid, self.transforms, window):
            for lanes in vector_loop(code, filters):
                self._transform(code, lanes, code.operands[0] + number * filters)
            for place, position, exists in _places(
                code, corner, sides, window, window.output_shape
            ):
                assert exists is not None
                with code.if_(exists):
                    offsets = [
                        strided_offset(code, (image, *position), s) for s in self.epilogue.row_strides
                    ]
                    for lanes in vector_loop(code, filters):
                        result = lanes.load(code.scratch + place * filters)
                        self.epilogue.store(lanes, offsets, result)
                        self.epilogue.prefetch(lanes, offsets, sides[-1] * _PATCHES_AHEAD)
        scratch = math.prod(sides) * filters * F32.itemsize
        return code.kernel(
            "winograd_output", dim.product(grid), _cycles(self.transforms, filters, target), scratch
        )

    def _transform(self, code: KernelBuilder, lanes: Lanes, planes: Pointer) -> None:
        stride = code.size(self.plane_stride)
        _transform(
            code,
            [tiling.matrices.output for tiling in self.transforms],
            load=lambda number: lanes.load(planes + number * stride),
            store=lambda number, value: lanes.store(code.scratch + number * self.out_channels, value),
        )


def _cycles(tilings: Sequence[WinogradTransform], channels: int, target: Target) -> int:
    return 5 * math.prod(tiling.tile_size for tiling in tilings) * (channels // target.lanes + 1)
