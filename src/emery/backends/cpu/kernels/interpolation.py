"""The taps that interpolate an image at a vector of coordinates.

The arithmetic follows `ops/grid_sampling.py` step by step, so that ties round the same way.
"""

from typing import NamedTuple

from emery.base.dtypes import F32, I32
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum, select
from emery.codegen.libm import fall_back_to_libm

TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC_COEFF_A = -0.75
_MAX_EXACT_DIVIDEND = 2**22  # Below this, a quotient times its divisor is exact in f32.
_MAX_POSITION = 2**31 - 128  # The largest f32 that is an i32.


class Tap(NamedTuple):
    """For each point, the offset of a pixel and its weight. A pixel of weight zero is not read."""

    offset: Expr
    weight: Expr


class Interpolation(NamedTuple):
    """GridSample's attributes. Coordinates run from -1 to 1, or count pixels if `in_pixels`."""

    mode: str
    padding_mode: str = "zeros"
    align_corners: bool = False
    in_pixels: bool = False

    def taps(self, coordinates: Expr, size: Index, stride: Index) -> list[Tap]:
        """The taps along one axis of the image. Its offsets must fit in 32 bits."""
        code = coordinates.code
        size, stride = code.index(size), code.index(stride)
        if not self.in_pixels:
            shifted = coordinates + 1
            coordinates = (
                shifted * 0.5 * (size - 1).to(F32)
                if self.align_corners
                else (shifted * size.to(F32) - 1) * 0.5
            )
        taps = []
        for position, weight in self._positions_and_weights(coordinates, size):
            index = minimum(select(position >= 0, position, -1), _MAX_POSITION).to_exact_int(I32)
            is_inside = index.in_range(size.to(I32))
            taps.append(Tap(index * stride.to(I32), select(is_inside, weight, 0)))
        return taps

    def _positions_and_weights(self, coordinates: Expr, size: Expr) -> list[tuple[Expr, Expr]]:
        if self.mode == "cubic":
            first = intrinsic("floor", coordinates)
            return [
                (self._pad(first + k, size), _cubic_weight(first + k - coordinates, k in (0, 1)))
                for k in (-1, 0, 1, 2)
            ]
        coordinates = self._pad(coordinates, size)
        if self.mode == "nearest":
            one = coordinates.code.constant(1, F32, coordinates.lanes)
            return [(intrinsic("rint", coordinates), one)]
        first = intrinsic("floor", coordinates)
        return [(first, first + 1 - coordinates), (first + 1, coordinates - first)]

    def _pad(self, coordinates: Expr, size: Expr) -> Expr:
        """Map coordinates outside an axis back into it, unless the padding is zeros."""
        if self.padding_mode == "zeros":
            return coordinates
        last = (size - 1).to(F32)
        if self.padding_mode == "reflection":
            low, span = (0.0, last) if self.align_corners else (-0.5, size.to(F32))
            # An axis with no span is clipped to its one pixel, whatever the period.
            phase = _modulo(coordinates - low, maximum(span * 2, 1))
            coordinates = span + low - intrinsic("fabs", phase - span)
        return minimum(maximum(coordinates, 0), last)


def corners(axes: list[list[Tap]]) -> list[Tap]:
    """Combine one tap of each axis, in every way."""
    combined, *others = axes
    for taps in others:
        combined = [Tap(a.offset + b.offset, a.weight * b.weight) for a in combined for b in taps]
    return combined


def _cubic_weight(difference: Expr, is_near: bool) -> Expr:
    distance, a = intrinsic("fabs", difference), _CUBIC_COEFF_A
    if is_near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _modulo(x: Expr, period: Expr) -> Expr:
    """The remainder of a division by a whole number. Huge dividends are first reduced by libm."""
    is_huge = intrinsic("fabs", x) > _MAX_EXACT_DIVIDEND
    x = fall_back_to_libm(is_huge, x, "fmod", x, period.splat(x.lanes))
    return x - intrinsic("floor", x / period) * period
