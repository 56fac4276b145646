"""Functions of f64 that need more precision on the way. They call libm if the CPU has no FMA.

A double-double is a number held as the sum of two f64: a rounded value, and its rounding error.
"""

import math
from fractions import Fraction

import numpy as np

from emery.base.dtypes import F64, I64
from emery.codegen import vector_math
from emery.codegen.expr import Expr, Operand, fma, intrinsic, select
from emery.codegen.libm import call_libm, fall_back_to_libm

_LN2, _LN2_ERROR = math.log(2), 2.3190468138462996e-17
_TWO_THIRDS_ERROR = float(Fraction(2, 3) - Fraction(2 / 3))
_LOG_TAIL = [2 / n for n in range(5, 27, 2)]
_MAX_EXPONENT = 707.0  # Up to this, exp(x) and exp(-x) are normal numbers.
_MAX_EXACT_QUOTIENT = 2.0**52
_MIN_DIVISOR = 2.0**-960  # From here on, no remainder is denormal.


def _has_fma(x: Expr) -> bool:
    return x.code.target.has("fma") or x.code.target.has_lane_fma


def _two_product(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    product = a * b
    return product, intrinsic("fma", a, b, -product)


def _fast_two_sum(larger: Operand, smaller: Expr) -> tuple[Expr, Expr]:
    total = smaller + larger
    return total, smaller - (total - larger)


def _log(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a positive normal number, by the series of `vector_math.log`."""
    mantissa, exponent = vector_math.split_near_one(x)
    excess, exponent = mantissa - 1.0, exponent.to(F64)
    divisor, divisor_error = _fast_two_sum(2.0, excess)
    reciprocal = 1.0 / divisor
    s = excess * reciprocal
    s_error = (intrinsic("fma", -s, divisor, excess) - s * divisor_error) * reciprocal
    square, square_error = _two_product(s, s)
    cube, cube_error = _two_product(square, s)
    cubic_term, error = _two_product(cube, 2 / 3)
    error += fma(square_error, s, cube_error) * (2 / 3) + cube * _TWO_THIRDS_ERROR
    error += s_error * vector_math.polynomial(square, (2.0, 2.0, 2.0))  # The series' slope.
    total, total_error = _two_product(exponent, _LN2)
    error += fma(exponent, _LN2_ERROR, total_error)
    for term in (s + s, cubic_term, cube * square * vector_math.polynomial(square, _LOG_TAIL)):
        total, total_error = _fast_two_sum(total, term)
        error += total_error
    return total, error


def _exp(x: Expr, x_error: Expr) -> Expr:
    """The exponential of a double-double up to `_MAX_EXPONENT`."""
    rounded = fma(x, 1 / _LN2, vector_math.F64_ROUNDING_MAGIC)
    multiple = rounded - vector_math.F64_ROUNDING_MAGIC
    rest, rest_error = intrinsic("fma", multiple, -_LN2, x), fma(multiple, -_LN2_ERROR, x_error)
    head, head_error = _fast_two_sum(1.0, rest)
    tail = rest * rest * vector_math.polynomial(rest, vector_math.EXP_TAIL_F64)
    factor = head + (tail + fma(rest_error, head + tail, head_error))
    return factor * vector_math.power_of_two(rounded.bitcast(I64))


def power(base: Expr, exponent: Expr) -> Expr:
    """Raise to a power, with an error below one ULP. So a result that f64 can hold is exact."""
    if not _has_fma(base):
        return call_libm("pow", base, exponent)
    size = intrinsic("fabs", base)
    log, log_error = _log(size)
    product, error = _two_product(log, exponent)
    result = _exp(product, fma(log_error, exponent, error))
    is_whole, is_even = (intrinsic("trunc", x).eq(x) for x in (exponent, exponent * 0.5))
    is_usual = (size >= float(np.finfo(F64).tiny)) & (size < math.inf) & ((base > 0) | is_whole)
    is_usual &= intrinsic("fabs", product) <= _MAX_EXPONENT
    signed = select(is_even, result, intrinsic("copysign", result, base))
    return fall_back_to_libm(~is_usual, signed, "pow", base, exponent)


def fmod(a: Expr, b: Expr) -> Expr:
    """The exact remainder with the sign of `a`."""
    if not _has_fma(a):
        return call_libm("fmod", a, b)
    dividend, divisor = intrinsic("fabs", a), intrinsic("fabs", b)
    quotient = intrinsic("trunc", dividend / divisor)
    rest = intrinsic("fma", -quotient, divisor, dividend)
    rest = select(rest < 0, rest + divisor, rest)  # The division was rounded up to a whole number.
    is_usual = (quotient < _MAX_EXACT_QUOTIENT) & (divisor >= _MIN_DIVISOR) & (divisor < math.inf)
    return fall_back_to_libm(~is_usual, intrinsic("copysign", rest, a), "fmod", a, b)
