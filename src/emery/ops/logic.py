"""Comparisons, Boolean algebra and selection."""

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL, BOOLEANS, FLOATS, NUMBERS, SUPPORTED
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import common_dtype
from emery.ops.registry import elementwise, operator, propagate_elementwise


def _at_most(a: Size, b: Size) -> bool | None:
    """Whether `a <= b`, or None if that depends on the values of the symbols."""
    if dim.always_at_most(a, b):
        return True
    return False if dim.always_at_most(b + 1, a) else None


def _sizes_equal(a: Size, b: Size) -> bool | None:
    """Whether `a == b`, or None if that depends on the values of the symbols."""
    if a == b:
        return True
    return False if _at_most(a, b) is False or _at_most(b, a) is False else None


@elementwise("Equal", SUPPORTED, BOOL, _sizes_equal)
def equal(a: ndarray, b: ndarray) -> ndarray:
    return a == b


@elementwise("Less", NUMBERS, BOOL, lambda a, b: _at_most(a + 1, b))
def less(a: ndarray, b: ndarray) -> ndarray:
    return a < b


@elementwise("LessOrEqual", NUMBERS, BOOL, _at_most)
def less_or_equal(a: ndarray, b: ndarray) -> ndarray:
    return a <= b


@elementwise("Greater", NUMBERS, BOOL, lambda a, b: _at_most(b + 1, a))
def greater(a: ndarray, b: ndarray) -> ndarray:
    return a > b


@elementwise("GreaterOrEqual", NUMBERS, BOOL, lambda a, b: _at_most(b, a))
def greater_or_equal(a: ndarray, b: ndarray) -> ndarray:
    return a >= b


@elementwise("And", BOOLEANS)
def logical_and(a: ndarray, b: ndarray) -> ndarray:
    return a & b


@elementwise("Or", BOOLEANS)
def logical_or(a: ndarray, b: ndarray) -> ndarray:
    return a | b


@elementwise("Xor", BOOLEANS)
def logical_xor(a: ndarray, b: ndarray) -> ndarray:
    return a ^ b


@elementwise("Not", BOOLEANS)
def logical_not(x: ndarray) -> ndarray:
    return ~x


@elementwise("IsNaN", FLOATS, BOOL)
def is_nan(x: ndarray) -> ndarray:
    return np.isnan(x)


@elementwise("IsInf", FLOATS, BOOL)
def is_infinite(x: ndarray, *, detect_negative: int = 1, detect_positive: int = 1) -> ndarray:
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


def _where_type(context: InferenceContext, condition: Value, a: Value, b: Value) -> TensorType:
    common_dtype([condition], BOOLEANS)
    shape = context.broadcast(condition.shape, a.shape, b.shape)
    return TensorType(common_dtype([a, b], SUPPORTED), shape)


@operator(
    "Where",
    _where_type,
    Trait.ELEMENTWISE,
    propagate_elementwise(lambda pick, a, b: a if pick else b),
)
def where(condition: ndarray, a: ndarray, b: ndarray) -> ndarray:
    return np.where(condition, a, b)
