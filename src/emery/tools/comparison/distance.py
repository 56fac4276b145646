"""The difference between two engines' values of one tensor."""

import math
from typing import Any, NamedTuple

import numpy as np

from emery.base.dtypes import COMPLEX, FLOATS, MINIFLOATS


class Distance(NamedTuple):
    """The largest difference between a result and its expected value, and where it is.

    `error` is relative to the largest finite magnitude expected. It is infinite where no tolerance
    makes sense: for a mismatch of shapes, NaN, infinities, integers or strings.
    """

    error: float
    detail: str = ""


def distance(result: Any, expected: Any) -> Distance:
    """Compare two tensors, sequences or maps."""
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
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Distance(
        float(errors[index]), f"{result[index]!s:.80} against {expected[index]!s:.80} at {[*index]}"
    )


def rms_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Return the RMS of the differences over the RMS of the expected values.

    For other types than floats it is the fraction of elements that differ.
    """
    if result.shape != expected.shape:
        return math.inf
    if expected.dtype not in FLOATS:
        return np.count_nonzero(result != expected) / max(expected.size, 1)
    a, b = result.astype(float), expected.astype(float)
    if not (is_finite := np.isfinite(b)).all():  # Masked scores are often infinite.
        if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
            return math.inf
        a, b = a[is_finite], b[is_finite]
    difference, norm = (float(np.linalg.norm(x.ravel())) for x in (a - b, b))
    if not difference:
        return 0.0
    return difference / norm if norm and math.isfinite(difference) else math.inf


def _float_errors(result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each element's relative error. Equal infinities and pairs of NaN count as 0."""
    a, b = (x.astype(complex if result.dtype in COMPLEX else float) for x in (result, expected))
    with np.errstate(all="ignore"):
        errors = np.abs(a - b) / np.abs(b[np.isfinite(b)]).max(initial=0)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(errors), math.inf, errors))
