"""The scatter kernel, which replaces elements of a table or combines updates with them."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.gather import IndexedAxis, selected_offset, vector_width
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, known_divisor, vector_block_loop
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, coalesce

# Tuning
# Threads share a scatter's rows in chunks of this many bytes. With fewer, they would contend for
# cache lines.
SCATTER_CHUNK_BYTES = 128

_REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "mul": operator.mul,
    "max": nan_propagating_max,
    "min": nan_propagating_min,
}


@dataclass(frozen=True)
class Scatter:
    """Write a table by indices. Operands: the table, each axis's indices, and the updates.

    Two updates can reach one element only if they differ just on the axes where the table's stride
    is 0. One unit loops over those in order, so the result never depends on the threads.

        for the other outer axes, chunk of the row:        # one unit
            for the axes where the table's stride is 0:
                for vector of the chunk:
                    table[indices, vector] = reduction(table[indices, vector], updates[vector])
    """

    shape: Shape
    table: Access
    axes: tuple[IndexedAxis, ...]
    updates: Access
    reduction: str

    def generate(self, target: Target) -> Kernel:
        accesses = [self.table, *(axis.indices for axis in self.axes), self.updates]
        code = KernelBuilder(target, [access.dtype for access in accesses])
        shape, strides = coalesce(self.shape, [access.strides for access in accesses])
        if strides[0][-1] == 0:  # Each row is then a single element.
            shape, strides = (*shape, 1), [(*operand, 0) for operand in strides]
        is_ordered = [stride == 0 for stride in strides[0][:-1]]
        ordered = _loop_over(code, shape, strides, is_ordered)
        independent = _loop_over(code, shape, strides, [not flag for flag in is_ordered])
        length, chunk = shape[-1], SCATTER_CHUNK_BYTES // self.table.dtype.itemsize
        table_stride, *index_strides, update_stride = (operand[-1] for operand in strides)
        width = vector_width(target, length, index_strides)
        multiple = math.gcd(known_divisor(length), chunk)
        for outer, start, count in _row_parts(code, independent, length, chunk):
            for inner in ordered.iterate():
                offsets = map(operator.add, outer, inner)
                table, *indices, updates = map(operator.add, code.operands, offsets)
                if width > 1:
                    table += selected_offset(Lanes(code, 0, 1), self.axes, indices, index_strides)
                for (lanes,) in vector_block_loop(code, count, start, 1, width, multiple):
                    row = table
                    if width == 1:
                        row += selected_offset(lanes, self.axes, indices, index_strides)
                    values = lanes.load(updates, update_stride)
                    if self.reduction != "none":
                        values = _REDUCTIONS[self.reduction](lanes.load(row, table_stride), values)
                    lanes.store(row, values, table_stride)
        cycles = ordered.count * (3 * (dim.minimum(length, chunk) // width) + 4)
        return code.kernel("scatter", independent.count * dim.ceil_divide(length, chunk), cycles)


def _loop_over(
    code: KernelBuilder, shape: Shape, strides: Sequence[Shape], is_included: Sequence[bool]
) -> StridedLoop:
    """A loop over some of a shape's axes."""
    sizes, *kept = (tuple(itertools.compress(items, is_included)) for items in (shape, *strides))
    return StridedLoop(code, sizes, kept, is_general=True)


def _row_parts(
    code: KernelBuilder, rows: StridedLoop, length: Size, chunk: int
) -> Iterator[tuple[list[Index], Index, Index]]:
    """Loop over the rows in this call's units, giving the start and length of its part of each."""
    if isinstance(length, int) and length <= chunk:
        for offsets in rows.iterate(code.begin, code.end):
            yield offsets, 0, code.size(length)
        return
    chunks, whole = code.argument(dim.ceil_divide(length, chunk)), code.argument(length)
    for row in code.loop((code.end - 1) // chunks + 1, code.begin // chunks):
        start = maximum(code.begin - chunks * row, 0) * chunk
        end = minimum((code.end - chunks * row) * chunk, whole)
        yield rows.offsets(row), start, end - start
