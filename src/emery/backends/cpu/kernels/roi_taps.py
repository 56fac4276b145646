"""The pixels that each of RoiAlign's bins reads along one axis, and their weights.

Bilinear sampling is separable, and neighboring samples share pixels. So a bin is a product of two
short lists of taps, in which each pixel appears once.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.executable.abi import Fault

_MAX_BIN_SAMPLES = 2**16  # Along one axis. It bounds the time that an absurd region takes.
_TAP_WORDS = 2  # A pixel in an i64, and then two f32 weights.

# For each weight of a tap: how the samples that share the pixel combine, and the identity for that.
_Merges = list[tuple[Callable[[Expr, Expr], Expr], float]]
_SUM: _Merges = [(operator.add, 0)]
_EXTREMES: _Merges = [(maximum, 0), (minimum, 1)]


@dataclass(frozen=True)
class RoiSampling:
    """RoiAlign's attributes, and the sizes of its images. Pairs are (y, x)."""

    image_shape: tuple[Size, Size]
    bins: tuple[int, int]
    sampling_ratio: int
    spatial_scale: float
    is_half_pixel: bool
    takes_maximum: bool

    def table_words(self, axis: int) -> Size:
        """The i64 words that an axis's table needs."""
        taps = self.image_shape[axis] + 1
        if self.sampling_ratio > 0:
            taps = dim.minimum(taps, 2 * self.sampling_ratio)
        return 1 + self.bins[axis] * (1 + _TAP_WORDS * taps)


class Tap(NamedTuple):
    """A pixel and its weight in an average, or its greatest and least weights in a maximum."""

    pixel: Expr
    weight: Expr
    least_weight: Expr


class TapTable:
    """The taps of one region along one axis: where each bin's taps start, and then the taps."""

    def __init__(
        self, code: KernelBuilder, sampling: RoiSampling, axis: int, memory: Pointer
    ) -> None:
        self._code, self._sampling, self._axis = code, sampling, axis
        self._starts, self._taps = memory, memory + (sampling.bins[axis] + 1)

    def taps(self, first_bin: Index, bins: int = 1) -> Iterator[Tap]:
        """Loop over the taps of some consecutive bins."""
        for tap in self._code.loop(self._starts[first_bin + bins], self._starts[first_bin]):
            words = self._taps + tap * _TAP_WORDS
            weights = (words + 1).to(F32)
            yield Tap(words[0], weights[0], weights[1])

    def fill(self, roi: Pointer) -> None:
        """Compute the taps of a region, which is (x1, y1, x2, y2)."""
        code, sampling = self._code, self._sampling
        start, bin_size, samples = self._geometry(roi)
        size = code.argument(sampling.image_shape[self._axis])
        code.fail_if(size.eq(0), "a region cannot be sampled from an empty image")
        count = maximum(samples, 1)
        last_pixel, share = (size - 1).to(F32), 1 if sampling.takes_maximum else 1 / count.to(F32)
        merges = _EXTREMES if sampling.takes_maximum else _SUM
        pairs = [[code.variable(code.constant(0, F32)) for _ in range(2)] for _ in merges]
        end = code.variable(0)
        self._starts[0] = 0
        for index in code.loop(sampling.bins[self._axis]):
            previous = code.variable(-2)
            for i in code.loop(count):
                # Positions must not decrease, even in a region whose corners are swapped.
                sample = select(bin_size < 0, count - 1 - i, i).to(F32) + 0.5
                position = start + code.index(index).to(F32) * bin_size
                position += sample * bin_size / count.to(F32)
                is_inside = (position >= -1) & (position <= size.to(F32)) & (samples > 0)
                position = minimum(select(position > 0, position, 0), last_pixel)
                low = minimum(position.to_exact_int(I64), size - 1)
                fraction = position - low.to(F32)
                weights = [select(is_inside, w * share, 0) for w in (1 - fraction, fraction)]
                # This sample's two pixels are the last two taps, of which `added` are new.
                added = minimum(maximum(low - previous.value, 0), 2)
                previous.value, end.value = low, end.value + added
                words = self._taps + (end.value - 2) * _TAP_WORDS
                words[0], words[_TAP_WORDS] = low, minimum(low + 1, size - 1)
                for kind, ((merge, identity), pair) in enumerate(zip(merges, pairs, strict=True)):
                    shifted = select(added.eq(1), pair[1].value, identity)
                    for side, fresh in enumerate((shifted, code.constant(identity, F32))):
                        earlier = select(added.eq(0), pair[side].value, fresh)
                        pair[side].value = merge(earlier, weights[side])
                        (words + side * _TAP_WORDS + 1).to(F32)[kind] = pair[side].value
            self._starts[index + 1] = end.value

    def _geometry(self, roi: Pointer) -> tuple[Expr, Expr, Expr]:
        """Where the region starts, the size of its bins, and the number of samples in each."""
        code, sampling = self._code, self._sampling
        start, end = (
            roi[corner + 1 - self._axis] * sampling.spatial_scale - 0.5 * sampling.is_half_pixel
            for corner in (0, 2)
        )
        extent = end - start if sampling.is_half_pixel else maximum(end - start, 1)
        is_finite = (intrinsic("fabs", start) < math.inf) & (intrinsic("fabs", extent) < math.inf)
        code.fail_if(~is_finite, "a region is not finite")
        bin_size = extent / float(sampling.bins[self._axis])
        samples = (
            code.index(sampling.sampling_ratio)
            if sampling.sampling_ratio > 0
            else intrinsic("ceil", bin_size).to(I64)
        )
        message = f"a region needs {{}} samples across each bin; the limit is {_MAX_BIN_SAMPLES}"
        code.fail_if(samples > _MAX_BIN_SAMPLES, message, samples, fault=Fault.LIMIT)
        return start, bin_size, samples


def tap_tables(code: KernelBuilder, sampling: RoiSampling, memory: Pointer) -> list[TapTable]:
    """The tables for y and for x, one after the other in `memory`."""
    starts = (memory.to(I64), memory.to(I64) + code.argument(sampling.table_words(0)))
    return [TapTable(code, sampling, axis, start) for axis, start in enumerate(starts)]


def tap_table_bytes(sampling: RoiSampling) -> Size:
    return (sampling.table_words(0) + sampling.table_words(1)) * I64.itemsize
