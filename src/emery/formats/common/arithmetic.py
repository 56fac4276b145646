"""Elementwise operators, reductions and matrix multiplication."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from emery.base.dim import minimum, product
from emery.base.dtypes import BOOL, F32, FLOATS, I32, I64, OBJECT
from emery.base.errors import UnsupportedOperatorError
from emery.ops.checks import resolve_axis
from emery.ops.terms import Term


def add_n(*terms: Term) -> Term:
    return functools.reduce(operator.add, terms)


def _divide_sizes(a: Term, b: Term) -> Term | None:
    """Floor-divide symbolic sizes by positive constants, or return None for other operands.

    The result stays symbolic. Div and Mod would need to know the dividend's sign for that.
    """
    known, divisors = a.value.known, b.value.array
    if known is None or known.dtype != OBJECT or divisors is None or (divisors < 1).any():
        return None
    quotients = np.asarray(known // divisors.astype(OBJECT), OBJECT)
    flat = Term(a.build, a.build.sizes(quotients.ravel().tolist()))
    return flat.reshape(*quotients.shape).cast(a.value.dtype)


def floor_mod(a: Term, b: Term) -> Term:
    """Return the remainder that has the divisor's sign."""
    if quotient := _divide_sizes(a, b):
        return a - quotient * b
    if a.value.dtype not in FLOATS:
        return a.op("Mod", b)
    remainder = a.op("Mod", b, fmod=1)
    return (remainder.equals(0) | (remainder < 0).equals(b < 0)).where(remainder, remainder + b)


def floor_divide(a: Term, b: Term) -> Term:
    if a.value.dtype in FLOATS:
        return (a / b).op("Floor")
    return _divide_sizes(a, b) or (a - a.op("Mod", b)) / b


def select_rows(condition: Term, a: Term, b: Term) -> Term:
    """Convert Select, whose condition may have only the leading axes of the operands."""
    missing = a.value.rank - condition.value.rank
    return condition.reshape(*condition.shape, *[1] * missing).where(a, b)


def reduce(x: Term, name: str, axes: Iterable[int], keep_dims: bool) -> Term:
    """Apply the reduction operator `name`. Axes may repeat, and no axes means no reduction."""
    unique_axes: list[Any] = sorted({resolve_axis(axis, x.value.rank) for axis in axes})
    if not unique_axes:
        return x
    numbers = x.cast(F32) if x.value.dtype == BOOL else x
    result = numbers.op(name, unique_axes, keepdims=int(keep_dims))
    count = product(x.shape[axis] for axis in unique_axes)
    is_float_mean = name == "ReduceMean" and x.value.dtype in FLOATS
    if is_float_mean and not x.build.speculate_at_least(count, 1):
        # In these formats the mean of nothing is NaN, and not 0.
        result /= Term(x.build, x.build.size(minimum(count, 1))).cast(x.value.dtype)
    return result > 0 if x.value.dtype == BOOL else result


def top_k(x: Term, count: Term) -> list[Term]:
    """Return the `count` largest values along the last axis, and their i32 indices."""
    values, indices = x.op_outputs("TopK", count.cast(I64).reshape(1))
    return [values, indices.cast(I32)]


def matmul(a: Term, b: Term, transpose_a: bool, transpose_b: bool) -> Term:
    def transposed(x: Term) -> Term:
        *batch, rows, columns = range(x.value.rank)
        return x.transpose(*batch, columns, rows)

    return (transposed(a) if transpose_a else a) @ (transposed(b) if transpose_b else b)


def _has_sign_bit(x: Term) -> Term:
    """Whether `x` is negative, or is a negative zero."""
    return (x < 0) | (1 / x < 0)


def atan2(y: Term, x: Term) -> Term:
    """Return the angle of the point (x, y), with C's results for signed zeros and infinities."""
    rise, run = y.op("Abs"), x.op("Abs")
    is_steep = rise > run
    slope = is_steep.where(run, rise) / is_steep.where(rise, run)
    angle = rise.equals(run).where(run.equals(0).where(run, math.pi / 4), slope.op("Atan"))
    angle = is_steep.where(math.pi / 2 - angle, angle)
    angle = _has_sign_bit(x).where(math.pi - angle, angle)
    return _has_sign_bit(y).where(-angle, angle)


def bucketize(x: Term, boundaries: Sequence[float]) -> Term:
    """Return the number of `boundaries`, which are sorted, that each element is not below."""
    edges = Term(x.build, x.build.constant(boundaries, F32))
    numbers = x if x.value.dtype in FLOATS else x.cast(F32)
    is_below = numbers.op("Unsqueeze", [-1]) < edges.cast(numbers.value.dtype)
    return is_below.op("Not").cast(I32).op("ReduceSum", [-1], keepdims=0)


def right_shift(x: Term, amount: Term) -> Term:
    """Shift by an amount that is clamped to the width of the type."""
    clamped = amount.op("Clip", 0, 8 * x.value.dtype.itemsize - 1)
    return x.op("BitShift", clamped, direction="RIGHT")


def fake_quantize(x: Term, low: Term, high: Term, bits: int, narrow_range: int) -> Term:
    """Quantize and dequantize. The range is nudged so that zero is exactly representable."""
    if not 2 <= bits <= 16:
        raise UnsupportedOperatorError(f"it has {bits} bits, but must have from 2 to 16")
    quant_max = 2**bits - 1
    scale = (high - low) / (quant_max - narrow_range)
    real_zero_point = (narrow_range - low / scale).op("Clip", narrow_range, quant_max)
    zero_point = (real_zero_point + 0.5).op("Floor")
    nudged_low, nudged_high = (narrow_range - zero_point) * scale, (quant_max - zero_point) * scale
    inverse_scale = (quant_max - narrow_range) / (high - low)
    scaled = (x.op("Min", nudged_high).op("Max", nudged_low) - nudged_low) * inverse_scale
    offset = (-nudged_low * inverse_scale + 0.5).op("Floor")
    return (low.equals(0) & high.equals(0)).where(0, (scaled - offset + 0.5).op("Floor") * scale)
