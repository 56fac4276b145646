"""Densify TFLite's sparse tensors, which store each dimension as dense or as CSR."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from emery.base.dtypes import I64
from emery.formats.tflite.flatbuffer import FlatbufferReader, enum_names, union_table


def sparse_indices(reader: FlatbufferReader, sparsity: Any, shape: Sequence[int]) -> np.ndarray:
    """Return the flat index, in the dense tensor, of each stored element."""
    order, blocked = (reader.numbers(sparsity, f).tolist() for f in ("TraversalOrder", "BlockMap"))
    # Each row has one stored element's coordinates in the dimensions traversed so far.
    paths = np.zeros((1, 0), I64)
    dimensions = reader.tables(sparsity, "DimMetadata")
    if len(dimensions) != len(shape) + len(blocked) or len(blocked) > len(shape):
        raise ValueError("a sparse tensor's dimension metadata does not match its axes")
    for dimension in dimensions:
        if dimension.Format() == tflite.DimensionType.DENSE:
            reader.charge(max(len(paths), 1) * abs(dimension.DenseSize()))
            counts = np.full(len(paths), dimension.DenseSize())
            coordinates = np.tile(np.arange(dimension.DenseSize()), len(paths))
        else:
            kinds = enum_names(tflite.SparseIndexVector)
            segments, coordinates = (
                reader.numbers(union_table(kinds[kind], union), "Values").astype(I64)
                for kind, union in (
                    (dimension.ArraySegmentsType(), dimension.ArraySegments()),
                    (dimension.ArrayIndicesType(), dimension.ArrayIndices()),
                )
            )
            counts = np.diff(segments)
            if len(counts) != len(paths) or counts.sum() != len(coordinates) or (counts < 0).any():
                raise ValueError("a sparse tensor's segments do not match its indices")
        paths = np.column_stack([np.repeat(paths, counts, axis=0), coordinates])
    positions = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for number, axis in enumerate(blocked, len(shape)):
        i = order.index(number)
        positions[axis] = positions[axis] * dimensions[i].DenseSize() + paths[:, i]
    return np.ravel_multi_index(positions, shape)


def densify(values: np.ndarray, indices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    dense = np.zeros(shape, values.dtype)
    dense.flat[indices] = values
    return dense
