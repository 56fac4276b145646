"""The values, besides tensors, that pass between nodes. None of them remains in the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.base.errors import UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term


class ResourceHandle(NamedTuple):
    """A handle of a variable or TensorArray.

    A TensorFlow 1 reference variable is also read implicitly wherever a tensor is needed.
    """

    variable: str
    is_reference: bool = False


class ComplexTensor(NamedTuple):
    """A complex tensor, with the real and imaginary parts along an extra last axis."""

    parts: Value


@dataclass(frozen=True)
class TensorList:
    """A list of tensors of one shape, which are stacked in `rows`.

    Each of `writes` is a vector of indices and the stacked elements to put there. Writes are
    applied only when the list is read, so that a loop which fills it does not copy it in each
    iteration.
    """

    length: Value
    dtype: np.dtype
    element_shape: tuple[Size, ...] | None = None
    rows: Value | None = None
    writes: tuple[tuple[Value, Value], ...] = ()
    is_dynamic: bool = False

    @classmethod
    def from_tensor(cls, build: GraphBuilder, rows: Value, is_dynamic: bool = False) -> TensorList:
        return cls(
            build.size(rows.shape[0]), rows.dtype, rows.shape[1:], rows, is_dynamic=is_dynamic
        )

    def with_write(self, indices: Value, elements: Value) -> TensorList:
        return replace(self, writes=(*self.writes, (indices, elements)))

    def writes_since(self, build: GraphBuilder, earlier: TensorList) -> list[Value]:
        """Merge the writes that came after those of `earlier`, which knows its element shape."""
        nothing = build.sizes([]), build.full(0, self.dtype, (0, *(earlier.element_shape or ())))
        later = ((build.cast(i, I64), x) for i, x in self.writes[len(earlier.writes) :])
        return [build.op("Concat", *each, axis=0) for each in zip(nothing, *later, strict=True)]

    def stack(self, build: GraphBuilder) -> Term:
        """Return the list as one tensor, with all writes applied. Unwritten elements are zero."""
        shape = self.writes[0][1].shape[1:] if self.writes else self.element_shape
        if shape is None:
            raise UnsupportedOperatorError("a list is read before its element shape is known")
        length = Term(build, self.length).cast(I64).reshape(1)
        full_shape = length.op("Concat", list(shape), axis=0).value
        rows = Term(
            build, self.rows or build.op("Expand", build.constant(0, self.dtype), full_shape)
        )
        targets = [Term(build, indices).cast(I64) for indices, _ in self.writes]
        if self.is_dynamic and targets:
            last = rows.op_on("Concat", *targets, [-1], axis=0).op("ReduceMax")
            growth = (last - build.size(rows.shape[0] - 1)).op("Max", 0)
            added = growth.op("Concat", list(rows.shape[1:]), axis=0).value
            # A loop appends by Concat in place, where a Pad would copy the list.
            zeros = build.op("Expand", build.constant(0, self.dtype), added)
            rows = rows.op("Concat", zeros, axis=0)
        for indices, (_, elements) in zip(targets, self.writes, strict=True):
            rows = rows.op("ScatterND", indices.op("Unsqueeze", [1]), elements)
        return rows


TfValue = Value | ResourceHandle | ComplexTensor | TensorList
# Adds a function's nodes to a builder, given its arguments, and returns its results.
BuildBody = Callable[[GraphBuilder, Sequence[TfValue]], list[TfValue]]
