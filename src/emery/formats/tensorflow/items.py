"""What passes between nodes besides tensors. None of it is left in the IR."""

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


class Handle(NamedTuple):
    """Names a variable. A reference also stands for its value, wherever a tensor is needed."""

    variable: str
    is_reference: bool = False


class Spectrum(NamedTuple):
    """Complex numbers, with their two parts along a last axis."""

    parts: Value


@dataclass(frozen=True)
class TensorList:
    """Items of one shape, as the `rows` of a tensor.

    Each write is a vector of positions and a stack of items. Writes wait until the list is read,
    so that a loop which fills it does not copy it each time.
    """

    length: Value
    dtype: np.dtype
    item_shape: tuple[Size, ...] | None = None
    rows: Value | None = None
    writes: tuple[tuple[Value, Value], ...] = ()
    grows: bool = False

    @classmethod
    def of(cls, build: GraphBuilder, rows: Value, grows: bool = False) -> TensorList:
        return cls(build.size(rows.shape[0]), rows.dtype, rows.shape[1:], rows, grows=grows)

    def written(self, positions: Value, items: Value) -> TensorList:
        return replace(self, writes=(*self.writes, (positions, items)))

    def stacked(self, build: GraphBuilder) -> Term:
        shape = self.writes[0][1].shape[1:] if self.writes else self.item_shape
        if shape is None:
            raise UnsupportedOperatorError("a list is read before its items' shape is known")
        length = Term(build, self.length).cast(I64).reshape(1)
        whole = length.op("Concat", list(shape), axis=0).value
        rows = Term(build, self.rows or build.op("Expand", build.constant(0, self.dtype), whole))
        for positions, items in self.writes:
            places = Term(build, positions).cast(I64)
            if self.grows:
                needed = (places + 1).op("Concat", [0], axis=0).op("ReduceMax")
                margin = (needed - build.size(rows.shape[0])).op("Max", 0)
                rows = rows.op("Pad", rows.op_on("Concat", [0], margin, axis=0), None, [0])
            rows = rows.op("ScatterND", places.op("Unsqueeze", [1]), items)
        return rows


Item = Value | Handle | Spectrum | TensorList
# Adds a function's nodes to a builder.
Call = Callable[[GraphBuilder, Sequence[Item]], list[Item]]
