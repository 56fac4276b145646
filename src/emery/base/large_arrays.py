"""Read and hold weights with little resident memory beyond one copy of them."""

from collections.abc import Iterator, Mapping

import numpy as np

from emery.base import dim, host, tuning
from emery.base.dtypes import I32

Index = tuple[slice, ...]


def chunks(array: np.ndarray, multiples: Mapping[int, int] | None = None) -> Iterator[Index]:
    """Yield the indices of an array's chunks, and release its file's pages after each.

    It is split along its outermost strides, so a chunk touches few pages. Along an axis in
    `multiples`, each chunk starts at a multiple of that number.
    """
    indices: list[Index] = [tuple(slice(0, size) for size in array.shape)]
    chunk_bytes = array.nbytes
    for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
        if chunk_bytes <= tuning.WEIGHT_CHUNK_BYTES:
            break
        size = array.shape[axis]
        step = max(tuning.WEIGHT_CHUNK_BYTES * size // chunk_bytes, 1)
        step = min(dim.round_up(step, (multiples or {}).get(axis, 1)), size)
        indices = [
            (*index[:axis], slice(start, min(start + step, size)), *index[axis + 1 :])
            for index in indices
            for start in range(0, size, step)
        ]
        chunk_bytes = chunk_bytes // size * step
        # Splitting short rows as well would map each of their pages several times.
        if chunk_bytes // step < tuning.WEIGHT_CHUNK_BYTES:
            break
    for index in indices:
        yield index
        host.release_pages(array)


def copy_in_chunks(source: np.ndarray, output: np.ndarray) -> None:
    for index in chunks(source):
        output[index] = source[index]


def reduce_in_chunks(
    operation: np.ufunc, integers: np.ndarray, axes: tuple[int, ...], initial: int = 0
) -> np.ndarray:
    """Reduce some axes in i32, and keep them with a size of 1."""
    kept = [axis - integers.ndim not in axes and axis not in axes for axis in range(integers.ndim)]
    result = np.full(np.where(kept, integers.shape, 1), initial, I32)
    for index in chunks(integers):
        place = tuple(part if keep else slice(1) for part, keep in zip(index, kept, strict=True))
        part = operation.reduce(integers[index], axes, I32, keepdims=True, initial=initial)
        operation(result[place], part, out=result[place])
    return result


def off_the_heap(array: np.ndarray) -> np.ndarray:
    """Move a new array to a mapping of its own, if it is of a size that `malloc` would hold on to.

    Weights are freed one by one as they are packed, which only makes holes in the heap.
    """
    low, high = tuning.MALLOC_MAPPING_BYTES
    if not (array.flags.owndata and low <= array.nbytes < high) or array.dtype.hasobject:
        return array
    moved = np.ndarray(array.shape, array.dtype, host.map_anonymous(array.nbytes), 0, array.strides)
    moved[...] = array
    return moved
