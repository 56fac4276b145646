"""The matrices of Winograd convolution, in floats or in integers, and the grid of its tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.locks import cached_property
from emery.base.window import Window

# For each tile size, the interpolation points besides infinity. Of the points that are exact in
# binary, these were found to magnify rounding errors least.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
_INTEGER_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}


class TransformMatrices(NamedTuple):
    """The matrices Bᵀ, G and Aᵀ: outputs = output @ ((weights @ taps) * (input @ tile)).

    Matrices of integers give the outputs times their transform's `divisor`.
    """

    input: np.ndarray
    weights: np.ndarray
    output: np.ndarray


@dataclass(frozen=True)
class WinogradTransform:
    """F(outputs, taps) along one axis. F(1, 1) leaves the axis as it is."""

    outputs: int
    taps: int
    is_integer: bool = False

    @property
    def tile_size(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def matrices(self) -> TransformMatrices:
        """The transform's matrices, by the Toom-Cook construction."""
        points = np.array((_INTEGER_POINTS if self.is_integer else _POINTS)[self.tile_size], float)
        others = [np.delete(points, index) for index in range(len(points))]

        def vandermonde(terms: int) -> np.ndarray:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
        rows = [
            *(np.append(np.poly(rest)[::-1], 0) for rest in others),
            np.atleast_1d(np.poly(points))[::-1],
        ]
        weights, output = vandermonde(self.taps), vandermonde(self.outputs).T
        if not self.is_integer:
            return TransformMatrices(np.array(rows), weights / np.c_[[*scales, 1]], output)
        output = output * self.divisor / np.array([*scales, 1])
        return TransformMatrices(np.array(rows), weights, output)

    @property
    def divisor(self) -> int:
        """The least factor that clears the denominators of integer matrices."""
        points = _INTEGER_POINTS[self.tile_size] if self.is_integer else ()
        return math.lcm(*(math.prod(p - other for other in points if other != p) for p in points))

    @property
    def error_growth(self) -> float:
        """The typical rounding error, as a multiple of that of a direct sum of as many terms."""
        input_matrix, weights, output = (matrix**2 for matrix in self.matrices)
        return math.sqrt((output @ (input_matrix.sum(1) * weights.sum(1))).mean() / self.taps)


def max_integer_result(transforms: Sequence[WinogradTransform]) -> int:
    """The largest output that integer transforms of u8 and i8 give exactly, or 0 if there is none.

    The planes and the weights must fit i16. The sums may wrap around in i32, since the odd part of
    the divisor has an inverse modulo 2**32. Each factor of two in it costs one bit.
    """
    matrices = [transform.matrices for transform in transforms]
    planes = 255 * math.prod(np.linalg.norm(each.input, np.inf) for each in matrices)
    weights = 128 * math.prod(np.linalg.norm(each.weights, np.inf) for each in matrices)
    if max(planes, weights) >= 2**15:
        return 0
    divisor = math.prod(transform.divisor for transform in transforms)
    return (2**31 - 1) // (divisor & -divisor)


def tile_window(window: Window, transforms: Sequence[WinogradTransform]) -> Window:
    """The window of the convolution over Winograd tiles that is applied to each plane."""
    parts = tuple(
        dim.ceil_divide(taps, transform.taps)
        for taps, transform in zip(window.kernel_shape, transforms, strict=True)
    )
    axes = list(zip(window.output_shape, window.dilations, transforms, strict=True))
    result = tuple(dim.ceil_divide(size, transform.outputs * d) * d for size, d, transform in axes)
    source = tuple(
        n + (count - 1) * d for n, count, d in zip(result, parts, window.dilations, strict=True)
    )
    no_pads = (0,) * window.rank
    return Window(source, result, parts, window.strides, window.dilations, no_pads, no_pads)
