"""Inputs for the operators that compare and sort."""

import numpy as np

from tests.support.net import small_integers


def extremes(dtype):
    """The values of a type that are most likely to be ordered wrongly."""
    if np.dtype(dtype).kind == "f":
        return [np.nan, -np.nan, np.inf, -np.inf, -0.0]
    return [np.iinfo(dtype).min, np.iinfo(dtype).max]


def awkward(*shape, dtype=np.float32):
    """Seeded numbers with many ties, and a few of the type's `extremes`."""
    x, rng = small_integers(*shape, dtype=dtype), np.random.default_rng(shape)
    for value in extremes(dtype):
        x[rng.random(shape) * max(shape) < 0.4] = value
    return x
