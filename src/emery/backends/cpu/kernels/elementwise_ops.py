"""The code generator of each elementwise operator. One that is absent here runs in NumPy."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emery.backends.cpu.kernels.loops import Lanes, reduce_lanes
from emery.base.dtypes import (
    BOOL,
    BOOLEANS,
    F32,
    F64,
    HALF_FLOATS,
    I8,
    I32,
    INTEGERS,
    U8,
    DtypeSet,
    dtype_named,
)
from emery.codegen import double_double, half_floats, libm, special_functions, vector_math
from emery.codegen.dot_products import to_bf16_ftz
from emery.codegen.expr import Expr, fma, intrinsic, maximum, minimum, select
from emery.codegen.permutes import low_bytes

NATIVE_FLOATS = DtypeSet("f32", "f64")
ARITHMETIC = NATIVE_FLOATS | INTEGERS
COMPUTABLE = ARITHMETIC | BOOLEANS


class ElementwiseOp(NamedTuple):
    """An operator's code generator, its dtypes, and its rough cost for one vector."""

    emit: Callable[..., Expr]
    dtypes: DtypeSet  # Those that its operands and its result may have.
    cycles: int = 1
    takes_lanes: bool = False  # `emit` takes the `Lanes` first, to ignore those that are masked.


def nan_propagating_max(a: Expr, b: Expr) -> Expr:
    """The maximum, which is NaN if either operand is."""
    return select(b.ne(b), b, maximum(a, b)) if a.is_float else maximum(a, b)


def nan_propagating_min(a: Expr, b: Expr) -> Expr:
    return select(b.ne(b), b, minimum(a, b)) if a.is_float else minimum(a, b)


def _clip(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else nan_propagating_max(x, low)
    return x if high is None else nan_propagating_min(x, high)


def _divide(lanes: Lanes, a: Expr, b: Expr) -> Expr:
    if a.is_float:
        return a / b
    b = lanes.fill_masked(b, 1)
    lanes.code.fail_if(reduce_lanes(b.eq(0), operator.or_), "integer division by zero")
    if not a.is_signed:
        return a // b
    # The minimum integer divided by -1 would trap; negating it wraps instead.
    negates = b.eq(-1)
    return select(negates, -a, a.binary("sdiv", select(negates, 1, b)))


def _modulo(lanes: Lanes, a: Expr, b: Expr, *, fmod: int) -> Expr:
    if a.is_float:
        rest = special_functions.fmod(a, lanes.fill_masked(b, 1))
        if fmod:
            return rest
        floored = select((rest < 0) ^ (b < 0), rest + b, rest)
        return select(rest.eq(0), intrinsic("copysign", rest, b), floored)
    rest = a - _divide(lanes, a, b) * b
    if fmod or not a.is_signed:
        return rest
    return select(rest.ne(0) & ((rest ^ b) < 0), rest + b, rest)


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype == F32:
        return vector_math.power(base, exponent)
    if base.dtype == F64:
        return double_double.power(base, exponent.to(F64))
    if exponent.is_float:
        return libm.call_libm("pow", base.to(F64), exponent.to(F64)).to(base.dtype)
    return special_functions.integer_power(base, exponent)


def _shift(x: Expr, amount: Expr, *, direction: str) -> Expr:
    """Emit BitShift, including shifts by the whole width or more, which LLVM leaves undefined."""
    width = 8 * x.dtype.itemsize
    fits = amount.in_range(width)
    if direction == "RIGHT" and x.is_signed:
        return x >> select(fits, amount, width - 1)
    return select(fits, x << amount if direction == "LEFT" else x >> amount, 0)


def convert(x: Expr, *, to: np.dtype, **_: Any) -> Expr:
    if x.dtype == to:
        return x
    x = half_floats.to_f32(x) if x.dtype in HALF_FLOATS else x
    if to in HALF_FLOATS:
        return half_floats.from_f32(special_functions.to_f32_rounded_to_odd(x), to)
    return low_bytes(x).bitcast(to) if x.dtype == I32 and to in (I8, U8) else x.to(to)


def _bit_cast(x: Expr, *, to: np.dtype) -> Expr:
    """Reinterpret the bits. A Boolean is a byte only in memory, so it is converted."""
    return x.to(to) if BOOL in (x.dtype, to) else x.bitcast(to)


def _absolute(x: Expr) -> Expr:
    return intrinsic("fabs", x) if x.is_float else select(x < 0, -x, x)


def _is_infinite(x: Expr, *, detect_negative: int, detect_positive: int) -> Expr:
    return (x.eq(-math.inf) & bool(detect_negative)) | (x.eq(math.inf) & bool(detect_positive))


def _elu(x: Expr, *, alpha: float) -> Expr:
    if x.dtype == F64:
        return select(x < 0, vector_math.expm1(x) * alpha, x)
    half = vector_math.tanh(x * 0.5)
    return select(x < 0, half * (2 * alpha) / (1.0 - half), x)


def _shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    if not x.is_float:
        return _shrink(x.to(F64), bias=bias, lambd=lambd).to(x.dtype)
    return select(x < -lambd, x + bias, select(x > lambd, x - bias, 0))


def _erf(x: Expr) -> Expr:
    return vector_math.erf(x) if x.is_float else vector_math.erf(x.to(F64)).to(x.dtype)


def _hard_sigmoid(x: Expr, *, alpha: float = 1 / 6, beta: float = 0.5) -> Expr:
    return minimum(maximum(fma(x, alpha, beta), 0), 1)


def _softplus(x: Expr) -> Expr:
    return maximum(x, 0) + vector_math.log1p(vector_math.exp_of_nonpositive(-_absolute(x)))


def _mish(x: Expr) -> Expr:
    # This is x * tanh(softplus(x)) with one exp. The clamp avoids overflow where the tanh is 1.
    power = vector_math.exp(minimum(x, 20.0))
    gate = power * (power + 2.0)
    return x * (gate / (gate + 2.0))


def _gelu(x: Expr, *, approximate: str) -> Expr:
    if approximate != "tanh":
        return x * vector_math.normal_cdf(x)
    slope = math.sqrt(2 / math.pi)
    curve = vector_math.tanh(x * fma(x * x, 0.044715 * slope, slope))
    half = x * 0.5
    return fma(half, curve, half)


def _intrinsic_op(name: str, cycles: int = 1) -> ElementwiseOp:
    """An operator that is an LLVM intrinsic, which may call the C library."""
    return ElementwiseOp(lambda *operands: intrinsic(name, *operands), NATIVE_FLOATS, cycles)


def _float_op(emit: Callable[..., Any], cycles: int = 12) -> ElementwiseOp:
    return ElementwiseOp(emit, NATIVE_FLOATS, cycles)


ELEMENTWISE_OPS: dict[str, ElementwiseOp] = {
    "Add": ElementwiseOp(operator.add, ARITHMETIC),
    "Sub": ElementwiseOp(operator.sub, ARITHMETIC),
    "Mul": ElementwiseOp(operator.mul, ARITHMETIC),
    "Div": ElementwiseOp(_divide, ARITHMETIC, 4, takes_lanes=True),
    "Mod": ElementwiseOp(_modulo, ARITHMETIC, 20, takes_lanes=True),
    "Neg": ElementwiseOp(operator.neg, ARITHMETIC),
    "Abs": ElementwiseOp(_absolute, ARITHMETIC),
    "Sign": ElementwiseOp(lambda x: select(x > 0, 1, select(x < 0, -1, x)), ARITHMETIC),
    "Min": ElementwiseOp(nan_propagating_min, ARITHMETIC),
    "Max": ElementwiseOp(nan_propagating_max, ARITHMETIC),
    "Clip": ElementwiseOp(_clip, ARITHMETIC),
    "Reciprocal": ElementwiseOp(lambda x: 1.0 / x, NATIVE_FLOATS, 4),
    "Sqrt": _intrinsic_op("sqrt", 4),
    "Floor": _intrinsic_op("floor"),
    "Ceil": _intrinsic_op("ceil"),
    "Round": _intrinsic_op("rint"),
    "Log": _float_op(vector_math.log, 30),
    "Log1p": _float_op(vector_math.log1p, 40),
    "Sin": _float_op(vector_math.sin, 30),
    "Cos": _float_op(vector_math.cos, 30),
    "Tan": _float_op(special_functions.tan, 40),
    "Asin": _float_op(special_functions.asin, 40),
    "Acos": _float_op(special_functions.acos, 40),
    "Atan": _float_op(special_functions.atan, 40),
    "Sinh": _float_op(special_functions.sinh, 40),
    "Cosh": _float_op(special_functions.cosh, 40),
    "Asinh": _float_op(special_functions.asinh, 60),
    "Acosh": _float_op(special_functions.acosh, 50),
    "Atanh": _float_op(special_functions.atanh, 50),
    "Probit": _float_op(special_functions.probit, 120),
    "Pow": ElementwiseOp(_power, ARITHMETIC, 70),
    "Exp": _float_op(vector_math.exp),
    "Expm1": _float_op(vector_math.expm1, 30),
    "Erf": ElementwiseOp(_erf, ARITHMETIC, 12),
    "Tanh": _float_op(vector_math.tanh),
    "Sigmoid": _float_op(vector_math.sigmoid),
    "Relu": ElementwiseOp(lambda x: maximum(x, 0), ARITHMETIC),
    "LeakyRelu": ElementwiseOp(lambda x, *, alpha: select(x < 0, x * alpha, x), NATIVE_FLOATS),
    "PRelu": ElementwiseOp(lambda x, slope: select(x < 0, x * slope, x), ARITHMETIC),
    "Elu": _float_op(_elu),
    "Selu": _float_op(lambda x, *, alpha, gamma: _elu(x, alpha=alpha) * gamma),
    "Celu": _float_op(lambda x, *, alpha: select(x < 0, vector_math.expm1(x / alpha) * alpha, x)),
    "ThresholdedRelu": ElementwiseOp(lambda x, *, alpha: select(x > alpha, x, 0), NATIVE_FLOATS),
    "Shrink": ElementwiseOp(_shrink, ARITHMETIC),
    "Softsign": ElementwiseOp(lambda x: x / (_absolute(x) + 1.0), NATIVE_FLOATS, 4),
    "Affine": ElementwiseOp(lambda x, *, alpha, beta: x * alpha + beta, NATIVE_FLOATS),
    "ScaledTanh": _float_op(lambda x, *, alpha, beta: vector_math.tanh(x * beta) * alpha),
    "HardSigmoid": ElementwiseOp(_hard_sigmoid, NATIVE_FLOATS),
    "HardSwish": ElementwiseOp(lambda x: x * _hard_sigmoid(x), NATIVE_FLOATS),
    "Swish": _float_op(lambda x, *, alpha: x / vector_math.one_plus_exp(x * -alpha)),
    "Softplus": _float_op(_softplus, 40),
    "Mish": _float_op(_mish),
    "Gelu": _float_op(_gelu),
    "Equal": ElementwiseOp(Expr.eq, COMPUTABLE),
    "Less": ElementwiseOp(operator.lt, COMPUTABLE),
    "LessOrEqual": ElementwiseOp(operator.le, COMPUTABLE),
    "Greater": ElementwiseOp(operator.gt, COMPUTABLE),
    "GreaterOrEqual": ElementwiseOp(operator.ge, COMPUTABLE),
    "And": ElementwiseOp(operator.and_, COMPUTABLE),
    "Or": ElementwiseOp(operator.or_, COMPUTABLE),
    "Xor": ElementwiseOp(operator.xor, COMPUTABLE),
    "Not": ElementwiseOp(operator.invert, COMPUTABLE),
    "IsNaN": ElementwiseOp(lambda x: x.ne(x), COMPUTABLE),
    "IsInf": ElementwiseOp(_is_infinite, COMPUTABLE),
    "Where": ElementwiseOp(select, COMPUTABLE),
    "Cast": ElementwiseOp(convert, COMPUTABLE | HALF_FLOATS),
    "BitCast": ElementwiseOp(_bit_cast, COMPUTABLE | HALF_FLOATS),
    "FlipSignBit": ElementwiseOp(lambda x: (x ^ -128).bitcast(U8 if x.is_signed else I8), INTEGERS),
    "ToBf16": ElementwiseOp(
        lambda x: to_bf16_ftz(x, dtype_named("bf16")), NATIVE_FLOATS | HALF_FLOATS
    ),
    "BitwiseAnd": ElementwiseOp(operator.and_, INTEGERS),
    "BitwiseOr": ElementwiseOp(operator.or_, INTEGERS),
    "BitwiseXor": ElementwiseOp(operator.xor, INTEGERS),
    "BitwiseNot": ElementwiseOp(operator.invert, INTEGERS),
    "BitShift": ElementwiseOp(_shift, INTEGERS),
}
