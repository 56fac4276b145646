"""The reduction of segments of a table's rows, as in an EmbeddingBag.

for segment:                                    # one unit
    for block of columns:                       # as many vectors as stay in registers
        for position from start to end:
            prefetch table[indices[position + distance], block]
            totals = combine(totals, table[indices[position], block] * weights[position])
        output[segment, block] = epilogue(totals)
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, vector_block_loop
from emery.backends.cpu.kernels.reduce import REDUCERS
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I32, I64
from emery.base.target import CACHE_LINE, Target
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import Access

# A longer sum is made in chunks, for accuracy.
_CHUNK_TERMS = 256


@dataclass(frozen=True)
class SegmentReduce:
    """Operands: the table, the starts and ends, any indices, weights and mask, and the epilogue's.

    `length` is the number of positions. The table's rows and the vectors are contiguous.
    """

    kind: str
    clamps: bool
    count: Size
    length: Size
    table: Access
    table_shape: tuple[Size, Size]
    index_dtype: np.dtype | None
    weight_count: Size | None
    has_mask: bool
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        dtype, width = self.table.dtype, self.table_shape[1]
        optional = [
            self.index_dtype,
            None if self.weight_count is None else dtype,
            BOOL if self.has_mask else None,
        ]
        present = [item for item in optional if item is not None]
        code = KernelBuilder(target, [dtype, I64, I64, *present, *self.epilogue.dtypes])
        table, starts, ends, *others = code.operands
        indices, weights, mask = (None if item is None else others.pop(0) for item in optional)
        epilogue, length = self.epilogue.bind(others), code.argument(self.length)
        for segment in code.loop(code.end, code.begin):
            start, end = self._bounds(code, starts[segment], ends[segment], length)
            if weights and self.weight_count is not None and self.weight_count != self.length:
                available = code.argument(self.weight_count)
                first, last = self._bounds(code, starts[segment], ends[segment], available)
                counts, message = (
                    (end - start, last - first),
                    "a segment has {} rows, but {} weights",
                )
                code.fail_if(counts[0].ne(counts[1]), message, *counts)
                weights += first - start
            offsets = [segment * code.argument(row) for row, _ in self.epilogue.strides]
            for block in _column_blocks(code, width, dtype):
                totals = self._reduce(block, start, end, length, table, indices, weights, mask)
                for lanes, total in zip(block, totals, strict=True):
                    epilogue.store(lanes, offsets, total)
        rows = dim.floor_divide(self.length, dim.maximum(self.count, 1))
        cycles = (rows + 2) * (dim.ceil_divide(width, target.lanes) * 4 + 4)
        return code.kernel("segment_reduce", self.count, cycles)

    def _bounds(self, code: KernelBuilder, start: Expr, end: Expr, length: Expr) -> list[Expr]:
        """Clamp or check a segment's bounds. The end is not before the start."""
        if self.clamps:
            start, end = (minimum(maximum(_wrap(x, length), 0), length) for x in (start, end))
        else:
            with code.if_(start < end):
                code.checked_index(start, length)
                code.checked_index(minimum(end - 1, length), length)
        return [start, maximum(end, start)]

    def _reduce(
        self,
        block: Sequence[Lanes],
        start: Expr,
        end: Expr,
        length: Expr,
        table: Pointer,
        indices: Pointer | None,
        weights: Pointer | None,
        mask: Pointer | None,
    ) -> list[Expr]:
        """Reduce one block of columns of one segment."""
        code, dtype = block[0].code, self.table.dtype
        identity, combine = REDUCERS[self.kind]
        initial = code.constant(identity(dtype), dtype, block[0].width)
        height, stride = code.argument(self.table_shape[0]), code.argument(self.table.strides[0])
        totals, terms = [code.variable(initial) for _ in block], code.variable(0)
        is_chunked = combine is operator.add and initial.is_float
        for first in code.loop(end, start, _CHUNK_TERMS) if is_chunked else [start]:
            partials = [code.variable(initial) for _ in block] if is_chunked else totals
            last = minimum(end, first + _CHUNK_TERMS) if is_chunked else end
            for given in code.loop(last, first):
                position = given if self.clamps else _wrap(code.index(given), length)
                if indices:
                    ahead = indices[minimum(position + tuning.SEGMENT_PREFETCH_ROWS, length - 1)]
                    _prefetch(table + ahead.to(I64) * stride, block)
                for _ in code.folded_if(mask[position] if mask else True):
                    number = code.checked_index(indices[position], height) if indices else position
                    row, weight = table + number * stride, weights[position] if weights else None
                    for partial, lanes in zip(partials, block, strict=True):
                        term = lanes.load(row) if weight is None else lanes.load(row) * weight
                        partial.value = combine(partial.value, term)
                    terms.value += 1
            for total, partial in zip(totals, partials, strict=True) if is_chunked else ():
                total.value += partial.value
        if self.kind == "ReduceMean":
            count = select(terms.value > 0, terms.value, 1).to(dtype)
            return [total.value / count for total in totals]
        return [total.value for total in totals]


def _wrap(position: Expr, length: Expr) -> Expr:
    return select(position < 0, position + length, position)


def _prefetch(row: Pointer, block: Sequence[Lanes]) -> None:
    """Prefetch a block's cache lines. It may start in the middle of one."""
    first, count = row + block[0].start, len(block) * block[0].width
    for offset in dict.fromkeys([*range(0, count, CACHE_LINE // row.dtype.itemsize), count - 1]):
        (first + offset).prefetch()


def _column_blocks(code: KernelBuilder, columns: Size, dtype: np.dtype) -> Iterator[list[Lanes]]:
    """Loop over a row in blocks of vectors. For a constant length, what is left is one block."""
    width = 1 if columns == 1 else code.target.lanes * I32.itemsize // dtype.itemsize
    if not isinstance(columns, int):
        yield from vector_block_loop(code, code.size(columns), 0, tuning.VECTOR_UNROLL, width)
        return

    def block(start: Index, count: int) -> list[Lanes]:
        tail = code.iota(width, I32) < count % width
        return [
            Lanes(code, start + offset, width, tail if offset + width > count else None)
            for offset in range(0, count, width)
        ]

    span = tuning.SEGMENT_BLOCK_VECTORS * width
    for start in code.loop(columns // span * span, 0, span):
        yield block(start, span)
    if left := columns % span:
        yield block(columns - left, left)
