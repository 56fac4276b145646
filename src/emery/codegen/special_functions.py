"""The less common functions on vectors, built from those of `vector_math`."""

import functools
import math

import numpy as np

from emery.base.dtypes import F32, F64, I64, U32, U64
from emery.codegen import double_double, libm, vector_math
from emery.codegen.expr import Expr, fma, intrinsic, select
from emery.codegen.masks import any_lane

_HUGE = 2.0**28  # From here on, x² ± 1 rounds to x² in f64.
_LARGE_EXPONENT = 64.0  # From here on, exp(-x) is negligible beside exp(x).
_MAX_EXACT_QUOTIENT = 2.0**24

# With w = -log(4p(1-p)) and r = 1/sqrt(w + _PROBIT_SHIFT), probit(p)·r/(2p-1) is smooth in r. One
# polynomial gives it to 11 digits, for every w that a normal f64 can have.
_PROBIT_SHIFT, _PROBIT_DEGREE = 6.0, 36
_PROBIT_DOMAIN = ((708 + _PROBIT_SHIFT) ** -0.5, _PROBIT_SHIFT**-0.5)


def tan(x: Expr) -> Expr:
    cosine, sine = vector_math.cos_sin(x.to(F64))
    return vector_math.or_libm_if_large((sine / cosine).to(x.dtype), "tan", x)


def asin(x: Expr) -> Expr:
    is_small, angle = _reduced_asin(x)
    return select(is_small, angle, intrinsic("copysign", fma(angle, -2.0, math.pi / 2), x))


def acos(x: Expr) -> Expr:
    is_small, angle = _reduced_asin(x)
    large = select(x < 0, fma(angle, -2.0, math.pi), angle + angle)
    return select(is_small, math.pi / 2 - angle, large)


def _reduced_asin(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is at most 1/2, and then asin(x) by its Taylor series, or else acos(|x|) / 2."""
    size, terms = intrinsic("fabs", x), 9 if x.dtype == F32 else 23
    is_small, half_gap = size <= 0.5, fma(size, -0.5, 0.5)
    sine, square = (
        select(is_small, x, intrinsic("sqrt", half_gap)),
        select(is_small, x * x, half_gap),
    )
    series = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(1, terms + 1)]
    return is_small, fma(sine * square, vector_math.polynomial(square, series), sine)


def atan(x: Expr) -> Expr:
    """Take off the nearest multiple of π/4, which leaves a short Taylor series."""
    size, slope = intrinsic("fabs", x), math.tan(math.pi / 8)
    is_flat, is_steep = size <= slope, size >= 1 / slope
    rise = select(is_flat, size, select(is_steep, -1, size - 1.0))
    ratio = rise / select(is_flat, 1, select(is_steep, size, size + 1.0))
    square, terms = ratio * ratio, 8 if x.dtype == F32 else 19
    tail = vector_math.polynomial(square, [(-1) ** n / (2 * n + 1) for n in range(1, terms + 1)])
    turn = select(is_flat, 0, select(is_steep, math.pi / 2, x.code.constant(math.pi / 4, x.dtype)))
    return intrinsic("copysign", turn + fma(ratio * square, tail, ratio), x)


def sinh(x: Expr) -> Expr:
    size, terms = intrinsic("fabs", x), 5 if x.dtype == F32 else 9
    square = x * x
    tail = vector_math.polynomial(square, [1 / math.factorial(2 * n + 3) for n in range(terms)])
    large = intrinsic("copysign", _mean_of_exponentials(size, -1), x)
    return select(size < 1, fma(x * square, tail, x), large)


def cosh(x: Expr) -> Expr:
    return _mean_of_exponentials(intrinsic("fabs", x), 1)


def _mean_of_exponentials(x: Expr, sign: int) -> Expr:
    """Compute (exp(x) + sign·exp(-x)) / 2, even where exp(x) itself overflows."""
    is_large = x > _LARGE_EXPONENT
    power = vector_math.exp(select(is_large, x - _LARGE_EXPONENT, x))
    return select(is_large, power * (math.exp(_LARGE_EXPONENT) / 2), (power + sign / power) * 0.5)


def asinh(x: Expr) -> Expr:
    size = intrinsic("fabs", x)
    square = size * size
    excess = size + square / (intrinsic("sqrt", square + 1.0) + 1.0)
    return intrinsic("copysign", _log_of_root_sum(size, excess), x)


def acosh(x: Expr) -> Expr:
    rest = x - 1.0
    excess = rest + intrinsic("sqrt", rest * (x + 1.0))
    return select(x < 1, math.nan, _log_of_root_sum(x, excess))


def _log_of_root_sum(x: Expr, excess: Expr) -> Expr:
    """Compute log(x + sqrt(x² ± 1)), from that sum's excess over 1. It is log(2x) for a huge x."""
    is_huge = x > _HUGE
    result = vector_math.log1p(select(is_huge, x - 1.0, excess))
    return select(is_huge, result + math.log(2), result)


def atanh(x: Expr) -> Expr:
    size = intrinsic("fabs", x)
    result = vector_math.log1p(size * 2.0 / (1.0 - size)) * 0.5
    return intrinsic("copysign", result, x)


def probit(x: Expr) -> Expr:
    """The inverse CDF of the standard normal distribution."""
    p, (low, high) = x.to(F64), _PROBIT_DOMAIN
    root = intrinsic("sqrt", _PROBIT_SHIFT - vector_math.log(p * 4.0 * (1.0 - p)))
    position = 2 / (high - low) / root - (high + low) / (high - low)
    curve = vector_math.polynomial(position, _probit_coefficients())
    return (curve * root * fma(p, 2.0, -1.0)).to(x.dtype)


@functools.cache
def _probit_coefficients() -> list[float]:
    """Interpolate at the Chebyshev points, with `_PROBIT_DOMAIN` mapped to [-1, 1]."""
    from statistics import NormalDist

    from numpy.polynomial import chebyshev

    def curve(position: float) -> float:
        r = float(np.interp(position, (-1, 1), _PROBIT_DOMAIN))
        w = r**-2 - _PROBIT_SHIFT
        distance = math.sqrt(-math.expm1(-w))  # This is 1 - 2p.
        return -NormalDist().inv_cdf(math.exp(-w) / (2 + 2 * distance)) * r / distance

    return chebyshev.cheb2poly(
        chebyshev.chebinterpolate(np.vectorize(curve), _PROBIT_DEGREE)
    ).tolist()


def fmod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `a`. For f32 and a small quotient, f64 gives it exactly."""
    if a.dtype == F64:
        return double_double.fmod(a, b)
    dividend, divisor = a.to(F64), b.to(F64)
    quotient = dividend / divisor
    is_usual = (intrinsic("fabs", quotient) < _MAX_EXACT_QUOTIENT) & (
        intrinsic("fabs", b) < math.inf
    )
    rest = (dividend - intrinsic("trunc", quotient) * divisor).to(F32)
    return libm.fall_back_to_libm(~is_usual, intrinsic("copysign", rest, a), "fmod", a, b)


def integer_power(base: Expr, exponent: Expr) -> Expr:
    """Raise integers to integer powers by repeated squaring, which wraps on overflow.

    A negative power is rounded toward zero, and is the largest integer for a base of zero.
    """
    code, is_negative = base.code, exponent < 0
    count = select(is_negative, exponent & 1, exponent).to(I64).bitcast(U64)
    result, square, bits = map(
        code.variable, (code.constant(1, base.dtype, base.lanes), base, count)
    )
    with code.while_true() as loop:
        result.value = select((bits.value & 1).ne(0), result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
        loop.break_if(~any_lane(bits.value.ne(0)))
    is_unit = base.eq(1) | base.eq(-1) if base.is_signed else base.eq(1)
    fraction = select(base.eq(0), code.constant(np.iinfo(base.dtype).max, base.dtype), 0)
    return select(is_negative & ~is_unit, fraction, result.value)


def to_f32_rounded_to_odd(x: Expr) -> Expr:
    """Convert a number to f32 such that rounding it further gives what one rounding would.

    An inexact result is the neighbor whose last bit is set, so it is never taken for a tie.
    """
    if x.dtype == F32 or x.dtype.itemsize < F32.itemsize:
        return x.to(F32)
    wide = x.to(F64)
    if x.dtype in (I64, U64):  # These may have 11 more bits than f64 holds.
        odd = (((x & 0x7FF) + 0x7FF) | x) & ~0x7FF
        wide = select(intrinsic("fabs", wide) < 2.0**53, wide, odd.to(F64))
    nearest = wide.to(F32)
    size, rounded_size = intrinsic("fabs", wide), intrinsic("fabs", nearest).to(F64)
    is_above, is_below = rounded_size > size, rounded_size < size
    bits = nearest.bitcast(U32) - is_above.to(U32)
    return (bits | (is_above | is_below).to(U32)).bitcast(F32)
