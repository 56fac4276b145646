"""Transcendental functions on float vectors. LLVM would turn its own into one call per lane.

Coefficients come lowest power first; those given as digits are minimax fits for relative error.
tests/codegen measures each function's error in ULPs.
"""

import math
from collections.abc import Sequence

import numpy as np

from emery.base.dtypes import F32, F64, I32, I64, ROUNDING_MAGIC, U32, U64
from emery.codegen.expr import Expr, fma, intrinsic, maximum, minimum, select
from emery.codegen.libm import call_libm, fall_back_to_libm

# (exp(r) - 1 - r) / r², for |r| up to ln(2)/2.
_EXP_TAIL = (0.499999934, 0.166665201, 0.0416683942, 0.00836878043, 0.00138144667)
# 2**r for r from 0 to 1, and for |r| up to ½.
_EXP2_FROM_ZERO = (1.0, 0.693151312, 0.24016445, 0.0557999133, 0.00901703002, 0.00186713021)
_EXP2_AROUND_ZERO = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151269, 0.00132647272)
# ln(2) in two parts; the first has few bits, so that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469057e-4
EXP_TAIL_F64 = [1 / math.factorial(n) for n in range(2, 14)]
_BITS = {F32: I32, F64: I64}  # The integer type that holds a float's bits.

F64_ROUNDING_MAGIC = 1.5 * 2**52
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_SINE_TERMS_F32 = 7
# π in three parts. Multiples of the first two are exact up to `_MAX_ANGLE`.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_MIDDLE, _PI_LOW = math.pi - _PI_HIGH, math.sin(math.pi)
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


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """Split x into a rest near 0 and a multiple of ln(2), held in an integer's low bits."""
    magic = ROUNDING_MAGIC if x.dtype == F32 else F64_ROUNDING_MAGIC
    rounded = fma(x, 1 / math.log(2), magic)
    power = rounded - magic
    return fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x)), rounded.bitcast(_BITS[x.dtype])


def _reduced_exp(x: Expr) -> tuple[Expr, Expr]:
    """Split exp(x) into a factor near 1 and a power of two, held in an integer's low bits."""
    rest, bits = _reduce(x)
    return polynomial(rest, (1.0, 1.0, *(_EXP_TAIL if x.dtype == F32 else EXP_TAIL_F64))), bits


def power_of_two(power: Expr) -> Expr:
    """Build 2**power as a float of the same width, by writing its exponent field."""
    dtype = F32 if power.dtype == I32 else F64
    limits = np.finfo(dtype)
    return ((power + (limits.maxexp - 1)) << limits.nmant).bitcast(dtype)


def exp(x: Expr) -> Expr:
    # Beyond these clamps, the result is zero or infinite anyway.
    low, high = (-104.0, 89.0) if x.dtype == F32 else (-746.0, 710.0)
    factor, bits = _reduced_exp(minimum(maximum(x, low), high))
    # The power's range is wider than an exponent's, so it is applied in two halves. Only the low
    # bits of each reach the exponent field.
    half = (bits.bitcast(U32 if x.dtype == F32 else U64) >> 1).bitcast(bits.dtype)
    return factor * power_of_two(half) * power_of_two(bits - half)


def expm1(x: Expr) -> Expr:
    """Compute exp(x) - 1, without its cancellation near zero."""
    if x.dtype == F32:
        half = tanh(x * 0.5)
        return select(x > 1, exp(x) - 1.0, half * 2.0 / (1.0 - half))
    rest, bits = _reduce(minimum(maximum(x, -40.0), 710.0))
    # The whole power of two would overflow before the result does.
    half = power_of_two(bits - 1)
    excess = fma(rest * rest, polynomial(rest, EXP_TAIL_F64), rest)
    return select(intrinsic("fabs", x) < 0.25, excess, fma(excess, half, half - 0.5) * 2.0)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper `exp` for x <= 0. At the lower clamp the exponent field is 0, giving 0."""
    if x.dtype == F64:
        return exp(x)
    factor, bits = _reduced_exp(maximum(x, -88.0))
    return factor * power_of_two(bits)


def softmax_exp(x: Expr) -> Expr:
    """A still cheaper `exp` for x <= 0, which in f32 is off by up to 3 + |x| ULPs.

    Subtracting a softmax's maximum has already caused an error that grows like that.
    """
    code = x.code
    if x.dtype == F64:
        return exp(x)
    if x.lanes == 16 and code.target.has("avx512dq"):
        # Both instructions round the power down, and handle -inf and NaN, so nothing is clamped.
        power = x * (1 / math.log(2))
        unmasked = (code.constant(0, F32, 16), "i16 -1", "i32 4")
        name = "llvm.x86.avx512.mask.{}.ps.512".format
        rest = code.call(name("reduce"), power, "i32 9", *unmasked, returns=F32, lanes=16)
        factor = polynomial(rest, _EXP2_FROM_ZERO)
        return code.call(name("scalef"), factor, power, *unmasked, returns=F32, lanes=16)
    # The low bits of `rounded` are the exponent field, which is 0 at the clamp.
    x, magic = maximum(x, -88.0), ROUNDING_MAGIC + np.finfo(F32).maxexp - 1
    rounded = fma(x, 1 / math.log(2), magic)
    factor = polynomial(fma(x, 1 / math.log(2), magic - rounded), _EXP2_AROUND_ZERO)
    return factor * (rounded.bitcast(I32) << np.finfo(F32).nmant).bitcast(F32)


def split_near_one(x: Expr) -> tuple[Expr, Expr]:
    """Split a positive x into a factor between √½ and √2, and the i32 exponent of a power of 2."""
    bits, mantissa_bits = x.bitcast(_BITS[x.dtype]), np.finfo(x.dtype).nmant
    power = (bits - int(np.sqrt(x.dtype.type(0.5)).view(bits.dtype))) >> mantissa_bits
    return (bits - (power << mantissa_bits)).bitcast(x.dtype), power.to(I32)


def log(x: Expr, precision: np.dtype | None = None) -> Expr:
    """The natural logarithm, computed and returned in `precision`, which defaults to x's own.

    With x = m·2^power and s = (m-1)/(m+1), log(m) is 2·atanh(s).
    """
    precision = x.dtype if precision is None else precision
    mantissa, power = (part.to(precision) for part in split_near_one(x))
    excess = mantissa - 1.0
    s = excess / (excess + 2.0)
    square, terms = s * s, 4 if precision == F32 else 7 if x.dtype == F32 else 10
    tail = square * polynomial(square, [2 / (2 * n + 3) for n in range(terms)])
    near_one = fma(s, tail - excess, excess)
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, near_one))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special.to(precision))


def log1p(x: Expr) -> Expr:
    """Compute log(1 + x), corrected for the rounding of 1 + x."""
    rounded = x + 1.0
    correction = (x - (rounded - 1.0)) / rounded
    return log(rounded) + select(correction.eq(correction), correction, 0)


def power(base: Expr, exponent: Expr) -> Expr:
    """Compute exp(log(base)·exponent) for an f32 base, with the product in f64.

    The exponent may have any dtype. Special cases go to libm.
    """
    wide = log(base, F64) * exponent.to(F64)
    rounded = wide.to(F32)
    # The rounding error corrects the result, except where exp overflows or underflows anyway.
    rest = select(intrinsic("fabs", rounded) < 128, (wide - rounded.to(F64)).to(F32), 0)
    is_special = (base.bitcast(I32) < 0) | rounded.ne(rounded)
    operands = (base, exponent) if exponent.dtype == F32 else (base.to(F64), exponent.to(F64))
    return fall_back_to_libm(is_special, exp(rounded) * (rest + 1.0), "pow", *operands)


def sin(x: Expr) -> Expr:
    return or_libm_if_large(_shifted_sin(x, 0) if x.dtype == F32 else cos_sin(x)[1], "sin", x)


def cos(x: Expr) -> Expr:
    return or_libm_if_large(_shifted_sin(x, 0.5) if x.dtype == F32 else cos_sin(x)[0], "cos", x)


def or_libm_if_large(usual: Expr, name: str, angle: Expr) -> Expr:
    return fall_back_to_libm(intrinsic("fabs", angle) > _MAX_ANGLE, usual, name, angle)


def _shifted_sin(x: Expr, half_turns: float) -> Expr:
    """Compute sin(x + half_turns·π) in f64, which keeps an f32 accurate where it crosses zero."""
    wide = x.to(F64)
    rounded = fma(wide, 1 / math.pi, half_turns) + F64_ROUNDING_MAGIC
    multiple = rounded - F64_ROUNDING_MAGIC - half_turns
    rest = fma(multiple, -(_PI_MIDDLE + _PI_LOW), fma(multiple, -_PI_HIGH, wide))
    sine = rest * polynomial(rest * rest, _SINE[:_SINE_TERMS_F32])
    return _negate_if_odd(sine, rounded.bitcast(I64)).to(F32)


def cos_sin(x: Expr) -> tuple[Expr, Expr]:
    """The cosine and the sine of an f64, up to `_MAX_ANGLE`."""
    rounded = fma(x, 2 / math.pi, F64_ROUNDING_MAGIC)
    multiple = rounded - F64_ROUNDING_MAGIC
    for part in (_PI_HIGH, _PI_MIDDLE, _PI_LOW):
        x = fma(multiple, -part / 2, x)
    return _cos_sin_in_quadrant(x, rounded.bitcast(I64))


def cos_sin_of_turns(turns: Expr) -> tuple[Expr, Expr]:
    """The cosine and the sine of 2π·turns, in f64. They are exact at each quarter of a turn."""
    rounded = fma(turns, 4.0, F64_ROUNDING_MAGIC)
    rest = fma(turns, 4.0, F64_ROUNDING_MAGIC - rounded) * (math.pi / 2)
    return _cos_sin_in_quadrant(rest, rounded.bitcast(I64))


def _cos_sin_in_quadrant(rest: Expr, quadrant: Expr) -> tuple[Expr, Expr]:
    """The cosine and the sine of rest + quadrant·π/2, for |rest| up to π/4."""
    square, swaps = rest * rest, (quadrant & 1).ne(0)
    cosine, sine = polynomial(square, _COSINE), rest * polynomial(square, _SINE)
    halves = quadrant.bitcast(U64) >> 1
    return (
        _negate_if_odd(select(swaps, -sine, cosine), halves),
        _negate_if_odd(select(swaps, cosine, sine), halves),
    )


def _negate_if_odd(x: Expr, integer: Expr) -> Expr:
    return (x.bitcast(I64) ^ (integer << 63)).bitcast(F64)


def one_plus_exp(x: Expr) -> Expr:
    """Compute 1 + exp(x), for use as a divisor.

    At the upper clamp the exponent field is all ones, so the result is infinite.
    """
    if x.dtype == F64:
        return exp(x) + 1.0
    factor, bits = _reduced_exp(minimum(maximum(x, -88.0), 89.0))
    return fma(factor, power_of_two(bits), 1.0)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / one_plus_exp(-x)


def erf(x: Expr) -> Expr:
    if x.dtype == F64:
        return call_libm("erf", x)
    return _saturating_ratio(x, _ERF_LIMIT, _ERF_P, _ERF_Q)


def normal_cdf(x: Expr) -> Expr:
    """Compute (1 + erf(x / √2)) / 2. In f32, the scales are folded into erf's coefficients."""
    if x.dtype == F64:
        return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    square = minimum(x * x, 2 * _ERF_LIMIT**2)
    numerator = polynomial(square, [c / 2 ** (n + 1.5) for n, c in enumerate(_ERF_P)])
    denominator = polynomial(square, [c / 2**n for n, c in enumerate(_ERF_Q)])
    return minimum(maximum(fma(x, numerator / denominator, 0.5), 0.0), 1.0)


def tanh(x: Expr) -> Expr:
    if x.dtype == F64:
        excess = expm1(intrinsic("fabs", x) * -2.0)
        return intrinsic("copysign", excess / (excess + 2.0), x)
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
