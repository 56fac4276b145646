"""The gather kernel, which checks each index against the size of its axis."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, RowLoop
from emery.base import tuning
from emery.base.dim import Shape, Size
from emery.base.target import Target
from emery.codegen.expr import Index
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import Access

Item = TypeVar("Item")


class IndexedAxis(NamedTuple):
    """An axis of the table, with its size and stride, and the indices that select along it."""

    indices: Access
    size: Size
    stride: Size


def selected_offset(
    lanes: Lanes,
    axes: Sequence[IndexedAxis],
    rows: Sequence[Pointer],
    index_strides: Sequence[Size],
) -> Index:
    """Load and check the indices at `lanes`, and return the table offset that they select."""
    code = lanes.code
    offset: Index = 0
    for axis, row, stride in zip(axes, rows, index_strides, strict=True):
        index = code.checked_index(row[lanes.start * code.size(stride)], code.argument(axis.size))
        offset += index * code.argument(axis.stride)
    return offset


def vector_width(target: Target, length: Size, index_strides: Sequence[Size]) -> int:
    """The elements to move at once: a vector only if the indices are constant along a row.

    A short row gets a narrower vector, which often needs no mask.
    """
    if any(stride != 0 for stride in index_strides):
        return 1
    if not isinstance(length, int):
        return target.lanes
    width = min(1 << max(length - 1, 0).bit_length(), target.lanes)
    return 1 if length <= tuning.MAX_SCALAR_ROW else width


@dataclass(frozen=True)
class Gather:
    """Read a table by indices. Operands: the table, each axis's indices, and the epilogue's."""

    shape: Shape
    table: Access
    axes: tuple[IndexedAxis, ...]
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        accesses = [self.table, *(axis.indices for axis in self.axes), *self.epilogue.accesses]
        code = KernelBuilder(target, [access.dtype for access in accesses])
        table, indices, epilogue_operands = self._unpack(code.operands)
        epilogue = self.epilogue.bind(epilogue_operands)
        rows = RowLoop(code, self.shape, [access.strides for access in accesses])
        table_stride, index_strides, epilogue_strides = self._unpack(rows.inner_strides)
        width = vector_width(target, rows.length, index_strides)
        for offsets, (lanes,) in rows.iterate(width=width):
            table_offset, index_offsets, epilogue_offsets = self._unpack(offsets)
            table_row = table + table_offset
            index_rows = list(map(operator.add, indices, index_offsets))
            selected = table_row + selected_offset(lanes, self.axes, index_rows, index_strides)
            values = lanes.load(selected, table_stride)
            epilogue.store(lanes, epilogue_offsets, values, epilogue_strides)
        cycles = (rows.unit_length // width + 4) * (self.epilogue.cycles + 2)
        return code.kernel("gather", rows.units, cycles)

    def _unpack(self, items: Sequence[Item]) -> tuple[Item, Sequence[Item], Sequence[Item]]:
        """Split one item per operand into the table's, the indices' and the epilogue's."""
        table, *rest = items
        return table, rest[: len(self.axes)], rest[len(self.axes) :]
