"""Inputs and an error measure for tests of quantization."""

import numpy as np


def random_quantized(dtype, *shape, seed=0):
    """Seeded quantized values over the whole range of an integer dtype."""
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def relative_error(result, expected):
    """The relative error in the Euclidean norm."""
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)
