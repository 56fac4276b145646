"""Random numbers. A seeded node generates exactly the numbers that TensorFlow does."""

import math
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import F32, F64, I32, I64, U64
from emery.base.errors import UnsupportedOperatorError
from emery.base.locks import fork_safe_lock
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.ops.terms import Term

_WORD = 2**32
_MULTIPLIERS, _KEY_INCREMENTS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_BLOCKS_RESERVED = 256  # Each run advances the counter by this much for each element.
_FRACTION_BITS = 23
_BOX_MULLER_EPSILON = 1e-7


class _Philox:
    """The Philox4x32-10 generator, which maps a counter to a block of four 32-bit words."""

    def __init__(self, seed: int, second_seed: int) -> None:
        # Each seed is split into (low word, high word). The second is the counter's upper half.
        self._key, self._stream = (divmod(n % _WORD**2, _WORD)[::-1] for n in (seed, second_seed))
        self._drawn, self._lock = 0, fork_safe_lock()

    def __call__(self, count: int, words: int) -> np.ndarray:
        with self._lock:
            first = self._drawn
            self._drawn += count * _BLOCKS_RESERVED
        counter: Any = first + np.arange(-(-count * words // 4), dtype=U64)
        a, b = counter % _WORD, counter // _WORD
        c, d = (np.full_like(counter, word) for word in self._stream)
        for number in range(_ROUNDS):
            low, high = (
                (k + number * increment) % _WORD
                for k, increment in zip(self._key, _KEY_INCREMENTS, strict=True)
            )
            left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a = right // _WORD ^ b ^ low
            b = right % _WORD
            c = left // _WORD ^ d ^ high
            d = left % _WORD
        return np.stack([a, b, c, d], 1).ravel()[: count * words]


def _random_words(shape: Term, node: TfNode, seeds: tuple[int, int], count: int) -> Term:
    """Generate `count` 32-bit words for each element, along a new last axis."""
    stream = node.cache.setdefault("stream", _Philox(*seeds)) if any(seeds) else None
    like = shape.op_on("Expand", shape.build.constant(False), shape.cast(I64))
    return like.op("RandomBits", words=count, stream=stream)


def _to_unit_float(words: Term) -> Term:
    """Map a word's low bits to an f32 in [0, 1)."""
    return words.op("Mod", 2**_FRACTION_BITS).cast(F32) / 2**_FRACTION_BITS


def _check_dtype(dtype: np.dtype, *allowed: np.dtype) -> None:
    if dtype not in allowed:
        raise UnsupportedOperatorError(f"it cannot generate {dtype}")


@converts("RandomUniform")
def _uniform(shape: Term, *, node: TfNode, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    _check_dtype(dtype, F32, F64)
    words = _random_words(shape, node, (seed, seed2), dtype.itemsize // 4)
    if dtype == F32:
        return _to_unit_float(words.select(0, -1))
    # An f64's 52 fraction bits are 20 from the first word and all of the second.
    return (words.select(0, -1).op("Mod", 2**20) * _WORD + words.select(1, -1)).cast(F64) / 2**52


@converts("RandomUniformInt")
def _uniform_integers(
    shape: Term, low: Term, high: Term, *, node: TfNode, seed: int = 0, seed2: int = 0
) -> Term:
    dtype = low.value.dtype
    _check_dtype(dtype, I32, I64)
    words = _random_words(shape, node, (seed, seed2), dtype.itemsize // 4).cast(U64)
    bits = (
        words.select(0, -1) if dtype == I32 else words.select(0, -1) + words.select(1, -1) * _WORD
    )
    return bits.op("Mod", (high.cast(I64) - low.cast(I64)).cast(U64)).cast(dtype) + low


@converts("RandomStandardNormal")
def _normal(shape: Term, *, node: TfNode, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    """Apply the Box-Muller transform, which makes two normal samples from two uniform ones."""
    _check_dtype(dtype, F32)
    # Two words for each element, so that the last pair is complete if the count is odd.
    words = _random_words(shape, node, (seed, seed2), 2)
    count = dim.product(words.shape[:-1])
    pairs = _to_unit_float(words.reshape(count, 2).slice(0, 0, dim.ceil_divide(count, 2)))
    radius = (pairs.slice(1, 0, 1).op("Max", _BOX_MULLER_EPSILON).op("Log") * -2).op("Sqrt")
    angle = pairs.slice(1, 1, 2) * (2 * math.pi)
    both = angle.op("Sin").op("Concat", angle.op("Cos"), axis=1) * radius
    return both.reshape(dim.product(both.shape)).slice(0, 0, count).reshape(*words.shape[:-1])
