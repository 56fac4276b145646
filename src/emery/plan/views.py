"""Buffers, and strided views of them. Reshaping, slicing and broadcasting a view moves no data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.ir.graph import Value
from emery.plan.strides import Access, coalesce, contiguous_strides


@dataclass(eq=False)
class Buffer:
    """Contiguous memory, which is in the arena unless it is constant or external.

    A constant has either `fill`, which writes it into an array of its shape at load time, or an
    `array` that is used as it is: a table mapped from its file, or strings. An external buffer is a
    NumPy array: an input, an output, or a value that passes from one stage to another. A boxed
    buffer is any Python object instead.

    A buffer whose shape has symbols that its own segment binds is in a growable slot. If it is
    written before they are bound, as a loop's results are, `extents` are the bytes that it needs.
    """

    dtype: np.dtype
    shape: Shape
    fill: Callable[[np.ndarray], object] | None = None
    array: np.ndarray | None = None
    is_constant: bool = False
    is_external: bool = False
    is_boxed: bool = False
    is_updated_in_place: bool = False  # Written even though it exists already, as a KV cache is.
    extents: tuple[Size, ...] = ()

    @property
    def nbytes(self) -> Size:
        return dim.product(self.shape) * self.dtype.itemsize

    @property
    def view(self) -> View:
        return self.view_as(self.shape)

    def view_as(self, shape: Shape) -> View:
        """A contiguous view of the buffer's start."""
        return View(self, shape, contiguous_strides(shape))


@dataclass(frozen=True)
class View:
    """A strided tensor in a buffer. The strides and the offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def access(self) -> Access:
        return Access(self.dtype, self.strides)

    @property
    def touched_bytes(self) -> Size:
        """An upper bound on the bytes that are accessed through this view.

        The strides may be for a kernel's loop axes, which need not match the shape.
        """
        pairs = itertools.zip_longest(self.shape, self.strides[: len(self.shape)])
        elements = dim.product(size for size, stride in pairs if stride != 0)
        return dim.minimum(elements * self.dtype.itemsize, self.buffer.nbytes)

    @property
    def is_contiguous(self) -> bool:
        shape, (strides,) = coalesce(self.shape, [self.strides])
        return shape == (1,) or strides == (1,)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def has_same_elements(self, other: View) -> bool:
        """Like equality, but the strides of axes of size 1 do not matter."""
        if (self.buffer, self.shape, self.offset) != (other.buffer, other.shape, other.offset):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or a == b for size, a, b in axes)

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(items[a] for a in order) for items in (self.shape, self.strides))
        return View(self.buffer, shape, strides, self.offset)

    def moveaxis(self, axis: int, destination: int) -> View:
        order = list(range(len(self.shape)))
        moving = order.pop(axis)
        order.insert(destination % len(self.shape), moving)
        return self.transpose(order)

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> View:
        if (start, length, step) == (0, self.shape[axis], 1):
            return self
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return View(self.buffer, (*shape,), (*strides,), self.offset + start * self.strides[axis])

    def split(self, axis: int, values: Sequence[Value]) -> list[View]:
        """Split an axis into consecutive slices, with the lengths that `values` have along it."""
        lengths = [value.shape[axis] for value in values]
        starts = itertools.accumulate(lengths, initial=0)
        return [
            self.slice(axis, start, length) for start, length in zip(starts, lengths, strict=False)
        ]

    def broadcast(self, shape: Shape) -> View:
        added = len(shape) - len(self.shape)
        strides: list[Size] = [0] * added
        for size, stride, target in zip(self.shape, self.strides, shape[added:], strict=True):
            # A symbolic size may turn out to be 1, so the stride is scaled by 0 or 1 at run time.
            advances = 1 if size == target != 1 else dim.minimum(dim.maximum(size - 1, 0), 1)
            strides.append(stride * advances)
        return View(self.buffer, shape, tuple(strides), self.offset)

    def try_reshape(self, shape: Shape) -> View | None:
        """Reshape without a copy, or return None if no strides can express the new shape."""
        # Each run of axes that coalesce must correspond to whole axes of the new shape.
        run_sizes, (run_strides,) = coalesce(self.shape, [self.strides])
        strides: list[Size] = []
        for size, stride in zip(run_sizes[:-1], run_strides, strict=False):
            rest = shape[len(strides) :]
            counts = (n for n in range(1, len(rest) + 1) if dim.product(rest[:n]) == size)
            count = next(counts, None)
            if count is None:
                return None
            strides += contiguous_strides(rest[:count], stride)
        strides += contiguous_strides(shape[len(strides) :], run_strides[-1])
        return View(self.buffer, shape, tuple(strides), self.offset)

    def reshape(self, shape: Shape) -> View:
        """Reshape by splitting axes, or adding or dropping those of size 1, which cannot fail."""
        view = self.try_reshape(shape)
        assert view, f"{self.shape} with strides {self.strides} cannot be reshaped to {shape}"
        return view
