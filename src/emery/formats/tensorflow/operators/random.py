"""Random numbers. A node with a seed draws the very numbers that TensorFlow does."""

import math
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import F32, F64, I32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.base.locks import fork_safe_lock
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.operators.registry import converts
from emery.ops.terms import Term

_WORD = 2**32
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_BLOCKS_RESERVED = 256  # For each element, by each run.
_FRACTION_BITS = 23
_LEAST_RADIUS_DRAW = 1e-7


class _Philox:
    """Philox4x32-10, which enciphers a counter into blocks of four words."""

    def __init__(self, seed: int, second_seed: int) -> None:
        self._key, self._stream = (divmod(n % _WORD**2, _WORD)[::-1] for n in (seed, second_seed))
        self._drawn, self._lock = 0, fork_safe_lock()

    def __call__(self, count: int, words: int) -> np.ndarray:
        with self._lock:
            first, self._drawn = self._drawn, self._drawn + count * _BLOCKS_RESERVED
        counter: Any = first + np.arange(-(-count * words // 4), dtype=np.uint64)
        a, b = counter % _WORD, counter // _WORD
        c, d = (np.full_like(counter, word) for word in self._stream)
        for number in range(_ROUNDS):
            low, high = (
                (k + number * step) % _WORD for k, step in zip(self._key, _KEY_STEPS, strict=True)
            )
            left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
            a = right // _WORD ^ b ^ low
            b = right % _WORD
            c = left // _WORD ^ d ^ high
            d = left % _WORD
        return np.stack([a, b, c, d], 1).ravel()[: count * words]


def _words(shape: Term, node: Node, seeds: tuple[int, int], count: int) -> Term:
    stream = node.kept.setdefault("stream", _Philox(*seeds)) if any(seeds) else None
    like = shape.op_on("Expand", shape.build.constant(False), shape.cast(I64))
    return like.op("RandomWords", words=count, stream=stream)


def _fraction(words: Term) -> Term:
    return words.op("Mod", 2**_FRACTION_BITS).cast(F32) / 2**_FRACTION_BITS


def _require(dtype: np.dtype, *allowed: np.dtype) -> None:
    if dtype not in allowed:
        raise UnsupportedOperatorError(f"it cannot draw {dtype}")


@converts("RandomUniform")
def _uniform(shape: Term, *, node: Node, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    _require(dtype, F32, F64)
    words = _words(shape, node, (seed, seed2), dtype.itemsize // 4)
    if dtype == F32:
        return _fraction(words.select(0, -1))
    return (words.select(0, -1).op("Mod", 2**20) * _WORD + words.select(1, -1)).cast(F64) / 2**52


@converts("RandomUniformInt")
def _integers(
    shape: Term, low: Term, high: Term, *, node: Node, seed: int = 0, seed2: int = 0
) -> Term:
    dtype, unsigned = low.value.dtype, np.dtype(np.uint64)
    _require(dtype, I32, I64)
    words = _words(shape, node, (seed, seed2), dtype.itemsize // 4).cast(unsigned)
    bits = (
        words.select(0, -1) if dtype == I32 else words.select(0, -1) + words.select(1, -1) * _WORD
    )
    return bits.op("Mod", (high.cast(I64) - low.cast(I64)).cast(unsigned)).cast(dtype) + low


@converts("RandomStandardNormal")
def _normal(shape: Term, *, node: Node, dtype: np.dtype, seed: int = 0, seed2: int = 0) -> Term:
    """By Box and Muller's method, which makes a pair from a pair."""
    _require(dtype, F32)
    # A second word for each element leaves an odd last one its partner.
    words = _words(shape, node, (seed, seed2), 2)
    count = dim.product(words.shape[:-1])
    pairs = _fraction(words.reshape(count, 2).slice(0, 0, dim.ceil_divide(count, 2)))
    radius = (pairs.slice(1, 0, 1).op("Max", _LEAST_RADIUS_DRAW).op("Log") * -2).op("Sqrt")
    angle = pairs.slice(1, 1, 2) * (2 * math.pi)
    both = angle.op("Sin").op("Concat", angle.op("Cos"), axis=1) * radius
    return both.reshape(dim.product(both.shape)).slice(0, 0, count).reshape(*words.shape[:-1])
