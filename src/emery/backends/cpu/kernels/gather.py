"""Tables whose elements are selected by checked indices, and the kernel that gathers them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, RowLoop
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, select
from emery.codegen.masks import any_lane
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import Access

Row = tuple[Pointer, Size]  # Where an operand's row starts, and the stride along it.


class IndexedAxis(NamedTuple):
    """An axis of a table, with its size and stride, and the indices that select along it."""

    indices: Access
    size: Size
    stride: Size


class IndexedTable(NamedTuple):
    """A tensor that a kernel reaches by its loops' strides, plus indices along some axes.

    Its operands are the table, and then each axis's indices.
    """

    access: Access
    axes: tuple[IndexedAxis, ...] = ()

    @property
    def accesses(self) -> list[Access]:
        return [self.access, *(axis.indices for axis in self.axes)]

    def row(self, code: KernelBuilder, rows: Iterator[Row]) -> "TableRow":
        """Take this table's operands from `rows`. Indices that do not vary are read now."""
        (start, stride), varying = next(rows), []
        for axis, indices in zip(self.axes, rows, strict=False):
            if indices[1] == 0:
                start += _offset(Lanes(code, 0, 1), axis, indices)
            else:
                varying.append((axis, indices))
        return TableRow(start, stride, varying)


class TableRow(NamedTuple):
    """One row of a kernel's loops in a table, with the indices that vary along it."""

    start: Pointer
    stride: Size
    varying: list[tuple[IndexedAxis, Row]]

    def selected(self, lanes: Lanes) -> Pointer:
        """The start of the row that the indices select. If they vary, `lanes` must be one lane."""
        return self.start + self._offsets(lanes)

    def load(self, lanes: Lanes) -> Expr:
        if not self.varying or lanes.width == 1:
            return lanes.load(self.selected(lanes), self.stride)
        code, offsets = lanes.code, self._offsets(lanes)
        if self.stride != 0:
            offsets += (code.iota(lanes.width) + lanes.start) * code.size(self.stride)
        mask = code.constant(1, BOOL, lanes.width) if lanes.mask is None else lanes.mask
        return self.start.gather(code.index(offsets), mask)

    def _offsets(self, lanes: Lanes) -> Index:
        return sum(_offset(lanes, axis, indices) for axis, indices in self.varying)


def _offset(lanes: Lanes, axis: IndexedAxis, indices: Row) -> Expr:
    """Load and check the indices at `lanes`, and return the table offsets that they select."""
    code = lanes.code
    size, given = code.argument(axis.size), lanes.load(*indices).to(I64)
    if lanes.width == 1:
        resolved = code.checked_index(given, size)
    else:
        resolved = select(given < 0, given + size, given)
        with code.if_(any_lane(~resolved.in_range(size))):
            # This finds the culprit. Masked lanes hold 0, which is outside only if all are.
            (saved := code.stack_array(I64, lanes.width)).store(given)
            for lane in code.loop(lanes.width):
                code.checked_index(saved[lane], size)
    return resolved * (1 if axis.stride == 1 else code.argument(axis.stride))


def vector_width(target: Target, length: Size) -> int:
    """The lanes for rows of this length. A short row gets few, and then often needs no mask."""
    if not isinstance(length, int):
        return target.lanes
    width = min(1 << (length - 1).bit_length(), target.lanes)
    return 1 if length <= tuning.MAX_SCALAR_ROW else width


@dataclass(frozen=True)
class Gather:
    """Read a table by indices. Operands: the table's, and the epilogue's."""

    shape: Shape
    table: IndexedTable
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        accesses, count = [*self.table.accesses, *self.epilogue.accesses], len(self.table.accesses)
        code = KernelBuilder(target, [access.dtype for access in accesses])
        epilogue = self.epilogue.bind(code.operands[count:])
        rows = RowLoop(code, self.shape, [access.strides for access in accesses])
        index_strides = rows.inner_strides[1:count]
        # Indices that vary pay in vectors only if they are adjacent, and the CPU can gather.
        vector_strides = (0, 1) if target.has("avx2") else (0,)
        has_vectors = all(stride in vector_strides for stride in index_strides)
        width = vector_width(target, rows.length) if has_vectors else 1
        # A plain copy of long rows is unrolled, so that several vectors share an index's check.
        is_copy = len(self.epilogue.instructions) == 1 and all(s == 0 for s in index_strides)
        is_long = dim.always_at_most(tuning.VECTOR_UNROLL * width, rows.length)
        unroll = tuning.VECTOR_UNROLL if is_copy and is_long else 1
        for offsets, block in rows.iterate(unroll, width):
            starts = map(operator.add, code.operands[:count], offsets)
            table = self.table.row(code, zip(starts, rows.inner_strides, strict=False))
            for lanes, values in [(lanes, table.load(lanes)) for lanes in block]:
                epilogue.store(lanes, offsets[count:], values, rows.inner_strides[count:])
        cycles = (rows.unit_length // width + 4) * (self.epilogue.cycles + 2)
        cycles += 2 * rows.unit_length * (1 in index_strides) + rows.miss_cycles(accesses[0].dtype)
        return code.kernel("gather", rows.units, cycles)
