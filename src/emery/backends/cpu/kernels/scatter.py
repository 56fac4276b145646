"""The scatter kernel, which replaces elements of a table or combines updates with them."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.gather import IndexedTable, vector_width
from emery.backends.cpu.kernels.loops import StridedLoop, known_divisor, vector_block_loop
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, coalesce

# Each chunk is another pass over the indices and the rows, so there are this few if possible.
SCATTER_CHUNKS = 4

_REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "mul": operator.mul,
    "max": nan_propagating_max,
    "min": nan_propagating_min,
}


@dataclass(frozen=True)
class Scatter:
    """Write a table by indices. Operands: the table's, the updates', and any factors of those.

    Two updates can reach one element only if they differ just on the axes where the table's stride
    is 0. One unit loops over those in order, so the result never depends on the threads.

        for the other outer axes, chunk of the row:        # one unit
            for the axes where the table's stride is 0:
                for vector of the chunk:
                    table[indices, vector] = reduction(table[indices, vector], updates[vector])
    """

    shape: Shape
    table: IndexedTable
    updates: IndexedTable  # They may be selected by indices too.
    reduction: str
    factors: tuple[Access, ...] = ()

    def generate(self, target: Target) -> Kernel:
        accesses = [*self.table.accesses, *self.updates.accesses, *self.factors]
        code = KernelBuilder(target, [access.dtype for access in accesses])
        shape, strides = coalesce(self.shape, [access.strides for access in accesses])
        if strides[0][-1] == 0:  # Each row is then a single element.
            shape, strides = (*shape, 1), [(*operand, 0) for operand in strides]
        is_ordered = [stride == 0 for stride in strides[0][:-1]]
        ordered = _loop_over(code, shape, strides, is_ordered)
        independent = _loop_over(code, shape, strides, [not flag for flag in is_ordered])
        length, chunk = shape[-1], _chunk_length(shape[-1], accesses[0].dtype.itemsize)
        inner_strides = [operand[-1] for operand in strides]
        has_vectors = all(stride == 0 for stride in inner_strides[1 : len(self.table.accesses)])
        width = vector_width(target, length) if has_vectors else 1
        multiple = math.gcd(known_divisor(length), known_divisor(chunk))
        for outer, start, count in _row_parts(code, independent, length, chunk):
            for inner in ordered.iterate():
                starts = map(operator.add, code.operands, map(operator.add, outer, inner))
                rows = iter(zip(starts, inner_strides, strict=True))
                table, updates = self.table.row(code, rows), self.updates.row(code, rows)
                factors = list(rows)
                for (lanes,) in vector_block_loop(code, count, start, 1, width, multiple):
                    values = updates.load(lanes)
                    for factor, stride in factors:
                        values *= lanes.load(factor, stride)
                    row = table.selected(lanes)
                    if self.reduction != "none":
                        values = _REDUCTIONS[self.reduction](lanes.load(row, table.stride), values)
                    lanes.store(row, values, table.stride)
        cycles = ordered.count * (3 * (dim.minimum(length, chunk) // width) + 4)
        return code.kernel("scatter", independent.count * dim.ceil_divide(length, chunk), cycles)


def _chunk_length(length: Size, itemsize: int) -> Size:
    least, most = (size // itemsize for size in tuning.SCATTER_CHUNK_BYTES)
    wanted = dim.maximum(dim.ceil_divide(length, least * SCATTER_CHUNKS), 1)
    return least * dim.minimum(wanted, most // least)


def _loop_over(
    code: KernelBuilder, shape: Shape, strides: Sequence[Shape], is_included: Sequence[bool]
) -> StridedLoop:
    """A loop over some of a shape's axes."""
    sizes, *kept = (tuple(itertools.compress(items, is_included)) for items in (shape, *strides))
    return StridedLoop(code, sizes, kept, is_general=True)


def _row_parts(
    code: KernelBuilder, rows: StridedLoop, length: Size, chunk: Size
) -> Iterator[tuple[list[Index], Index, Index]]:
    """Loop over the rows in this call's units, giving the start and length of its part of each."""
    if dim.always_at_most(length, chunk):
        for offsets in rows.iterate(code.begin, code.end):
            yield offsets, 0, code.size(length)
        return
    chunks, step, whole = map(code.argument, (dim.ceil_divide(length, chunk), chunk, length))
    for row in code.loop((code.end - 1) // chunks + 1, code.begin // chunks):
        start = maximum(code.begin - chunks * row, 0) * step
        end = minimum((code.end - chunks * row) * step, whole)
        yield rows.offsets(row), start, end - start
