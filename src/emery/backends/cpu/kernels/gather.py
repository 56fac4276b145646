"""Read or write elements chosen by indices, each checked against its axis."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, RowLoop
from emery.base.dim import Shape, Size
from emery.base.dtypes import I64
from emery.codegen.expr import Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Fault, Kernel
from emery.plan.strides import Access


class IndexedAxis(NamedTuple):
    indices: Access
    size: Size
    stride: Size


def _table_offset(
    lanes: Lanes, axes: Sequence[IndexedAxis], rows: Sequence[Pointer], steps: Sequence[Size]
) -> Index:
    """The offset into the table that the indices at `lanes` stand for."""
    code = lanes.code
    offset: Index = 0
    for axis, row, step in zip(axes, rows, steps, strict=True):
        given, size = row[lanes.start * code.size(step)].to(I64), code.size(axis.size)
        index = select(given < 0, given + size, given)
        code.fail_if(~index.in_range(size), Fault.INDEX_OUT_OF_RANGE, given, size)
        offset += index * code.size(axis.stride)
    return offset


def _vector_width(target: Target, index_steps: Sequence[Size]) -> int:
    """A vector can be moved at once only if one index serves its whole row."""
    return target.lanes if all(step == 0 for step in index_steps) else 1


@dataclass(frozen=True)
class Gather:
    """Operands: the table, the indices for each of `axes`, and the epilogue's."""

    shape: Shape
    table: Access
    axes: tuple[IndexedAxis, ...]
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        accesses, own = [self.table, *(axis.indices for axis in self.axes)], 1 + len(self.axes)
        code = KernelBuilder(
            target, [*(access.dtype for access in accesses), *self.epilogue.dtypes]
        )
        rows = RowLoop(
            code, self.shape, [*(access.strides for access in accesses), *self.epilogue.strides]
        )
        width = _vector_width(target, rows.inner_strides[1:own])
        for offsets, (lanes,) in rows.iterate(width=width):
            table, *indices = map(operator.add, code.operands[:own], offsets)
            found = lanes.load(
                table + _table_offset(lanes, self.axes, indices, rows.inner_strides[1:own]),
                rows.inner_strides[0],
            )
            self.epilogue.store(lanes, offsets[own:], found, rows.inner_strides[own:])
        return code.kernel(
            "gather", rows.units, (rows.unit_length // width + 4) * (self.epilogue.cycles + 2)
        )


@dataclass(frozen=True)
class Scatter:
    """Operands: the table, the indices for each of `axes`, and the updates.

    It is one unit of work, so that of several updates of one place the last always wins.
    """

    shape: Shape
    table: Access
    axes: tuple[IndexedAxis, ...]
    updates: Access

    def generate(self, target: Target) -> Kernel:
        accesses = [self.table, *(axis.indices for axis in self.axes), self.updates]
        code = KernelBuilder(target, [access.dtype for access in accesses])
        rows = RowLoop(code, self.shape, [access.strides for access in accesses])
        table_step, *index_steps, update_step = rows.inner_strides
        code.end = code.index(code.size(rows.units))
        for offsets, (lanes,) in rows.iterate(width=_vector_width(target, index_steps)):
            table, *indices, updates = map(operator.add, code.operands, offsets)
            place = table + _table_offset(lanes, self.axes, indices, index_steps)
            lanes.store(place, lanes.load(updates, update_step), table_step)
        return code.kernel("scatter", 1, 1)
