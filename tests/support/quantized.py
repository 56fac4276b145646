import numpy as np


def levels(dtype, *shape, seed=0):
    """Over the whole range of the type."""
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def distance(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)
