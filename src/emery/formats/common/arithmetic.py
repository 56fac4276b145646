"""Elementwise formulas, reductions and products."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from emery.base.dtypes import BOOL, F32, FLOATS, I32, I64
from emery.ops.checks import resolve_axis
from emery.ops.terms import Term


def total(*terms: Term) -> Term:
    return functools.reduce(operator.add, terms)


def _quotient_of_sizes(a: Term, b: Term) -> Term | None:
    """Rounding down needs no knowledge of the dividend's sign, as Div and Mod would."""
    known, divisors = a.value.known, b.value.array
    if known is None or known.dtype != object or divisors is None or (divisors < 1).any():
        return None
    quotients = np.asarray(known // divisors.astype(object), object)
    listed = Term(a.build, a.build.sizes(quotients.ravel().tolist()))
    return listed.reshape(*quotients.shape).cast(a.value.dtype)


def floor_remainder(a: Term, b: Term) -> Term:
    if quotient := _quotient_of_sizes(a, b):
        return a - quotient * b
    if a.value.dtype not in FLOATS:
        return a.op("Mod", b)
    rest = a.op("Mod", b, fmod=1)
    return (rest.equals(0) | (rest < 0).equals(b < 0)).where(rest, rest + b)


def floor_quotient(a: Term, b: Term) -> Term:
    if a.value.dtype in FLOATS:
        return (a / b).op("Floor")
    return _quotient_of_sizes(a, b) or (a - a.op("Mod", b)) / b


def select_rows(condition: Term, a: Term, b: Term) -> Term:
    missing = a.value.rank - condition.value.rank
    return condition.reshape(*condition.shape, *[1] * missing).where(a, b)


def reduced(x: Term, name: str, axes: Iterable[int], keeps: bool) -> Term:
    listed: list[Any] = sorted({resolve_axis(axis, x.value.rank) for axis in axes})
    if not listed:
        return x
    numbers = x.cast(F32) if x.value.dtype == BOOL else x
    result = numbers.op(name, listed, keepdims=int(keeps))
    return result > 0 if x.value.dtype == BOOL else result


def largest(x: Term, count: Term) -> list[Term]:
    values, places = x.op_outputs("TopK", count.cast(I64).reshape(1))
    return [values, places.cast(I32)]


def product(a: Term, b: Term, turns_a: bool, turns_b: bool) -> Term:
    def turned(x: Term) -> Term:
        *batch, rows, columns = range(x.value.rank)
        return x.transpose(*batch, columns, rows)

    return (turned(a) if turns_a else a) @ (turned(b) if turns_b else b)
