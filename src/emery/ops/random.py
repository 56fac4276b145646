"""Random operators. In a model, each node's `seed` becomes a generator kept between runs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import BOOL, F32, F64, FLOATS, I32, I64, PRIMITIVE, U32, DtypeSet, short_name
from emery.base.errors import DtypeMismatchError, ExecutionError
from emery.base.locks import after_fork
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
from emery.ops.normalization import softmax
from emery.ops.registry import composite, expansion, operator

Seed = float | None


def generator_for_seed(seed: Any) -> Any:
    """Return a NumPy generator for a node's `seed` attribute, a model's seed, or None.

    A node's seed is a float. It selects the legacy `RandomState`, as ONNX's test cases expect. An
    existing generator is returned unchanged.
    """
    if isinstance(seed, float):
        bits = int(seed) if seed.is_integer() else int(F32.type(seed).view(U32))
        return np.random.RandomState(bits % 2**32)
    if seed is None:
        return _unseeded_generator()
    return seed if isinstance(seed, np.random.RandomState) else np.random.default_rng(seed)


@functools.cache
def _unseeded_generator() -> "np.random.Generator":
    return np.random.Generator(np.random.SFC64())


# Otherwise parent and child would draw the same numbers.
after_fork(_unseeded_generator.cache_clear)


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
    rng = generator_for_seed(seed)
    draws_f32 = (
        isinstance(rng, np.random.Generator) and (x.dtype if dtype is None else dtype) != F64
    )
    drawn = rng.standard_normal(x.shape, F32) if draws_f32 else rng.standard_normal(x.shape)
    return drawn if (mean, scale) == (0, 1) else drawn * scale + mean


@operator("RandomUniformLike", _like_type(FLOATS), Trait.RANDOM)
def random_uniform_like(
    x: ndarray,
    *,
    dtype: np.dtype | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: Seed = None,
) -> ndarray:
    return generator_for_seed(seed).random(x.shape) * (high - low) + low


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
    return generator_for_seed(seed).random(x.shape) < x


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
    """Sample classes from the log-probabilities `x`.

    The cumulative probabilities of row r are offset by r, so that one search serves all rows.
    """
    rows, classes = np.arange(len(x))[:, None], x.shape[1]
    edges = np.minimum(softmax(x).cumsum(1), 1) + rows
    draws = generator_for_seed(seed).random((len(x), sample_size)) + rows
    return np.clip(np.searchsorted(edges.ravel(), draws, "right") - rows * classes, 0, classes - 1)


def _random_bits_type(_: InferenceContext, x: Value, *, words: int, **__: Any) -> TensorType:
    return TensorType(I64, (*x.shape, words))


@operator("RandomBits", _random_bits_type, Trait.RANDOM | Trait.INTERNAL)
def _random_bits(x: ndarray, *, words: int, stream: Any, seed: Seed = None) -> ndarray:
    """Draw `words` 32-bit integers per element of `x`.

    A model format can pass its own generator function as `stream`.
    """
    if stream:
        return stream(x.size, words).reshape(*x.shape, words)
    return generator_for_seed(seed).integers(0, 2**32, (*x.shape, words))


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
    drop_ratio = 0.5 if ratio is None else float(ratio.item())
    if training_mode is None or not training_mode.item():
        return [x, np.ones(x.shape, BOOL)]
    if not 0 <= drop_ratio < 1:
        raise ExecutionError(f"its ratio is {drop_ratio}, but must be from 0 up to 1")
    mask = generator_for_seed(seed).random(x.shape) >= drop_ratio
    return [x * mask / (1 - drop_ratio), mask]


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
