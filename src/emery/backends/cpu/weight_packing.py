"""Pack constant weights at load time into the panels that the GEMM microkernel reads."""

from functools import partial

import numpy as np

from emery.backends.cpu.microkernels.gemm import RegisterTile
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dtypes import I32, U8
from emery.base.large_arrays import chunks
from emery.base.target import CACHE_LINE
from emery.plan.views import View


def pack_constant_b(
    builder: PlanBuilder, matrices: np.ndarray, tile: RegisterTile, k_axes: int = 1
) -> View:
    """Make a constant of panels for this register tile, laid out as by `pack_panels`.

    For int8 and bf16, consecutive elements along K are in one 32-bit word. This is the VNNI layout,
    which the dot-product instructions take.
    """
    k_per_word = tile.types.k_per_word
    *outer, k, n = matrices.shape
    shape = [*outer, dim.ceil_divide(k, k_per_word), tile.nr]
    shape.insert(-1 - k_axes, dim.ceil_divide(n, tile.nr))
    dtype = I32 if k_per_word > 1 else tile.types.b
    return builder.deferred_constant(
        dtype, (*shape,), partial(_write_panels, matrices, tile, k_axes)
    )


def pack_panels(matrices: np.ndarray, nr: int, k_axes: int = 1) -> np.ndarray:
    """Rearrange [..., *K, N] as [..., panel, *K, NR], where K has `k_axes` axes.

    The last panel is padded with zeros. If it needs no padding, the result is a view.
    """
    matrices = _pad_last_axis(matrices, nr)
    split = matrices.reshape(*matrices.shape[:-1], matrices.shape[-1] // nr, nr)
    return np.moveaxis(split, -2, -2 - k_axes)


def _write_panels(
    matrices: np.ndarray, tile: RegisterTile, k_axes: int, output: np.ndarray
) -> None:
    """Pack a chunk at a time, so that converting and padding need no copy of the whole."""
    nr, k_per_word = tile.nr, tile.types.k_per_word
    for index in chunks(matrices, {matrices.ndim - 2: k_per_word, matrices.ndim - 1: nr}):
        part = matrices[index].astype(tile.types.b, copy=False)
        if k_per_word > 1:
            by_column = _pad_last_axis(part.swapaxes(-1, -2), k_per_word)
            part = np.ascontiguousarray(by_column).view(I32).swapaxes(-1, -2)
        place = [*index[:-2], in_units(index[-2], k_per_word)]
        place.insert(-k_axes, in_units(index[-1], nr))
        source, destination = pack_panels(_skew_columns(part), nr, k_axes), output[(*place,)]
        if source.strides[-1] == source.itemsize:  # NumPy is faster with a row as one element.
            row = np.dtype((np.void, nr * source.itemsize))
            source, destination = source.view(row), destination.view(row)
        destination[...] = source


def in_units(span: slice, unit: int) -> slice:
    """The panels or words that hold a span of elements."""
    return slice(span.start // unit, dim.ceil_divide(span.stop, unit))


def _pad_last_axis(array: np.ndarray, multiple: int) -> np.ndarray:
    """Pad with zeros to a multiple, and keep the order in memory."""
    *outer, length = array.shape
    if not length % multiple:
        return array
    padded = np.zeros_like(array, shape=(*outer, dim.round_up(length, multiple)))
    padded[..., :length] = array
    return padded


def _skew_columns(matrices: np.ndarray) -> np.ndarray:
    """Space contiguous columns a cache line further apart, if they share too few cache sets.

    Transposing them would otherwise miss the cache on every element.
    """
    *inner, stride = matrices.strides
    is_dense = matrices.nbytes == stride * matrices.shape[-1] > 0 and min(inner) >= 0
    spans = ((size - 1) * step for size, step in zip(matrices.shape, inner, strict=False))
    if stride % tuning.CONFLICTING_STRIDE_BYTES or not is_dense or sum(spans) >= stride:
        return matrices
    stride += CACHE_LINE
    memory = np.empty(stride * matrices.shape[-1], U8)
    skewed = np.ndarray(matrices.shape, matrices.dtype, memory, 0, (*inner, stride))
    skewed[...] = matrices
    return skewed
