"""Special functions that NumPy lacks, accurate to double precision."""

import math

import numpy as np

_ERF_BLOCK = 2**13
_ERF_GRID = 64
_ERF_SATURATION = 6
_ERF_TERMS = 7
_ERF_TABLE = np.array([math.erf(i / _ERF_GRID) for i in range(_ERF_SATURATION * _ERF_GRID + 1)])


def erf(x: np.ndarray) -> np.ndarray:
    """In blocks, because the series has a dozen temporaries."""
    flat = np.ravel(x)
    result = np.empty(flat.shape, np.float64)
    for start in range(0, flat.size, _ERF_BLOCK):
        result[start : start + _ERF_BLOCK] = _erf_series(flat[start : start + _ERF_BLOCK])
    return result.reshape(np.shape(x))


def _erf_series(x: np.ndarray) -> np.ndarray:
    """A Taylor series about the nearest tabulated point; its terms are Hermite polynomials."""
    x = np.asarray(x, np.float64)
    magnitude = np.minimum(np.abs(x), _ERF_SATURATION)
    index = np.rint(np.nan_to_num(magnitude) * _ERF_GRID).astype(np.intp)
    center = index / _ERF_GRID
    step = magnitude - center
    series, power = np.zeros_like(step), step
    previous, hermite = np.zeros_like(step), np.ones_like(step)
    for order in range(_ERF_TERMS):
        series = series + hermite * power
        previous, hermite = hermite, 2 * center * hermite - 2 * order * previous
        power = power * -step / (order + 2)
    slope = 2 / math.sqrt(math.pi) * np.exp(-center * center)
    return np.copysign(_ERF_TABLE[index] + slope * series, x)


def widened(x: np.ndarray) -> np.ndarray:
    """16-bit floats as f32, since their sums and compound formulas lose too much."""
    return x.astype(np.float32) if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" else x
