"""Resize, decomposed one axis at a time into source coordinates, Gathers and weighted sums."""

import functools
import operator
from fractions import Fraction

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, FLOATS, I64, NUMBERS
from emery.base.errors import LimitError, ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import MAX_AXIS_SIZE, Value
from emery.ops.checks import check_choice, check_shape, common_dtype, partial_sizes, resolve_axes
from emery.ops.registry import composite
from emery.ops.resize_sampling import ResizeAxis, Sampling
from emery.ops.resize_sizes import MAX_UNROLLED_TAPS, settle_sizes
from emery.ops.terms import Term
from emery.ops.windows import Integers

_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# "simple" is the rule before opset 11: round up when downsampling, and otherwise down.
_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
# How many input positions each filter reaches on either side.
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_MAX_SCALE_DENOMINATOR = 1000  # For recognizing a scale as a simple fraction.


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
    check_choice("nearest_mode", nearest_mode, _NEAREST_MODES)
    check_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATE_MODES
    )
    resolved_axes = resolve_axes(range(x.rank) if axes is None else axes, x.rank)
    roi, scales, sizes = (v if v and v.size != 0 else None for v in (roi, scales, sizes))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    with build.requirements_for("Resize") as context:
        check_shape(context, scales or sizes, len(resolved_axes))
        check_shape(context, roi if crops else None, 2 * len(resolved_axes))
    # Coordinates are computed in f32, to match the engines that models are validated on.
    compute_dtype = F64 if x.dtype == F64 else F32
    if scales and not sizes:
        resize_axes = [
            _axis_from_scale(build, x, axis, _element(build, scales, i), compute_dtype)
            for i, axis in enumerate(resolved_axes)
        ]
    elif sizes and not scales:
        resize_axes = _axes_from_sizes(
            build, x, resolved_axes, sizes, keep_aspect_ratio_policy, compute_dtype
        )
    else:
        raise ModelError("it needs either scales or sizes")
    if crops and roi:
        corners = Term(build, roi).cast(compute_dtype)
        resize_axes = [
            a._replace(roi=(corners.select(i), corners.select(len(resize_axes) + i)))
            for i, a in enumerate(resize_axes)
        ]
    sampling = Sampling(
        coordinate_transformation_mode,
        _RADII[mode],
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
    )
    changing = [a for a in resize_axes if not _is_unchanged(x, a)]
    return _resample(Term(build, x), changing, sampling, extrapolation_value, compute_dtype).value


def _element(build: GraphBuilder, vector: Value, index: int) -> Term:
    """An element of a vector, taken from its own part of a Concat, since that may be constant."""
    node = vector.producer
    if vector.array is None and node and node.op.name == "Concat":
        start: Size = 0
        for part in node.operands:
            if isinstance(start, int) and dim.always_at_most(index + 1, start + part.size):
                return Term(build, part).select(index - start)
            start += part.size
    return Term(build, vector).select(index)


def _axis_from_scale(
    build: GraphBuilder, x: Value, axis: int, scale: Term, compute_dtype: np.dtype
) -> ResizeAxis:
    """Describe an axis from its entry in the `scales` input."""
    common_dtype([scale.value], FLOATS)
    size = Term(build, build.size(x.shape[axis])).cast(compute_dtype)
    factor = scale.value.scalar
    if factor is None:
        return ResizeAxis(
            axis, size, (size * scale.cast(compute_dtype)).cast(I64), scale.cast(compute_dtype)
        )
    if not 0 < factor < np.inf:
        raise ModelError(f"a scale is {factor}, but must be positive")
    # In f32, 0.7 is slightly less than 7/10, but a size of 10 should still become 7.
    simple = Fraction(factor).limit_denominator(_MAX_SCALE_DENOMINATOR)
    ratio = simple if F32.type(simple) == F32.type(factor) else Fraction(factor)
    length = x.shape[axis] * ratio.numerator // ratio.denominator
    if max(factor, dim.bounds(length)[0]) > MAX_AXIS_SIZE:
        raise LimitError(f"a scale of {factor:g} makes an axis longer than {MAX_AXIS_SIZE:,}")
    return ResizeAxis(axis, size, Term(build, build.size(length)), scale.cast(compute_dtype))


def _axes_from_sizes(
    build: GraphBuilder,
    x: Value,
    axes: tuple[int, ...],
    sizes: Value,
    policy: str,
    compute_dtype: np.dtype,
) -> list[ResizeAxis]:
    """Describe the axes from the `sizes` input and the aspect ratio policy."""
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    resize_axes = []
    for i, (axis, known) in enumerate(
        zip(axes, partial_sizes(sizes) or [None] * len(axes), strict=True)
    ):
        length = (
            Term(build, sizes).select(i).cast(I64)
            if known is None
            else Term(build, build.size(known))
        )
        size = Term(build, build.size(x.shape[axis])).cast(compute_dtype)
        scale = (
            Term(build, build.constant(1, compute_dtype))
            if known == x.shape[axis]
            else length.cast(compute_dtype) / size
        )
        resize_axes.append(ResizeAxis(axis, size, length, scale))
    if policy == "stretch":
        return resize_axes
    scale = resize_axes[0].scale.op_on(
        "Min" if policy == "not_larger" else "Max", *(a.scale for a in resize_axes)
    )
    return [
        a._replace(scale=scale, output_size=(a.input_size * scale + 0.5).cast(I64))
        for a in resize_axes
    ]


def _is_unchanged(x: Value, axis: ResizeAxis) -> bool:
    """Whether resizing is known to leave this axis as it is."""
    is_whole = not axis.roi or [end.value.scalar for end in axis.roi] == [0, 1]
    return is_whole and axis.scale.value.scalar == 1


def _resample(
    x: Term, axes: list[ResizeAxis], sampling: Sampling, fill: float, compute_dtype: np.dtype
) -> Term:
    """Resize each of `axes`. Positions that a `roi` puts outside the input get `fill`."""
    dtype, rank, outside = x.value.dtype, x.value.rank, []
    if sampling.radius and axes:
        common_dtype([x.value], NUMBERS)
        x = x.cast(compute_dtype)
    axes = sorted(axes, key=lambda axis: _precedence(x, axis))
    requested = [(a.number, a.output_size.value, sampling.tap_count(a).value) for a in axes]
    for axis, (length, count) in zip(axes, settle_sizes(x.build, x.value, requested), strict=True):
        axis = axis._replace(output_size=Term(x.build, x.build.size(length)))
        coordinates = sampling.source_coordinates(axis)
        trailing = [1] * (rank - axis.number - 1)
        if sampling.radius:
            x = _weighted_sum(x, axis, *sampling.taps(coordinates, axis, count), trailing)
        else:
            x = _gather_clamped(x, axis, sampling.round_to_nearest(coordinates, axis))
        if axis.roi:
            is_outside = (coordinates < 0) | (coordinates > axis.input_size - 1)
            outside.append(is_outside.reshape(*coordinates.shape, *trailing))
    if outside:
        x = functools.reduce(operator.or_, outside).where(fill, x)
    return (x if dtype in FLOATS or x.value.dtype == dtype else x.op("Round")).cast(dtype)


def _precedence(x: Term, axis: ResizeAxis) -> tuple[bool, int]:
    """Order the axes so that the steps on the most data copy the longest contiguous runs.

    Those that shrink go first, from the outside in, and the rest from the inside out. An axis that
    goes from any size to a fixed one is taken to shrink, as a photo does for a network's input.
    """
    length, size = axis.output_size.value.sizes, x.shape[axis.number]
    shrinks = bool(length and dim.always_at_most(length[0] + 1, size))
    shrinks |= axis.output_size.value.array is not None and not isinstance(size, int)
    shrinks |= (axis.scale.value.scalar or 1) < 1
    return not shrinks, axis.number if shrinks else -axis.number


def _gather_clamped(x: Term, axis: ResizeAxis, coordinates: Term) -> Term:
    """Gather along an axis, clamping the positions to its bounds."""
    last = x.build.size(x.shape[axis.number] - 1)
    return x.op("Gather", coordinates.cast(I64).op("Max", 0).op("Min", last), axis=axis.number)


def _weighted_sum(
    x: Term, axis: ResizeAxis, taps: Term, weights: Term, trailing: list[int]
) -> Term:
    """Interpolate along an axis. A few taps are unrolled; more use a ReduceSum."""
    count, length = taps.shape
    if not isinstance(count, int) or count > MAX_UNROLLED_TAPS:
        products = _gather_clamped(x, axis, taps) * weights.reshape(count, length, *trailing)
        return products.op("ReduceSum", [axis.number], keepdims=0)
    parts = (
        _gather_clamped(x, axis, taps.select(tap)) * weights.select(tap).reshape(length, *trailing)
        for tap in range(count)
    )
    return functools.reduce(operator.add, parts)
