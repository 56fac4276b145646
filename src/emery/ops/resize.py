"""Resize, one axis at a time: find where each result lies in the source, gather, and weigh."""

import functools
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from emery.base.dtypes import F32, F64, FLOATS, I64, NUMBERS
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_shape, common_dtype, partly_known, resolve_axes
from emery.ops.registry import composite
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# The last is the rule of opsets before 11: up when shrinking, and otherwise down.
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_SIMPLEST_DENOMINATOR = 1000


class _Axis(NamedTuple):
    """All are scalars: `length` is i64, and the others are floats."""

    number: int
    size: Term
    length: Term
    scale: Term
    region: tuple[Term, Term] | None = None


@composite("Resize")
def resize(
    build: GraphBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Integers = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check_choice("mode", mode, list(_RADII))
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    listed = resolve_axes(range(x.rank) if axes is None else axes, x.rank)
    roi, scales, sizes = (v if v and v.size != 0 else None for v in (roi, scales, sizes))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    with build.requiring("Resize") as context:
        check_shape(context, scales or sizes, len(listed))
        check_shape(context, roi if crops else None, 2 * len(listed))
    # Positions are worked out in f32, as the engines that such models were tried on do.
    real = F64 if x.dtype == F64 else F32
    if scales and not sizes:
        plans = [
            _scaled(build, x, axis, Term(build, scales).select(at), real)
            for at, axis in enumerate(listed)
        ]
    elif sizes and not scales:
        plans = _sized(build, x, listed, sizes, keep_aspect_ratio_policy, real)
    else:
        raise ModelError("it needs either scales or sizes")
    if crops and roi:
        corners = Term(build, roi).cast(real)
        plans = [
            p._replace(region=(corners.select(at), corners.select(len(plans) + at)))
            for at, p in enumerate(plans)
        ]
    how = _Sampling(
        coordinate_transformation_mode,
        _RADII[mode],
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
    )
    changing = [plan for plan in plans if not _is_kept(x, plan)]
    return _resample(Term(build, x), changing, how, extrapolation_value, real).value


def _scaled(build: GraphBuilder, x: Value, axis: int, scale: Term, real: np.dtype) -> _Axis:
    common_dtype([scale.value], FLOATS)
    size, factor = Term(build, build.size(x.shape[axis])).cast(real), scale.value.scalar
    if factor is None:
        return _Axis(axis, size, (size * scale.cast(real)).cast(I64), scale.cast(real))
    if not 0 < factor < np.inf:
        raise ModelError(f"a scale is {factor}, but must be positive")
    # 0.7 is stored as a little less, but ten times it is meant to be seven.
    simple = Fraction(factor).limit_denominator(_SIMPLEST_DENOMINATOR)
    ratio = simple if np.float32(simple) == np.float32(factor) else Fraction(factor)
    length = build.size(x.shape[axis] * ratio.numerator // ratio.denominator)
    return _Axis(axis, size, Term(build, length), scale.cast(real))


def _sized(
    build: GraphBuilder, x: Value, axes: tuple[int, ...], sizes: Value, policy: str, real: np.dtype
) -> list[_Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    plans = []
    for at, (axis, known) in enumerate(
        zip(axes, partly_known(sizes) or [None] * len(axes), strict=True)
    ):
        length = (
            Term(build, sizes).select(at).cast(I64)
            if known is None
            else Term(build, build.size(known))
        )
        size = Term(build, build.size(x.shape[axis])).cast(real)
        scale = (
            Term(build, build.constant(1, real))
            if known == x.shape[axis]
            else length.cast(real) / size
        )
        plans.append(_Axis(axis, size, length, scale))
    if policy == "stretch":
        return plans
    scale = plans[0].scale.op_on(
        "Min" if policy == "not_larger" else "Max", *(p.scale for p in plans)
    )
    return [p._replace(scale=scale, length=(p.size * scale + 0.5).cast(I64)) for p in plans]


def _is_kept(x: Value, axis: _Axis) -> bool:
    is_whole = not axis.region or [end.value.scalar for end in axis.region] == [0, 1]
    return is_whole and axis.scale.value.scalar == 1


@dataclass(frozen=True)
class _Sampling:
    coordinates: str
    radius: int
    rounding: str
    cubic: float
    antialias: bool
    exclude_outside: bool

    def places(self, axis: _Axis) -> Term:
        """Where in the source each result lies."""
        size, scale, real = axis.size, axis.scale, axis.size.value.dtype
        at, length = arange(size.build, axis.length.value).cast(real), axis.length.cast(real)
        centered, gaps = (at + 0.5) / scale, (length - 1).op("Max", 1)
        match self.coordinates:
            case "half_pixel":
                return centered - 0.5
            case "half_pixel_symmetric":
                return size / 2 * (1 - length / (scale * size)) + centered - 0.5
            case "pytorch_half_pixel":
                return (length > 1).where(centered - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return centered
            case "asymmetric":
                return at / scale
        if not axis.region:
            return at * (size - 1) / gaps
        start, end = axis.region
        spread = start * (size - 1) + at * (end - start) * (size - 1) / gaps
        return (length > 1).where(spread, (start + end) * 0.5 * (size - 1))

    def nearest(self, places: Term, axis: _Axis) -> Term:
        if self.rounding == "simple":
            return (axis.scale < 1).where(places.op("Ceil"), places.op("Floor"))
        if self.rounding == "round_prefer_floor":
            return (places - 0.5).op("Ceil")
        if self.rounding == "round_prefer_ceil":
            return (places + 0.5).op("Floor")
        return places.op(self.rounding.title())

    def taps(self, places: Term, axis: _Axis) -> tuple[Term, Term]:
        """For each result, a row of positions in the source and a row of their weights."""
        build, real = places.build, places.value.dtype
        narrowing = (
            axis.scale.op("Min", 1) if self.antialias else Term(build, build.constant(1, real))
        )
        radius = (self.radius / narrowing).op("Ceil")
        offsets = arange(build, (radius * 2).cast(I64).value).cast(real) + (1 - radius)
        places = places.op("Unsqueeze", [1])
        taps = places.op("Floor") + offsets
        weights = self._filter(((taps - places) * narrowing).op("Abs"))
        if self.exclude_outside:
            weights = ((taps >= 0) & (taps < axis.size)).where(weights, 0)
        if self.exclude_outside or self.antialias:
            total = weights.op("ReduceSum", [1])
            weights = weights / total.equals(0).where(1, total)
        return taps, weights

    def _filter(self, distance: Term) -> Term:
        if self.radius == 1:
            return (1 - distance).op("Relu")
        a = self.cubic
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = ((distance - 5) * distance + 8) * distance * a - 4 * a
        return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _resample(x: Term, axes: list[_Axis], how: _Sampling, fill: float, real: np.dtype) -> Term:
    dtype, rank, outside = x.value.dtype, x.value.rank, []
    if how.radius and axes:
        common_dtype([x.value], NUMBERS)
        x = x.cast(real)
    # Inner axes go first, so that the last and largest copies move the longest rows.
    for axis in sorted(axes, key=lambda axis: -axis.number):
        places, trailing = how.places(axis), [1] * (rank - axis.number - 1)
        if how.radius:
            x = _weighted_sum(x, axis, *how.taps(places, axis), trailing)
        else:
            x = _gathered(x, axis, how.nearest(places, axis))
        if axis.region:
            outside.append(
                ((places < 0) | (places > axis.size - 1)).reshape(*places.shape, *trailing)
            )
    if outside:
        x = functools.reduce(operator.or_, outside).where(fill, x)
    return (x if dtype in FLOATS or x.value.dtype == dtype else x.op("Round")).cast(dtype)


def _gathered(x: Term, axis: _Axis, places: Term) -> Term:
    last = x.build.size(x.shape[axis.number] - 1)
    return x.op("Gather", places.cast(I64).op("Max", 0).op("Min", last), axis=axis.number)


def _weighted_sum(x: Term, axis: _Axis, taps: Term, weights: Term, trailing: list[int]) -> Term:
    length, count = taps.shape
    if not isinstance(count, int) or count > 2 * _RADII["cubic"]:
        products = _gathered(x, axis, taps) * weights.reshape(length, count, *trailing)
        return products.op("ReduceSum", [axis.number + 1], keepdims=0)
    parts = (
        _gathered(x, axis, taps.select(tap, 1)) * weights.select(tap, 1).reshape(length, *trailing)
        for tap in range(count)
    )
    return functools.reduce(operator.add, parts)
