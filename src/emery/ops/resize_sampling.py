"""Where Resize samples an axis of its input, and with what weights."""

from dataclasses import dataclass
from typing import NamedTuple

from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ops.terms import Term, arange


class ResizeAxis(NamedTuple):
    """One axis to resize. Its terms are scalars: `output_size` is i64, and the rest floats."""

    number: int  # Its index among the input's axes.
    input_size: Term
    output_size: Term
    scale: Term
    roi: tuple[Term, Term] | None = None


@dataclass(frozen=True)
class Sampling:
    """The attributes of Resize that say how to sample. A `radius` of 0 means nearest neighbor."""

    coordinate_mode: str
    radius: int
    nearest_mode: str
    cubic_coeff_a: float
    antialias: bool
    exclude_outside: bool

    def source_coordinates(self, axis: ResizeAxis) -> Term:
        """Return the input coordinate of each output position."""
        size, scale, compute_dtype = axis.input_size, axis.scale, axis.input_size.value.dtype
        index = arange(size.build, axis.output_size.value).cast(compute_dtype)
        length = axis.output_size.cast(compute_dtype)
        centered, intervals = (index + 0.5) / scale, (length - 1).op("Max", 1)
        match self.coordinate_mode:
            case "half_pixel":
                return centered - 0.5
            case "half_pixel_symmetric":
                return size / 2 * (1 - length / (scale * size)) + centered - 0.5
            case "pytorch_half_pixel":
                return (length > 1).where(centered - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return centered
            case "asymmetric":
                return index / scale
        if not axis.roi:  # align_corners, or tf_crop_and_resize of the whole axis.
            return index * (size - 1) / intervals
        start, end = axis.roi
        in_roi = start * (size - 1) + index * (end - start) * (size - 1) / intervals
        return (length > 1).where(in_roi, (start + end) * 0.5 * (size - 1))

    def round_to_nearest(self, coordinates: Term, axis: ResizeAxis) -> Term:
        """Round coordinates according to `nearest_mode`."""
        if self.nearest_mode == "simple":
            return (axis.scale < 1).where(coordinates.op("Ceil"), coordinates.op("Floor"))
        if self.nearest_mode == "round_prefer_floor":
            return (coordinates - 0.5).op("Ceil")
        if self.nearest_mode == "round_prefer_ceil":
            return (coordinates + 0.5).op("Floor")
        return coordinates.op(self.nearest_mode.title())

    def _filter_scale(self, axis: ResizeAxis) -> Term:
        """The factor on the filter's argument, which is below 1 where antialiasing widens it."""
        scale = axis.scale
        if not self.antialias:
            return Term(scale.build, scale.build.constant(1, scale.value.dtype))
        if scale.value.is_constant and axis.output_size.value.array is None:
            return scale.op("Min", 1)
        # An empty result needs no filter, and its scale could make one of any width.
        return (axis.output_size > 0).where(scale.op("Min", 1), 1)

    def tap_count(self, axis: ResizeAxis) -> Term:
        """The number of input positions that each output position is computed from."""
        return ((self.radius / self._filter_scale(axis)).op("Ceil") * 2).cast(I64).op("Max", 1)

    def taps(self, coordinates: Term, axis: ResizeAxis, count: Size) -> tuple[Term, Term]:
        """Return the input positions and their weights, both as [tap][output position]."""
        build, filter_scale = coordinates.build, self._filter_scale(axis)
        offsets = (arange(build, count) + build.size(1 - count // 2)).cast(coordinates.value.dtype)
        taps = coordinates.op("Floor") + offsets.op("Unsqueeze", [1])
        weights = self._filter(((taps - coordinates) * filter_scale).op("Abs"))
        if self.exclude_outside:
            weights = ((taps >= 0) & (taps < axis.input_size)).where(weights, 0)
        if self.exclude_outside or self.antialias:
            total = weights.op("ReduceSum", [0])
            weights = weights / total.equals(0).where(1, total)
        return taps, weights

    def _filter(self, distance: Term) -> Term:
        """Evaluate the linear or cubic interpolation filter."""
        if self.radius == 1:
            return (1 - distance).op("Relu")
        a = self.cubic_coeff_a
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = ((distance - 5) * distance + 8) * distance * a - 4 * a
        return (distance <= 1).where(near, (distance < 2).where(far, 0))
