"""Transcendental functions on f32 vectors. LLVM would turn its own into one call per lane.

Coefficients come lowest power first; those given as digits are minimax fits for relative error.
tests/codegen measures each function's error in ULPs.
"""

import math
from collections.abc import Sequence

import numpy as np

from emery.base.dtypes import BOOL, F32, F64, I32, I64, ROUNDING_MAGIC
from emery.codegen.expr import Expr, fma, intrinsic, maximum, minimum, select, unify

# (exp(r) - 1 - r) / r², for |r| up to ln(2)/2.
_EXP_TAIL = (0.499999934, 0.166665201, 0.0416683942, 0.00836878043, 0.00138144667)
# ln(2) in two parts; the first has few bits, so that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_SQRT_HALF_BITS = int(np.sqrt(F32.type(0.5)).view(I32))

_F64_ROUNDING_MAGIC = 1.5 * 2**52
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
# π in two parts. Multiples of the first are exact up to `_MAX_ANGLE`.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_MAX_ANGLE = 2**22

# f(x)/x as a ratio P/Q of polynomials in x², up to the point where f(x) rounds to 1.
_ERF_LIMIT = 3.93
_ERF_P = (1.12837915, 0.189667559, 0.0526681836, 0.00373837861, 2.85063113e-4, 2.06647003e-6)
_ERF_Q = (1.0, 0.501421279, 0.113819265, 0.014914342, 0.0011573844, 3.82700351e-5)
_TANH_LIMIT = 9.0
_TANH_P = (0.999999979, 0.133810268, 0.00349558945, 2.06091032e-5, 1.33546885e-8)
_TANH_Q = (1.0, 0.467143424, 0.0258769873, 3.28563694e-4, 7.77656977e-7)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _reduced_exp(x: Expr) -> tuple[Expr, Expr]:
    """Split exp(x) into a factor near 1 and a power of two, held in an integer's low bits."""
    rounded = fma(x, 1 / math.log(2), ROUNDING_MAGIC)
    power = rounded - ROUNDING_MAGIC
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    return polynomial(rest, (1.0, 1.0, *_EXP_TAIL)), rounded.bitcast(I32)


def _power_of_two(power: Expr) -> Expr:
    """Build 2**power as an f32, by writing its exponent field."""
    return ((power + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(F32)


def exp(x: Expr) -> Expr:
    # Beyond these clamps, the result in f32 is zero or infinite anyway.
    factor, bits = _reduced_exp(minimum(maximum(x, -104.0), 89.0))
    # The power's range is wider than an exponent's, so it is applied in two halves.
    power = (bits << 16) >> 16  # Sign-extends the low bits.
    half = power >> 1
    return factor * _power_of_two(half) * _power_of_two(power - half)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper `exp` for x <= 0. At the lower clamp the exponent field is 0, giving 0."""
    factor, bits = _reduced_exp(maximum(x, -88.0))
    return factor * _power_of_two(bits)


def log(x: Expr, precision: np.dtype = F32) -> Expr:
    """The natural logarithm of an f32, computed and returned in `precision`.

    With x = m·2^power and s = (m-1)/(m+1), log(m) is 2·atanh(s).
    """
    bits = x.bitcast(I32)
    power = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    excess = (bits - (power << _MANTISSA_BITS)).bitcast(F32).to(precision) - 1.0
    s, power = excess / (excess + 2.0), power.to(precision)
    square, terms = s * s, 4 if precision == F32 else 7
    tail = square * polynomial(square, [2 / (2 * n + 3) for n in range(terms)])
    near_one = fma(s, tail - excess, excess)
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, near_one))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special.to(precision))


def log1p(x: Expr) -> Expr:
    """Compute log(1 + x), corrected for the rounding of 1 + x."""
    rounded = x + 1.0
    return log(rounded) + (x - (rounded - 1.0)) / rounded


def power(base: Expr, exponent: Expr) -> Expr:
    """Compute exp(log(base)·exponent), with the product in f64. Special cases go to libm."""
    base, exponent = unify(base, exponent)
    wide = log(base, F64) * exponent.to(F64)
    rounded = wide.to(F32)
    # The rounding error corrects the result, except where exp overflows or underflows anyway.
    rest = select(intrinsic("fabs", rounded) < 128, (wide - rounded.to(F64)).to(F32), 0)
    is_special = (base.bitcast(I32) < 0) | rounded.ne(rounded)
    return _fall_back_to_libm(is_special, exp(rounded) * (rest + 1.0), "pow", base, exponent)


def sin(x: Expr) -> Expr:
    return _shifted_sin(x, 0, "sin")


def cos(x: Expr) -> Expr:
    return _shifted_sin(x, 0.5, "cos")


def _shifted_sin(x: Expr, half_turns: float, name: str) -> Expr:
    """Compute sin(x + half_turns·π) in f64, which keeps it accurate where it crosses zero."""
    wide = x.to(F64)
    rounded = fma(wide, 1 / math.pi, half_turns) + _F64_ROUNDING_MAGIC
    multiple = rounded - _F64_ROUNDING_MAGIC - half_turns
    rest = fma(multiple, -_PI_LOW, fma(multiple, -_PI_HIGH, wide))
    sign = rounded.bitcast(I64) << 63  # An odd multiple of π flips the sign.
    result = ((rest * polynomial(rest * rest, _SINE)).bitcast(I64) ^ sign).bitcast(F64).to(F32)
    return _fall_back_to_libm(intrinsic("fabs", x) > _MAX_ANGLE, result, name, x)


def _fall_back_to_libm(is_special: Expr, usual: Expr, name: str, *operands: Expr) -> Expr:
    """Return `usual`, but with the result of libm's function `name` in the special lanes."""
    code, lanes = usual.code, usual.lanes
    if lanes == 1:
        is_any = is_special
    else:
        is_any = code.call(f"llvm.vector.reduce.or.v{lanes}i1", is_special, returns=BOOL)
    result = code.variable(usual)
    with code.if_(is_any):
        arrays = [code.stack_array(F32, lanes) for _ in operands]
        for array, operand in zip(arrays, operands, strict=True):
            array.store(operand)
        for lane in code.loop(lanes):
            arrays[0][lane] = intrinsic(name, *(array[lane] for array in arrays))
        result.value = select(is_special, arrays[0].load(lanes), usual)
    return result.value


def one_plus_exp(x: Expr) -> Expr:
    """Compute 1 + exp(x), for use as a divisor.

    At the upper clamp the exponent field is all ones, so the result is infinite.
    """
    factor, bits = _reduced_exp(minimum(maximum(x, -88.0), 89.0))
    return fma(factor, _power_of_two(bits), 1.0)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / one_plus_exp(-x)


def erf(x: Expr) -> Expr:
    return _saturating_ratio(x, _ERF_LIMIT, _ERF_P, _ERF_Q)


def tanh(x: Expr) -> Expr:
    return _saturating_ratio(x, _TANH_LIMIT, _TANH_P, _TANH_Q)


def _saturating_ratio(
    x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Expr:
    """Approximate an odd function that tends to ±1. It reaches exactly ±1, as GELU needs.

    Only the square is clamped: past the limit the ratio grows with x, until it is clamped itself.
    """
    square = minimum(x * x, limit * limit)
    ratio = x * polynomial(square, numerator) / polynomial(square, denominator)
    return minimum(maximum(ratio, -1.0), 1.0)
