"""Winograd's 3×3 convolution, F(m×m, 3×3): (m+2)² products for m² outputs, instead of 9·m².

Three steps: transform each (m+2)² patch of the input into planes of [patch][channel]; multiply
each plane by its own transformed weights; transform the products back.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.base.window import Window
from emery.jit.expr import Expr, Index, at_most, multiply_add, select
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.kernels.convention import Kernel, KernelCode
from emery.kernels.formula import Formula
from emery.kernels.loops import Lanes, Walk, along, offset, vectors

# Where the polynomials are sampled, beside infinity. Points of like magnitude round better than
# the textbook's 1 and 2, and these are exact in binary.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class Matrices(NamedTuple):
    """outputs = output @ ((weights @ taps) * (input @ patch)), along each axis in turn."""

    input: np.ndarray
    weights: np.ndarray
    output: np.ndarray


@functools.cache
def matrices(outputs: int) -> Matrices:
    """The Toom-Cook construction."""
    points = np.array(_POINTS[outputs], float)
    others = [np.delete(points, index) for index in range(len(points))]

    def sampling(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
    interpolation = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    weights = sampling(3) / np.array([*scales, 1])[:, None]
    return Matrices(np.array(interpolation), weights, sampling(outputs).T)


def transform_weights(taps: np.ndarray, outputs: int, into: np.ndarray) -> None:
    """From [9][anything] to [(outputs+2)²][anything]."""
    along_one_axis = matrices(outputs).weights
    np.matmul(np.kron(along_one_axis, along_one_axis).astype(F32), taps, out=into)


def patch_grid(batch: Size, window: Window, outputs: int) -> Shape:
    return (batch, *(dim.ceil_divide(size, outputs) for size in window.result))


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
                total = multiply_add(value, factor, total)
        return total

    return [combination(row) for row in matrix.tolist()]


def _transform(
    code: KernelCode,
    matrix: np.ndarray,
    load: Callable[[Index], Expr],
    store: Callable[[Index, Expr], None],
) -> None:
    """matrix @ square @ matrix.T, on a square of vectors numbered row by row."""
    results, side = matrix.shape
    lanes = code.target.lanes
    half = code.stack_array(F32, results * side * lanes)
    for column in code.loop(side):
        values = [load(column + row * side) for row in range(side)]
        for row, value in enumerate(_apply(matrix, values)):
            (half + column * lanes + row * side * lanes).store(value)
    for line in code.loop(results):
        values = [(half + line * (side * lanes) + i * lanes).load(lanes) for i in range(side)]
        for i, value in enumerate(_apply(matrix, values)):
            store(line * results + i, value)


@dataclass(frozen=True)
class WinogradInput:
    """Operands: the source, a row of zeros, and the planes, `plane_stride` apart.

    `source` holds the strides of the batch and spatial axes. Channels are contiguous.
    """

    outputs: int
    batch: Size
    channels: int
    window: Window
    source: Shape
    plane_stride: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelCode(target, [F32] * 3)
        source, zeros, planes = code.operands
        side, window = self.outputs + 2, self.window
        grid = patch_grid(self.batch, window, self.outputs)
        pixels = code.stack_array(I64, side * side)
        patches = Walk(code, grid, _patch_strides(grid, self.outputs, self.channels))
        for start, image, top, left in patches.each(code.begin, code.end):
            for row in code.loop(side):
                y = code.index(top + row - code.size(window.pads_before[0]))
                for column in range(side):
                    x = code.index(left + column - code.size(window.pads_before[1]))
                    height, width = map(code.size, window.source)
                    inside = y.is_index_below(height) & x.is_index_below(width)
                    pixel = source + offset(code, (image, y, x), self.source)
                    pixels[row * side + column] = select(inside, pixel.address, zeros.address)
            for lanes in vectors(code, self.channels):
                self._transform(code, lanes, pixels, planes + start)
        return code.kernel("winograd_input", patches.count, _cycles(side, self.channels, target))

    def _transform(self, code: KernelCode, lanes: Lanes, pixels: Pointer, planes: Pointer) -> None:
        stride = code.size(self.plane_stride)
        _transform(
            code,
            matrices(self.outputs).input,
            load=lambda number: lanes.load(code.pointer(pixels[number], F32)),
            store=lambda number, value: lanes.store(planes + number * stride, value),
        )


@dataclass(frozen=True)
class WinogradOutput:
    """Operands: the planes of products, `plane_stride` apart; the epilogue's."""

    outputs: int
    batch: Size
    filters: int
    window: Window
    plane_stride: Size
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelCode(target, [F32, *self.epilogue.dtypes])
        outputs, filters = self.outputs, self.filters
        grid = patch_grid(self.batch, self.window, outputs)
        height, width = map(code.size, self.window.result)
        patches = Walk(code, grid, _patch_strides(grid, outputs, filters))
        for start, image, top, left in patches.each(code.begin, code.end):
            for lanes in vectors(code, filters):
                self._transform(code, lanes, code.operands[0] + start)
            for row in code.loop(at_most(height - top, outputs)):
                for column in code.loop(at_most(width - left, outputs)):
                    pixel = (image, top + row, left + column)
                    offsets = [offset(code, pixel, s) for s in self.epilogue.row_strides]
                    results = code.scratch + (row * outputs + column) * filters
                    for lanes in vectors(code, filters):
                        self.epilogue.store(lanes, offsets, lanes.load(results))
        scratch = outputs * outputs * filters * F32.itemsize
        cycles = _cycles(outputs + 2, filters, target)
        return code.kernel("winograd_output", patches.count, cycles, scratch)

    def _transform(self, code: KernelCode, lanes: Lanes, planes: Pointer) -> None:
        stride = code.size(self.plane_stride)
        _transform(
            code,
            matrices(self.outputs).output,
            load=lambda number: lanes.load(planes + number * stride),
            store=lambda number, value: lanes.store(code.scratch + number * self.filters, value),
        )


def _patch_strides(grid: Shape, outputs: int, channels: int) -> list[Shape]:
    """For a patch's offset within a plane, its image, and its first output row and column."""
    in_plane = (grid[1] * grid[2] * channels, grid[2] * channels, channels)
    return [in_plane, along(0, 3), along(1, 3, outputs), along(2, 3, outputs)]


def _cycles(side: int, channels: int, target: Target) -> int:
    return 5 * side * side * (channels // target.lanes + 1)
