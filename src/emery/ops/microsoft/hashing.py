"""MurmurHash3, the 32-bit form for x86, which converters emit for scikit-learn's FeatureHasher."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import I32, I64, OBJECT, U32, U64, DtypeSet
from emery.base.memory import check_memory_fits
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import common_dtype
from emery.ops.registry import expansion, operator
from emery.ops.terms import Term

_KEYS = DtypeSet("i32", "u32", "f32", "i64", "u64", "f64", "object")


# The steps of the hash take words of u32, as arrays or as terms.
def _rotate_left(word: Any, bits: int) -> Any:
    return word * 2**bits ^ word >> 32 - bits


def _scramble(word: Any) -> Any:
    return _rotate_left(word * 0xCC9E2D51, 15) * 0x1B873593


def _absorb(state: Any, word: Any) -> Any:
    return _rotate_left(_scramble(word) ^ state, 13) * 5 + 0xE6546B64


def _finish(state: Any, length: Any) -> Any:
    state ^= length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


def _hash_type(_: InferenceContext, x: Value, *, positive: int, seed: int) -> TensorType:
    common_dtype([x], _KEYS)
    return TensorType(U32 if positive == 1 else I32, x.shape)


@operator("microsoft:MurmurHash3", _hash_type, cost=costs.unbounded)
def murmur_hash3(x: ndarray, *, positive: int = 1, seed: int = 0) -> ndarray:
    """Hash strings as UTF-8. Numbers are hashed by the decomposition."""
    check_memory_fits(3 * sum(map(len, x.flat)))  # An array can hold one long string many times.
    keys = [key.encode() if isinstance(key, str) else key for key in x.flat]
    lengths = np.array(list(map(len, keys)), I64)
    # Each key ends in a word of zero to three bytes, which is padded with zeros.
    words = np.frombuffer(b"".join(key + bytes(4 - len(key) % 4) for key in keys), U32)
    tails = np.cumsum(lengths // 4 + 1) - 1
    positions, states = tails - lengths // 4, np.full(len(keys), seed % 2**32, U32)
    unfinished = np.arange(len(keys))
    while (unfinished := unfinished[positions[unfinished] < tails[unfinished]]).size:
        states[unfinished] = _absorb(states[unfinished], words[positions[unfinished]])
        positions[unfinished] += 1
    return _finish(states ^ _scramble(words[tails]), lengths.astype(U32)).reshape(x.shape)


@expansion("microsoft:MurmurHash3")
def _hash_numbers(build: GraphBuilder, x: Value, *, positive: int, seed: int) -> Value | None:
    if common_dtype([x], _KEYS) == OBJECT:
        return None
    length, state = x.dtype.itemsize, seed % 2**32
    bits = Term(build, x).op("BitCast", to=U32 if length == 4 else U64)
    for word in [bits] if length == 4 else [bits, bits >> 32]:
        state = _absorb(state, word.cast(U32))
    return _finish(state, length).cast(U32 if positive == 1 else I32).value
