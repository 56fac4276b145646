"""Random numbers. A seeded node generates exactly the numbers that TensorFlow does."""

import math

import numpy as np

from emery.base import dim
from emery.base.dtypes import F32, F64, I32, I64, U64
from emery.base.errors import UnsupportedOperatorError
from emery.ops.terms import Term

_WORD = 2**32
_FRACTION_BITS = 23
_BOX_MULLER_EPSILON = 1e-7


def _random_words(shape: Term, seeds: tuple[int, int], count: int) -> Term:
    """Generate `count` 32-bit words for each element, along a new last axis."""
    like = shape.op_on("Expand", shape.build.constant(False), shape.cast(I64))
    if not any(seeds):
        return like.op("RandomBits", words=count, stream=None)
    # The stream replaces the key, so `seed` only gives the node a counter of its own.
    stream = tuple(seed % _WORD**2 for seed in seeds)
    return like.op("RandomBits", words=count, stream=stream, seed=float(hash(stream) % _WORD))


def _to_unit_float(words: Term) -> Term:
    """Map a word's low bits to an f32 in [0, 1)."""
    return words.op("BitwiseAnd", 2**_FRACTION_BITS - 1).cast(F32) / 2**_FRACTION_BITS


def _check_dtype(dtype: np.dtype, *allowed: np.dtype) -> None:
    if dtype not in allowed:
        raise UnsupportedOperatorError(f"it cannot generate {dtype}")


def uniform(shape: Term, *, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    _check_dtype(dtype, F32, F64)
    words = _random_words(shape, (seed, seed2), dtype.itemsize // 4)
    if dtype == F32:
        return _to_unit_float(words.select(0, -1))
    # An f64's 52 fraction bits are 20 from the first word and all of the second.
    return (words.select(0, -1).op("BitwiseAnd", 2**20 - 1) * _WORD + words.select(1, -1)).cast(
        F64
    ) / 2**52


def uniform_integers(shape: Term, low: Term, high: Term, *, seed: int = 0, seed2: int = 0) -> Term:
    dtype = low.value.dtype
    _check_dtype(dtype, I32, I64)
    words = _random_words(shape, (seed, seed2), dtype.itemsize // 4).cast(U64)
    bits = (
        words.select(0, -1) if dtype == I32 else words.select(0, -1) + words.select(1, -1) * _WORD
    )
    return bits.op("Mod", (high.cast(I64) - low.cast(I64)).cast(U64)).cast(dtype) + low


def normal(shape: Term, *, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    """Apply the Box-Muller transform, which makes two normal samples from two uniform ones."""
    _check_dtype(dtype, F32)
    # Two words for each element, so that the last pair is complete if the count is odd.
    words = _random_words(shape, (seed, seed2), 2)
    count = dim.product(words.shape[:-1])
    pairs = _to_unit_float(words.reshape(count, 2).slice(0, 0, dim.ceil_divide(count, 2)))
    radius = (pairs.slice(1, 0, 1).op("Max", _BOX_MULLER_EPSILON).op("Log") * -2).op("Sqrt")
    angle = pairs.slice(1, 1, 2) * (2 * math.pi)
    both = angle.op("Sin").op("Concat", angle.op("Cos"), axis=1) * radius
    return both.reshape(dim.product(both.shape)).slice(0, 0, count).reshape(*words.shape[:-1])
