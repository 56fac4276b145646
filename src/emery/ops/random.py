"""Random operators. In a model, each node's `seed` becomes a generator kept between runs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import (
    BOOL,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    PRIMITIVE,
    U32,
    U64,
    DtypeSet,
    short_name,
)
from emery.base.errors import DtypeMismatchError, ExecutionError
from emery.base.locks import fork_safe_lock
from emery.base.philox import philox
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.checks import (
    INDEX_DTYPES,
    check_positive,
    check_rank,
    check_scalar,
    common_dtype,
)
from emery.ops.registry import composite, expansion, operator
from emery.ops.special import widen_half
from emery.runtime.random_states import random_state

Seed = float | None

DEFAULT_DROPOUT_RATIO = 0.5
# A uniform sample has no more bits than its dtype holds, so that it cannot round up to 1.
FRACTION_BITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 52}
BLOCKS_PER_ELEMENT = 256  # RandomBits advances the counter by this much, as TensorFlow does.
_BLOCKS_AT_ONCE = 2**13  # The temporaries of so many stay in the cache.


def integer_seed(seed: Any) -> Any:
    """Convert a node's `seed` attribute, which is a float. Any other seed is returned unchanged."""
    if not isinstance(seed, float):
        return seed
    return (int(seed) if seed.is_integer() else int(F32.type(seed).view(U32))) % 2**32


class Generator:
    """A series of Philox blocks, from which the operators draw what their kernels would."""

    def __init__(self, seed: Any) -> None:
        self._state, self._lock = random_state(integer_seed(seed)), fork_safe_lock()
        # ONNX's test cases expect this generator of a Dropout that has a seed of its own.
        is_own = isinstance(seed, float)
        self.twister = np.random.RandomState(integer_seed(seed)) if is_own else None

    def bits(self, count: int, reserved: int = 0, stream: Sequence[int] | None = None) -> ndarray:
        """Draw `count` u64, and advance by their blocks or by `reserved` ones, if that is more."""
        blocks = -(-count // 2)
        with self._lock:
            key, first = self._state.tolist()
            self._state[1] = (first + max(blocks, reserved)) % 2**64
        key, upper = stream or (key, 0)
        result = np.empty((blocks, 2), U64)
        for start in range(0, blocks, _BLOCKS_AT_ONCE):
            part = result[start : start + _BLOCKS_AT_ONCE]
            counters = np.arange(start, start + len(part), dtype=U64) + U64.type(first)
            part[:, 0], part[:, 1] = philox(key, counters, upper)
        return result.ravel()[:count]

    def fractions(self, shape: Sequence[int], precision: int = FRACTION_BITS["f64"]) -> ndarray:
        """Draw f64 numbers in [0, 1) that have `precision` bits."""
        return ((self.bits(math.prod(shape)) >> (64 - precision)) * 2.0**-precision).reshape(shape)


def generator_for_seed(seed: Any) -> Generator:
    """Return a generator for a node's `seed` attribute, a model's seed, or None.

    An existing generator is returned unchanged.
    """
    if seed is None:
        return _unseeded_generator()
    return seed if isinstance(seed, Generator) else Generator(seed)


@functools.cache
def _unseeded_generator() -> Generator:
    return Generator(None)


def _check_output_dtype(dtype: np.dtype, allowed: DtypeSet) -> np.dtype:
    if dtype not in allowed:
        raise DtypeMismatchError(f"it cannot draw {short_name(dtype)}")
    return dtype


def _like_type(allowed: DtypeSet) -> Any:
    """Make the shape rule of an operator whose output has its input's shape."""

    def infer(_: InferenceContext, x: Value, *, dtype: np.dtype | None, **__: Any) -> TensorType:
        return TensorType(
            _check_output_dtype(x.dtype if dtype is None else dtype, allowed), x.shape
        )

    return infer


@operator("RandomNormalLike", _like_type(FLOATS), Trait.RANDOM)
def random_normal_like(
    x: ndarray,
    *,
    dtype: np.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Seed = None,
) -> ndarray:
    """Apply the Box-Muller transform, which makes two normal samples from two uniform ones."""
    first, second = generator_for_seed(seed).fractions((-(-x.size // 2), 2)).T
    radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * np.pi * second
    standard = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    return standard.ravel()[: x.size].reshape(x.shape) * scale + mean


@operator("RandomUniformLike", _like_type(FLOATS), Trait.RANDOM)
def random_uniform_like(
    x: ndarray,
    *,
    dtype: np.dtype | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: Seed = None,
) -> ndarray:
    precision = FRACTION_BITS[short_name(x.dtype if dtype is None else dtype)]
    return generator_for_seed(seed).fractions(x.shape, precision) * (high - low) + low


def _define_with_shape(name: str) -> None:
    """Register an operator with a `shape` attribute, in terms of its `...Like` counterpart."""

    @composite(name)
    def draw(
        build: GraphBuilder, *, shape: Sequence[int], dtype: np.dtype = F32, **rest: Any
    ) -> Value:
        return build.op(f"{name}Like", build.full(0, BOOL, shape), dtype=dtype, **rest)


_define_with_shape("RandomNormal")
_define_with_shape("RandomUniform")


@operator("Bernoulli", _like_type(PRIMITIVE), Trait.RANDOM)
def bernoulli(x: ndarray, *, dtype: np.dtype | None = None, seed: Seed = None) -> ndarray:
    return generator_for_seed(seed).fractions(x.shape) < x


def _multinomial_type(
    context: InferenceContext, x: Value, *, dtype: np.dtype, sample_size: int, seed: Seed
) -> TensorType:
    common_dtype([x], FLOATS)
    check_rank(x, 2, 2)
    check_positive(sample_size=sample_size)
    context.require_at_least(x.shape[1], 1, "the count of classes and the minimum allowed")
    return TensorType(_check_output_dtype(dtype, INDEX_DTYPES), (x.shape[0], sample_size))


@operator("Multinomial", _multinomial_type, Trait.RANDOM)
def multinomial(
    x: ndarray, *, dtype: np.dtype = I32, sample_size: int = 1, seed: Seed = None
) -> ndarray:
    """Sample classes from the log-probabilities `x`, in which NaN counts as -infinity.

    The cumulative probabilities of row r are offset by r, so that one search serves all rows.
    """
    rows, classes = np.arange(len(x))[:, None], x.shape[1]
    logits = np.where(np.isnan(x), -np.inf, x.astype(F64))
    largest = logits.max(1, keepdims=True)
    sums = np.exp(np.where(logits == largest, 0, logits - largest)).cumsum(1)
    edges = sums / sums[:, -1:] + rows
    draws = generator_for_seed(seed).fractions((len(x), sample_size)) + rows
    return np.clip(np.searchsorted(edges.ravel(), draws, "right") - rows * classes, 0, classes - 1)


def _random_bits_type(_: InferenceContext, x: Value, *, words: int, **__: Any) -> TensorType:
    return TensorType(I64, (*x.shape, words))


@operator("RandomBits", _random_bits_type, Trait.RANDOM | Trait.INTERNAL)
def _random_bits(x: ndarray, *, words: int, stream: Any, seed: Seed = None) -> ndarray:
    """Draw `words` 32-bit integers per element of `x`.

    A `stream` gives the generator's key and the upper half of its counter.
    """
    count = x.size * words
    bits = generator_for_seed(seed).bits(-(-count // 2), x.size * BLOCKS_PER_ELEMENT, stream)
    return bits.view(U32)[:count].reshape(*x.shape, words)


def _dropout_types(context: InferenceContext, x: Value, *scalars: Value | None, seed: Seed) -> list:
    for scalar in scalars:
        check_scalar(context, scalar)
    return [TensorType(common_dtype([x], FLOATS), x.shape), TensorType(BOOL, x.shape)]


@operator("Dropout", _dropout_types, Trait.RANDOM)
def dropout(
    x: ndarray,
    ratio: ndarray | None = None,
    training_mode: ndarray | None = None,
    *,
    seed: Seed = None,
) -> list[ndarray]:
    drop_ratio = DEFAULT_DROPOUT_RATIO if ratio is None else float(ratio.item())
    if training_mode is None or not training_mode.item():
        return [x, np.ones(x.shape, BOOL)]
    if not 0 <= drop_ratio < 1:
        raise ExecutionError(f"its ratio is {drop_ratio}, but must be from 0 up to 1")
    generator = generator_for_seed(seed)
    draw = generator.twister.random_sample if generator.twister else generator.fractions
    mask = draw(x.shape) >= drop_ratio
    return [widen_half(x) * mask / (1 - drop_ratio), mask]


@expansion("Dropout")
def _remove_dropout(
    build: GraphBuilder,
    x: Value,
    _: Value | None = None,
    training: Value | None = None,
    *,
    seed: Seed,
) -> list[Value] | None:
    """Replace Dropout by Identity and an all-true mask when it is not in training mode."""
    if training and training.scalar != 0:
        return None
    return [build.op("Identity", x), build.full(1, BOOL, x.shape)]
