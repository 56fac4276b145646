"""Sample images at computed coordinates, for GridSample and DeformConv.

for image, vector of points:                # one unit
    offsets, weights = the corners around each point
    for point:                              # if the channels are contiguous
        for vector of channels:
            output[point, channels] = epilogue(sum of weights * source[offsets, channels])
    for channel:                            # otherwise, by gathers
        output[points, channel] = epilogue(sum of weights * source[offsets, channel])
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.interpolation import TAPS_PER_AXIS, Interpolation, Tap, corners
from emery.backends.cpu.kernels.loops import (
    Lanes,
    StridedLoop,
    axis_strides,
    known_divisor,
    vector_loop,
)
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, minimum, select
from emery.codegen.pointer import Pointer
from emery.executable.abi import Fault
from emery.plan.kernel import Kernel
from emery.plan.strides import coalesce

_MAX_IMAGE_SPAN = 2**31 - 1  # Offsets within an image are 32-bit, so that one vector holds them.


@dataclass(frozen=True)
class Sample:
    """Interpolate at each point of `shape`. Operands: source, coordinates, and the epilogue's.

    All strides are along `shape` and then one more axis: the channels, or for the coordinates the
    image's axes. The source's strides along `shape` lead to a point's image. With `gathers`, its
    channels need not be contiguous.
    """

    interpolation: Interpolation
    shape: Shape
    channels: Size
    image_shape: Shape
    image_strides: Shape
    source_strides: Shape
    coordinate_strides: Shape
    gathers: bool
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        return _SampleGenerator(self, target).generate()


class _SampleGenerator:
    def __init__(self, spec: Sample, target: Target) -> None:
        self.spec = spec
        self.code = code = KernelBuilder(target, [F32, F32, *spec.epilogue.dtypes])
        self.epilogue = spec.epilogue.bind(code.operands[2:])
        operands = [spec.source_strides, spec.coordinate_strides, *spec.epilogue.strides]
        shape, strides = coalesce(spec.shape, [operand[:-1] for operand in operands])
        shape, strides = (*shape, 1), [(*operand, 0) for operand in strides]
        # A vector's points share their image. It runs along the last axis that fills it.
        axis = max(
            (axis for axis, stride in enumerate(strides[0]) if stride == 0),
            key=lambda axis: (dim.bounds(dim.minimum(shape[axis], target.lanes))[1], axis),
        )
        self.points = shape[axis]
        _, self.coordinate_stride, *self.point_strides = (operand[axis] for operand in strides)
        self.vectors = StridedLoop(
            code,
            (*shape[:axis], dim.ceil_divide(self.points, target.lanes), *shape[axis + 1 :]),
            [
                axis_strides(axis, len(shape), target.lanes),
                *((*operand[:axis], 0, *operand[axis + 1 :]) for operand in strides),
            ],
            is_general=True,
        )

    def generate(self) -> Kernel:
        spec, code, width = self.spec, self.code, self.code.target.lanes
        source, coordinates = code.operands[:2]
        axes = list(zip(spec.image_shape, spec.image_strides, strict=True))
        self._check_span(axes)
        if not spec.gathers:  # A corner that has no weight reads this row of zeros.
            for lanes in self._channel_loop():
                lanes.store(code.scratch, code.constant(0, F32))
        sample = self._gather_channels if spec.gathers else self._load_channels
        for first, image, row, *offsets in self.vectors.iterate(code.begin, code.end):
            count = code.index(minimum(code.argument(self.points) - first, width))
            points = Lanes(code, first, width, code.iota(width, I32) < count.to(I32))
            by_axis = self._load_coordinates(coordinates + row, points, count)
            taps = [
                spec.interpolation.taps(vector, code.argument(size), code.argument(stride))
                for vector, (size, stride) in zip(by_axis, axes, strict=True)
            ]
            sample(source + image, corners(taps), points, count, offsets)
        reads = TAPS_PER_AXIS[spec.interpolation.mode] ** len(axes)
        vectors = spec.channels if spec.gathers else dim.ceil_divide(spec.channels, width)
        cycles = width * (vectors + 1) * (reads + spec.epilogue.cycles // 2)
        scratch = 0 if spec.gathers else spec.channels * F32.itemsize
        return code.kernel("sample", self.vectors.count, cycles, scratch)

    def _check_span(self, axes: list[tuple[Size, Size]]) -> None:
        span = dim.total(size * dim.maximum(stride, -stride, 1) for size, stride in axes)
        if not dim.always_at_most(span, _MAX_IMAGE_SPAN):
            given = self.code.argument(span)
            message = "a sampled image spans {} elements; the limit is {}"
            self.code.fail_if(
                given > _MAX_IMAGE_SPAN, message, given, _MAX_IMAGE_SPAN, fault=Fault.LIMIT
            )

    def _channel_loop(self) -> Iterator[Lanes]:
        channels = self.spec.channels
        return vector_loop(self.code, self.code.size(channels), multiple=known_divisor(channels))

    def _load_coordinates(self, row: Pointer, points: Lanes, count: Expr) -> list[Expr]:
        """Load a vector of coordinates for each axis of the image."""
        code, rank = self.code, len(self.spec.image_shape)
        step = self.spec.coordinate_strides[-1]
        if self.coordinate_stride != rank or step not in (1, -1):
            rows = (row + axis * code.size(step) for axis in range(rank))
            return [points.load(row, self.coordinate_stride) for row in rows]
        # Interleaved coordinates are loaded together and shuffled apart, which needs no gather.
        lanes, order = points.width * rank, range(rank) if step == 1 else range(rank)[::-1]
        first = row + (points.start * rank - order[0])
        loaded = first.load(lanes, code.iota(lanes, I32) < (count * rank).to(I32))
        return [loaded.shuffle(range(position, lanes, rank)) for position in order]

    def _load_channels(
        self, image: Pointer, taps: list[Tap], points: Lanes, count: Expr, offsets: Sequence[Index]
    ) -> None:
        code, width = self.code, points.width
        addresses, weights = (code.stack_array(dtype, len(taps) * width) for dtype in (I64, F32))
        for corner, (offset, weight) in enumerate(taps):
            address = offset.to(I64) * F32.itemsize + image.address
            (addresses + corner * width).store(
                select(_is_read(weight), address, code.scratch.address)
            )
            (weights + corner * width).store(weight)
        for point in code.loop(count):
            entries = [point + corner * width for corner in range(len(taps))]
            pixels = [(code.pointer(addresses[i], F32), weights[i]) for i in entries]
            rows = [
                offset + (points.start + point) * code.size(stride)
                for offset, stride in zip(offsets, self.point_strides, strict=True)
            ]
            for lanes in self._channel_loop():
                terms = [(lanes.load(pixel), weight) for pixel, weight in pixels]
                self.epilogue.store(lanes, rows, _weighted_sum(terms))

    def _gather_channels(
        self, image: Pointer, taps: list[Tap], points: Lanes, _: Expr, offsets: Sequence[Index]
    ) -> None:
        spec, code = self.spec, self.code
        masks = [_is_read(tap.weight) for tap in taps]
        for channel in code.loop(code.size(spec.channels)):
            plane = image + channel * code.size(spec.source_strides[-1])
            terms = [
                (plane.gather(offset, mask), weight)
                for (offset, weight), mask in zip(taps, masks, strict=True)
            ]
            rows = [
                offset + channel * code.size(strides[-1])
                for offset, strides in zip(offsets, spec.epilogue.strides, strict=True)
            ]
            self.epilogue.store(points, rows, _weighted_sum(terms), self.point_strides)


def _is_read(weight: Expr) -> Expr:
    """Whether a corner is read. One whose weight is NaN may be outside the image."""
    return (weight < 0) | (weight > 0)


def _weighted_sum(terms: list[tuple[Expr, Expr]]) -> Expr:
    (first, weight), *others = terms
    total = first * weight
    for values, weight in others:
        total = fma(values, weight, total)
    return total
