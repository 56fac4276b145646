"""A sequence as tensors, and the operations on it.

Items of one shape are stacked in `rows`. Otherwise the axes whose sizes differ, the ragged ones,
are moved to the front of each item and merged, and the items are concatenated. A table has each
item's sizes on those axes, and a vector its first row.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import I64
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.control_flow import counted_loop
from emery.ops.empty_operands import conform_empty_operands
from emery.ops.scan import move_axis
from emery.ops.terms import Term, arange


class Layout(NamedTuple):
    """The type of a sequence's items. None is the size of a ragged axis."""

    dtype: np.dtype
    axes: tuple[Size | None, ...]

    @property
    def ragged_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.axes) if size is None]

    @property
    def row_shape(self) -> Shape:
        return tuple(size for size in self.axes if size is not None)

    @property
    def order(self) -> list[int]:
        """An item's axes, in the order in which they are stored."""
        return sorted(range(len(self.axes)), key=lambda axis: self.axes[axis] is not None)

    @property
    def inverse_order(self) -> list[int]:
        return np.argsort(self.order).tolist()


class Packed(NamedTuple):
    """A sequence as tensors. `sizes` and `starts` are None unless it has ragged axes."""

    layout: Layout
    rows: Value
    sizes: Value | None = None
    starts: Value | None = None

    @classmethod
    def of(
        cls, build: GraphBuilder, layout: Layout, rows: Value, sizes: Value | None = None
    ) -> Self:
        """Make a packed sequence, and compute its starts."""
        if sizes is None:
            return cls(layout, rows)
        lengths = build.op("ReduceProd", sizes, [1], keepdims=0)
        return cls(layout, rows, sizes, build.op("CumSum", lengths, build.size(0), exclusive=1))

    @property
    def length(self) -> Size:
        return (self.sizes or self.rows).shape[0]

    @property
    def tensors(self) -> list[Value]:
        return [*filter(None, (self.rows, self.sizes, self.starts))]


# A part of a sequence: one item, or several.
Piece = Value | Packed


def join(build: GraphBuilder, layout: Layout, pieces: Sequence[Piece]) -> Packed:
    """Pack pieces into one, in a layout that covers them all."""
    parts = [_convert(build, layout, piece) for piece in pieces]
    if not parts:
        nothing = build.full(0, layout.dtype, (0, *layout.row_shape))
        table = build.full(0, I64, (0, len(layout.ragged_axes))) if layout.ragged_axes else None
        return Packed(layout, nothing, table, table and build.full(0, I64, [0]))
    if len(parts) == 1:
        return parts[0]
    if layout.ragged_axes:
        rows_before = itertools.accumulate(part.rows.shape[0] for part in parts)
        parts[1:] = [
            part._replace(starts=build.op("Add", part.starts, build.size(count)))
            for part, count in zip(parts[1:], rows_before, strict=False)
        ]
    columns = zip(*(part.tensors for part in parts), strict=True)
    return Packed(layout, *(build.op("Concat", *column, axis=0) for column in columns))


def _convert(build: GraphBuilder, layout: Layout, piece: Piece) -> Packed:
    if isinstance(piece, Value):
        piece = Packed(Layout(piece.dtype, piece.shape), build.reshape(piece, (1, *piece.shape)))
    if piece.layout == layout:
        return piece
    if piece.sizes:
        return _convert_each(build, layout, piece)
    count, shape = piece.length, [piece.rows.shape[1 + axis] for axis in layout.ragged_axes]
    ordered = build.transpose(piece.rows, [0, *(1 + axis for axis in layout.order)])
    rows = build.reshape(ordered, (count * dim.product(shape), *layout.row_shape))
    if not shape:
        return Packed(layout, rows)
    starts = arange(build, count) * build.size(dim.product(shape))
    return Packed(layout, rows, build.op("Expand", shape, [count, len(shape)]), starts.value)


def _convert_each(build: GraphBuilder, layout: Layout, packed: Packed) -> Packed:
    """Change the layout of ragged items, one at a time."""

    def append(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        position, *so_far = parameters
        pieces: list[Piece] = [Packed(layout, *so_far), item_at(inner, packed, position)]
        return join(inner, layout, pieces).tensors

    empty = join(build, layout, []).tensors
    return Packed(layout, *counted_loop(build, build.size(packed.length), empty, append))


def item_at(build: GraphBuilder, packed: Packed, position: Value) -> Value:
    """The item at a scalar position."""
    layout, rows, sizes, starts = packed
    if not sizes:
        return build.op("Gather", rows, position)
    shape = Term(build, sizes).op("Gather", position)
    start = Term(build, build.op("Gather", starts, position)).reshape(1)
    is_flattened = len(layout.ragged_axes) > 1
    end = start + (shape.op("ReduceProd") if is_flattened else shape)
    item = Term(build, rows).op("Slice", start, end, [0])
    if is_flattened:
        item = item.op("Reshape", shape.op("Concat", [*layout.row_shape], axis=0), allowzero=1)
    return item.transpose(*layout.inverse_order).value


def items_between(build: GraphBuilder, packed: Packed, start: Value, end: Value) -> Packed:
    """The items between two positions, which are vectors of one element from 0 to the count."""
    layout, rows, sizes, starts = packed
    if sizes:
        sizes = build.op("Slice", sizes, start, end, [0])
        edges = build.op("Concat", starts, [rows.shape[0]], axis=0)
        start, end = (build.op("Gather", edges, position) for position in (start, end))
    return Packed.of(build, layout, build.op("Slice", rows, start, end, [0]), sizes)


def split(build: GraphBuilder, x: Value, parts: Value | None, axis: int, keepdims: int) -> Packed:
    """The result of SplitToSequence."""
    axis %= x.rank
    rows, length = move_axis(build, x, axis, 0), x.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if parts is None:
        shape = (*before, *[1] * bool(keepdims), *after)
        return Packed(Layout(x.dtype, shape), build.reshape(rows, (length, *shape)))
    if parts.rank:
        message = "a part has the length {}, but the axis has {} elements"
        lengths = Term(build, check_range(build, parts, 0, length, message, length))
        message = "the parts make up {}, but the axis has {} elements"
        check_range(build, lengths.op("ReduceSum").value, length, length, message, length)
    else:
        step = check_range(build, parts, 1, np.iinfo(I64).max, "parts cannot have the length {}")
        starts = Term(build, build.op("Range", build.size(0), build.size(length), step))
        lengths = (-starts + build.size(length)).op("Min", step)
    layout = Layout(x.dtype, (*before, None, *after))
    return Packed.of(build, layout, rows, lengths.reshape(lengths.shape[0], 1).value)


def concatenate(build: GraphBuilder, packed: Packed, axis: int, new_axis: int) -> Value:
    """The result of ConcatFromSequence."""
    layout, count = packed.layout, packed.length
    check_range(build, build.size(count), 1, count, "the sequence is empty")
    axis %= len(layout.axes) + bool(new_axis)
    if not new_axis and layout.ragged_axes == [axis]:
        return build.transpose(packed.rows, layout.inverse_order)
    if not new_axis and axis in layout.ragged_axes:
        return _concatenate_each(build, packed, axis)
    stack = move_axis(build, _stack(build, packed), 0, axis)
    if new_axis:
        return stack
    shape = stack.shape
    return build.reshape(stack, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def _stack(build: GraphBuilder, packed: Packed) -> Value:
    """Stack items that must have one shape."""
    layout, rows, sizes, _ = packed
    if not sizes:
        return rows
    first = build.op("Gather", sizes, build.size(0))
    message = "the sizes of two items differ by {}, but must be equal"
    check_range(build, build.op("Sub", sizes, first), 0, 0, message)
    shape = build.op("Concat", [packed.length], first, [*layout.row_shape], axis=0)
    stack = build.op("Reshape", rows, shape, allowzero=1)
    return build.transpose(stack, [0, *(1 + axis for axis in layout.inverse_order)])


def _concatenate_each(build: GraphBuilder, packed: Packed, axis: int) -> Value:
    """Concatenate along one of several ragged axes, one item at a time."""

    def append(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        item = item_at(inner, packed, inner.op("Add", parameters[0], 1))
        parts = [parameters[1], move_axis(inner, item, axis, 0)]
        return [inner.op("Concat", *conform_empty_operands(inner, parts, 0), axis=0)]

    first = move_axis(build, item_at(build, packed, build.size(0)), axis, 0)
    (whole,) = counted_loop(build, build.size(packed.length - 1), [first], append)
    return move_axis(build, whole, 0, axis)


def unpack(build: GraphBuilder, packed: Packed) -> Value:
    """Make a boxed sequence, in one NumPy step."""
    if packed.sizes:
        order = packed.layout.inverse_order
        return build.op("UnpackSequence", packed.rows, packed.sizes, order=order)
    return build.node("SplitToSequence", [packed.rows], {"keepdims": 0}).output
