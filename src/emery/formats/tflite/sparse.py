"""Weights that are stored without their zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from emery.formats.tflite.walk import Walk, in_union, names_of


def sparse_places(walk: Walk, sparsity: Any, shape: Sequence[int]) -> np.ndarray:
    """Where each stored element belongs in the flattened tensor."""
    order, blocked = (walk.numbers(sparsity, f).tolist() for f in ("TraversalOrder", "BlockMap"))
    paths = np.zeros((1, 0), np.int64)
    levels = walk.tables(sparsity, "DimMetadata")
    if len(levels) != len(shape) + len(blocked) or len(blocked) > len(shape):
        raise ValueError("a sparse tensor's levels do not match its axes")
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            walk.spend(max(len(paths), 1) * abs(level.DenseSize()))
            counts = np.full(len(paths), level.DenseSize())
            steps = np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            kinds = names_of(tflite.SparseIndexVector)
            bounds, steps = (
                walk.numbers(in_union(kinds[kind], stored), "Values").astype(np.int64)
                for kind, stored in (
                    (level.ArraySegmentsType(), level.ArraySegments()),
                    (level.ArrayIndicesType(), level.ArrayIndices()),
                )
            )
            counts = np.diff(bounds)
            if len(counts) != len(paths) or counts.sum() != len(steps) or (counts < 0).any():
                raise ValueError("a sparse tensor's segments do not match its indices")
        paths = np.column_stack([np.repeat(paths, counts, axis=0), steps])
    positions = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for number, axis in enumerate(blocked, len(shape)):
        at = order.index(number)
        positions[axis] = positions[axis] * levels[at].DenseSize() + paths[:, at]
    return np.ravel_multi_index(positions, shape)


def densified(values: np.ndarray, places: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    dense = np.zeros(shape, values.dtype)
    dense.flat[places] = values
    return dense
