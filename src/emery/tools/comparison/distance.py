"""How far apart two engines' values of one tensor are."""

import math
from typing import Any, NamedTuple

import numpy as np

from emery.base.dtypes import COMPLEX, FLOATS, MINIFLOATS


class Distance(NamedTuple):
    """`error` is the greatest difference, as a share of the greatest finite value expected.

    It is infinite where no tolerance makes sense: for shapes, NaN, infinities, integers and text.
    """

    error: float
    detail: str = ""


def distance(result: Any, expected: Any) -> Distance:
    if isinstance(result, dict) and isinstance(expected, dict):
        if result.keys() != expected.keys():
            return Distance(math.inf, "the maps have different keys")
        return distance([*result.values()], [expected[key] for key in result])
    if isinstance(result, list) and isinstance(expected, list):
        if len(result) != len(expected):
            return Distance(math.inf, f"{len(result)} items against {len(expected)}")
        if not any(isinstance(item, int | float | str) for item in result):
            return max(map(distance, result, expected), default=Distance(0.0))
    result, expected = np.asarray(result), np.asarray(expected)
    if result.shape != expected.shape:
        return Distance(math.inf, f"shape {list(result.shape)} against {list(expected.shape)}")
    if result.dtype in FLOATS | MINIFLOATS | COMPLEX:
        errors = _float_errors(result, expected)
    else:
        errors = np.where(result == expected, 0, math.inf)
    if not errors.any():
        return Distance(0.0)
    at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Distance(
        float(errors[at]), f"{result[at]!s:.80} against {expected[at]!s:.80} at {[*at]}"
    )


def _float_errors(result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, b = (x.astype(complex if result.dtype in COMPLEX else float) for x in (result, expected))
    with np.errstate(all="ignore"):
        errors = np.abs(a - b) / np.abs(b[np.isfinite(b)]).max(initial=0)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(errors), math.inf, errors))
