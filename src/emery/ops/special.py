"""Numeric helpers: erf in double precision, which NumPy lacks, and widening of half floats."""

import math

import numpy as np

from emery.base.dtypes import F32, F64

_ERF_BLOCK = 2**13  # Elements computed at a time.
_ERF_GRID = 64  # Table entries per unit of x.
_ERF_SATURATION = 6  # From here on, erf is 1 in f64.
_ERF_TERMS = 7
_ERF_TABLE = np.array([math.erf(i / _ERF_GRID) for i in range(_ERF_SATURATION * _ERF_GRID + 1)])


def erf(x: np.ndarray) -> np.ndarray:
    """Compute the error function in f64, in blocks, because the series has a dozen temporaries."""
    flat = np.ravel(x)
    result = np.empty(flat.shape, F64)
    for start in range(0, flat.size, _ERF_BLOCK):
        result[start : start + _ERF_BLOCK] = _erf_series(flat[start : start + _ERF_BLOCK])
    return result.reshape(np.shape(x))


def _erf_series(x: np.ndarray) -> np.ndarray:
    """Sum erf's Taylor series about the nearest table entry. Its terms are Hermite polynomials."""
    x = np.asarray(x, F64)
    magnitude = np.minimum(np.abs(x), _ERF_SATURATION)
    index = np.rint(np.nan_to_num(magnitude) * _ERF_GRID).astype(np.intp)
    center = index / _ERF_GRID
    delta = magnitude - center
    series, power = np.zeros_like(delta), delta
    previous, hermite = np.zeros_like(delta), np.ones_like(delta)
    for order in range(_ERF_TERMS):
        series = series + hermite * power
        previous, hermite = hermite, 2 * center * hermite - 2 * order * previous
        power = power * -delta / (order + 2)
    slope = 2 / math.sqrt(math.pi) * np.exp(-center * center)
    return np.copysign(_ERF_TABLE[index] + slope * series, x)


def widen_half(x: np.ndarray) -> np.ndarray:
    """Convert f16 and bf16 to f32, since sums and compound formulas lose too much in 16 bits.

    Other dtypes are returned unchanged.
    """
    return x.astype(F32) if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" else x
