"""The loops over a sliding window's output pixels, and over the taps of each that read input."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import StridedLoop, axis_strides, strided_offset
from emery.base.dim import Shape, Size
from emery.base.window import Window
from emery.codegen.expr import Index, maximum, minimum

_MAX_COSTED_TAPS = 2**24  # A larger window is mostly padding, which takes no time.


class Pixel(NamedTuple):
    """An output pixel. Its window's corner may lie in the padding."""

    corner: Index  # The corner's offset in the source.
    starts: list[Index]  # The corner's position on each axis.
    tap_ranges: list[tuple[Index, Index]]  # On each axis, the taps that are inside the input.
    offsets: list[Index]


class PixelLoop:
    """A loop whose units are output pixels, which gives an offset for each set of `strides`.

    All strides are along the batch and the spatial axes.
    """

    def __init__(
        self,
        code: KernelBuilder,
        batch: Size,
        window: Window,
        source_strides: Shape,
        strides: Sequence[Shape],
    ) -> None:
        self._code, self._window, self._source_strides = code, window, source_strides
        rank = 1 + window.rank
        corners = [axis_strides(axis, rank, step) for axis, step in enumerate(window.strides, 1)]
        images = axis_strides(0, rank, source_strides[0])
        self._loop = StridedLoop(code, (batch, *window.output_shape), [images, *corners, *strides])
        self.count = self._loop.count
        self.costed_taps = min(window.tap_count, _MAX_COSTED_TAPS)

    def iterate(self) -> Iterator[Pixel]:
        """Loop over this call's pixels."""
        code, window = self._code, self._window
        for image, *offsets in self._loop.iterate(code.begin, code.end):
            starts = [o - code.size(p) for o, p in zip(offsets, window.pads_before, strict=False)]
            tap_ranges = [
                self.tap_range(axis, start, 0, window.input_shape[axis])
                for axis, start in enumerate(starts)
            ]
            corner = image + strided_offset(code, starts, self._source_strides[1:])
            yield Pixel(corner, starts, tap_ranges, offsets[window.rank :])

    def tap_range(self, axis: int, start: Index, low: Size, high: Size) -> tuple[Index, Index]:
        """The range of an axis's taps between two positions, for a window at `start`."""
        taps, dilation = self._window.kernel_shape[axis], self._window.dilations[axis]
        first, stop = (
            steps_before(self._code.size(limit) - start, dilation, taps) for limit in (low, high)
        )
        return first, stop

    def taps(self, pixel: Pixel, tap_strides: Shape = ()) -> Iterator[tuple[Index, Index]]:
        """Loop over a pixel's taps, giving each one's offset by `tap_strides` and in the source.

        Both count from the corner. Without `tap_strides`, the first is zero.
        """
        window = self._window
        tap_strides = tap_strides or (0,) * window.rank

        def nest(axis: int, index: Index, offset: Index) -> Iterator[tuple[Index, Index]]:
            if axis == window.rank:
                yield index, offset
                return
            code, (first, stop) = self._code, pixel.tap_ranges[axis]
            stride = code.size(window.dilations[axis] * self._source_strides[1 + axis])
            for tap in code.loop(stop, first):
                yield from nest(
                    axis + 1, index + tap * code.size(tap_strides[axis]), offset + tap * stride
                )

        return nest(0, 0, 0)


def steps_before(distance: Index, step: int, count: Index) -> Index:
    """How many of `count` positions, `step` apart from zero, are less than `distance`."""
    return minimum((maximum(distance, 0) + (step - 1)) // step, count)
