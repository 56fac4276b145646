"""Elementwise arithmetic."""

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F64, FLOATS, I64, INTEGERS, NUMBERS, SIGNED, U64, DtypeSet
from emery.base.errors import ExecutionError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops import special
from emery.ops.cast import cast
from emery.ops.checks import common_dtype
from emery.ops.registry import elementwise, expansion, operator


def _define_unary(name: str, function: Any, dtypes: DtypeSet = FLOATS) -> None:
    # The lambda gives the operator a signature with one input, `x`.
    elementwise(name, dtypes)(lambda x: function(x))


_define_unary("Abs", np.abs, NUMBERS)
_define_unary("Sign", np.sign, NUMBERS)
_define_unary("Sqrt", np.sqrt)
_define_unary("Reciprocal", np.reciprocal)
_define_unary("Exp", np.exp)
_define_unary("Log", np.log)
_define_unary("Erf", special.erf, NUMBERS)
_define_unary("Sin", np.sin)
_define_unary("Cos", np.cos)
_define_unary("Tan", np.tan)
_define_unary("Asin", np.arcsin)
_define_unary("Acos", np.arccos)
_define_unary("Atan", np.arctan)
_define_unary("Sinh", np.sinh)
_define_unary("Cosh", np.cosh)
_define_unary("Asinh", np.arcsinh)
_define_unary("Acosh", np.arccosh)
_define_unary("Atanh", np.arctanh)
_define_unary("Expm1", np.expm1)
_define_unary("Log1p", np.log1p)
_define_unary("Floor", np.floor)
_define_unary("Ceil", np.ceil)
_define_unary("Round", np.rint)


@elementwise("Neg", FLOATS | SIGNED, on_sizes=lambda x: -x)
def negate(x: ndarray) -> ndarray:
    return -x


@elementwise("Add", NUMBERS, on_sizes=lambda a, b: a + b)
def add(a: ndarray, b: ndarray) -> ndarray:
    return a + b


@elementwise("Sub", NUMBERS, on_sizes=lambda a, b: a - b)
def subtract(a: ndarray, b: ndarray) -> ndarray:
    return a - b


@elementwise("Mul", NUMBERS, on_sizes=lambda a, b: a * b)
def multiply(a: ndarray, b: ndarray) -> ndarray:
    return a * b


def _divide_sizes(a: Size, b: Size) -> Size | None:
    """Divide two sizes, or return None if their signs are not known to allow it."""
    # Integer Div rounds toward zero, which equals floor division only for these signs.
    return a // b if dim.bounds(a)[0] >= 0 and dim.bounds(b)[0] > 0 else None


def _check_divisor(a: ndarray, b: ndarray) -> None:
    if np.broadcast(a, b).size and not b.all():
        raise ExecutionError("integer division by zero")


@elementwise("Div", NUMBERS, on_sizes=_divide_sizes)
def divide(a: ndarray, b: ndarray) -> ndarray:
    if a.dtype not in INTEGERS:
        return a / b
    _check_divisor(a, b)
    return (a - np.fmod(a, b)) // b  # Rounds toward zero.


def _speculate_quotient(build: GraphBuilder, a: Value, b: Value, is_floored: bool) -> Size | None:
    """Divide two single sizes under shape guards on their signs, or return None.

    Exporters compute a convolution's output size as (size - kernel) / stride, where the sign of the
    dividend is unknown. Floor division (`is_floored`) needs no guard on the dividend.
    """
    if (
        a.dtype != I64
        or a.array is not None
        or a.size != 1
        or b.size != 1
        or not a.sizes
        or not b.sizes
    ):
        return None
    (dividend,) = a.sizes
    (divisor,) = b.sizes
    signs_hold = build.speculate_at_least(divisor, 1) and (
        is_floored or build.speculate_at_least(dividend, 0)
    )
    return dividend // divisor if signs_hold and b.dtype == I64 else None


@expansion("Div")
def _fold_div(build: GraphBuilder, a: Value, b: Value) -> Value | None:
    """Replace a division of symbolic sizes by its quotient."""
    return _quotient_value(build, a, b, is_floored=False)


def _quotient_value(build: GraphBuilder, a: Value, b: Value, is_floored: bool) -> Value | None:
    """Return `_speculate_quotient` as a value of the operands' broadcast shape."""
    quotient = _speculate_quotient(build, a, b, is_floored)
    if quotient is None:
        return None
    return build.reshape(build.size(quotient), max(a.shape, b.shape, key=len))


def _remainder_of_sizes(a: Size, b: Size) -> Size | None:
    quotient = _divide_sizes(a, b)
    return None if quotient is None else a - quotient * b


@elementwise("Mod", NUMBERS, on_sizes=_remainder_of_sizes)
def modulo(a: ndarray, b: ndarray, *, fmod: int = 0) -> ndarray:
    if a.dtype in INTEGERS:
        _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@expansion("Mod")
def _fold_mod(build: GraphBuilder, a: Value, b: Value, *, fmod: int) -> Value | None:
    """Express the remainder of symbolic sizes through their quotient."""
    quotient = _quotient_value(build, a, b, is_floored=not fmod)
    return quotient and build.op("Sub", a, build.op("Mul", quotient, b))


def _power_type(context: InferenceContext, base: Value, exponent: Value) -> TensorType:
    common_dtype([exponent], NUMBERS)
    shape = context.broadcast(base.shape, exponent.shape)
    return TensorType(common_dtype([base], NUMBERS), shape)


@operator("Pow", _power_type, Trait.ELEMENTWISE)
def power(base: ndarray, exponent: ndarray) -> ndarray:
    approximate = np.power(base.astype(F64), exponent.astype(F64))
    if base.dtype not in INTEGERS:
        return approximate
    truncated = cast(np.asarray(approximate), to=base.dtype)
    if exponent.dtype not in INTEGERS:
        return truncated
    # Whole powers wrap on overflow. Those of 1 and -1 are whole for a negative exponent too.
    whole = np.power(base.astype(U64), exponent.astype(U64)).astype(base.dtype)
    return np.where((exponent >= 0) | (np.abs(base) == 1), whole, truncated)


@elementwise("Min", NUMBERS, on_sizes=dim.minimum)
def minimum(*xs: ndarray) -> ndarray:
    return functools.reduce(np.minimum, xs)


@elementwise("Max", NUMBERS, on_sizes=dim.maximum)
def maximum(*xs: ndarray) -> ndarray:
    return functools.reduce(np.maximum, xs)


@elementwise("Sum", NUMBERS)
def sum_inputs(*xs: ndarray) -> ndarray:
    return functools.reduce(np.add, xs)


@elementwise("Mean", FLOATS)
def mean(*xs: ndarray) -> ndarray:
    return sum_inputs(*xs) / len(xs)
