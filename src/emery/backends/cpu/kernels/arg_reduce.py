"""ArgMax and ArgMin. As in NumPy, a NaN wins in both.

Along a contiguous axis, a row is read twice:

    for row:                                    # one unit
        extreme = reduce the row in vectors
        search the row for the extreme

Threads share a long row in chunks. A first step finds the extreme of each, and then only the
winning chunk is searched. For short rows, or any other axis, vectors run along the kept axes:

    for block of output vectors:                # one unit
        for position along the axis:
            where source[position, block] beats best: best, index = source[...], position
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.columns import column_loop
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    RowLoop,
    RowReducer,
    StridedLoop,
    axis_strides,
    vector_loop,
)
from emery.backends.cpu.kernels.resize import InterpolatedRow, Interpolation
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import I32, I64, highest, lowest
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum, select
from emery.codegen.masks import first_lane, last_lane, mask_bits
from emery.codegen.pointer import Pointer, Variable
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


class Criterion(NamedTuple):
    """Which element wins.

    With `skips_softmax`, the source is the input of a Softmax that was dropped. Where that would
    have given a row of NaN, all elements tie.
    """

    is_min: bool = False
    selects_last: bool = False
    skips_softmax: bool = False

    def worst(self, dtype: np.dtype) -> float:
        return highest(dtype) if self.is_min else lowest(dtype)

    def beats(self, new: Expr, best: Expr) -> Expr:
        """Whether an element replaces the best of those before it."""
        greater, lesser = (best, new) if self.is_min else (new, best)
        if self.selects_last:
            return (greater >= lesser) | new.ne(new) if new.is_float else greater >= lesser
        return ~(greater <= lesser) & best.eq(best) if new.is_float else greater > lesser

    def combine(self, best: Expr, new: Expr) -> Expr:
        return nan_propagating_min(best, new) if self.is_min else nan_propagating_max(best, new)

    def extreme(self, code: KernelBuilder, row: Pointer, length: Index) -> Expr:
        """The winning value of a contiguous row."""
        reducer = RowReducer(code.constant(self.worst(row.dtype), row.dtype), self.combine)
        return reducer.add_row(code, length, lambda lanes: lanes.load(row)).result()

    def search(self, code: KernelBuilder, row: Pointer, length: Index, extreme: Expr) -> Expr:
        """The position of a row's winning value. It takes no branch that depends on the data."""
        found = code.variable(0 if self.selects_last else maximum(length - 1, 0))
        for lanes in vector_loop(code, length):
            values = lanes.load(row)
            hits = values.eq(extreme) | values.ne(values) if values.is_float else values.eq(extreme)
            bits = mask_bits(lanes.fill_masked(hits, 0))
            if self.selects_last:
                found.value = select(bits.eq(0), found.value, last_lane(bits) + lanes.start)
            else:
                first = minimum(first_lane(bits) + lanes.start, found.value)
                found.value = select(bits.eq(0), found.value, first)
        return found.value

    def update(self, best: Variable, index: Variable, new: Expr, position: Index) -> None:
        """Let the elements at a position compete with the best of those before them."""
        wins = self.beats(new, best.value)
        # The next iteration would wait longer for a selection by `wins`.
        best.value = self.combine(best.value, new)
        index.value = select(wins, new.code.index(position).to(index.value.dtype), index.value)

    def result(self, index: Expr, extreme: Expr, length: Index) -> Expr:
        """The index to store, given the winner's index and value."""
        if self.skips_softmax:
            tied = index.code.index(length - 1 if self.selects_last else 0).to(index.dtype)
            index = select(intrinsic("fabs", extreme) < np.inf, index, tied)
        return index.to(I64)


@dataclass(frozen=True)
class ChunkExtremes:
    """The winning value in each chunk of each row. Operands: the source, and those values."""

    criterion: Criterion
    kept: Shape
    length: Size
    source: Access

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.source.dtype] * 2)
        source, extremes = code.operands
        space = (*self.kept, dim.ceil_divide(self.length, tuning.ARG_REDUCE_CHUNK))
        starts = axis_strides(len(self.kept), len(space), tuning.ARG_REDUCE_CHUNK)
        chunks = StridedLoop(code, space, [(*self.source.strides, 0), starts], is_general=True)
        unit = code.variable(code.begin)
        for row, start in chunks.iterate(code.begin, code.end):
            count = minimum(code.argument(self.length) - start, tuning.ARG_REDUCE_CHUNK)
            extremes[unit.value] = self.criterion.extreme(code, source + row + start, count)
            unit.value += 1
        cycles = dim.minimum(self.length, tuning.ARG_REDUCE_CHUNK) // 4 + 20
        return code.kernel("chunk_extremes", chunks.count, cycles)


@dataclass(frozen=True)
class ArgReduceRows:
    """Reduce a contiguous axis. Operands: the source, any `ChunkExtremes`, and the epilogue's.

    The strides are along the kept axes. The extremes are not read for a row of one chunk.
    """

    criterion: Criterion
    kept: Shape
    length: Size
    source: Access
    chunks: Access | None
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        inputs = [self.source, self.chunks] if self.chunks else [self.source]
        accesses, criterion = [*inputs, *self.epilogue.accesses], self.criterion
        code = KernelBuilder(target, [access.dtype for access in accesses])
        epilogue = self.epilogue.bind(code.operands[len(inputs) :])
        rows = StridedLoop(code, self.kept, [access.strides for access in accesses])
        length = code.size(self.length)
        for offsets in rows.iterate(code.begin, code.end):
            row = code.operands[0] + offsets[0]
            first, count = row, length
            if self.chunks:
                chunks = code.argument(dim.ceil_divide(self.length, tuning.ARG_REDUCE_CHUNK))
                extremes = code.operands[1] + offsets[1]
                first = code.pointer(select(chunks > 1, extremes.address, row.address), row.dtype)
                count = select(chunks > 1, chunks, length)
            extreme = criterion.extreme(code, first, count)
            index = code.variable(criterion.search(code, first, count, extreme))
            for _ in code.folded_if(bool(self.chunks) and chunks > 1):
                start = index.value * tuning.ARG_REDUCE_CHUNK
                count = minimum(length - start, tuning.ARG_REDUCE_CHUNK)
                index.value = criterion.search(code, row + start, count, extreme) + start
            result = criterion.result(index.value, extreme, length)
            outputs = offsets[len(inputs) :]
            epilogue.store(Lanes(code, 0, 1), outputs, result, [0] * len(outputs))
        cycles = dim.minimum(self.length, tuning.ARG_REDUCE_CHUNK) // 4 + 20
        return code.kernel("arg_reduce_rows", rows.count, cycles)


@dataclass(frozen=True)
class ArgReduceColumns:
    """Reduce an axis of any stride. Operands: the source's, and the epilogue's.

    The accesses are along the kept axes.
    """

    criterion: Criterion
    kept: Shape
    length: Size
    stride: Size
    source: Interpolation
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        accesses = [*self.source.accesses, *self.epilogue.accesses]
        code = KernelBuilder(target, [access.dtype for access in accesses])
        criterion, dtype, inputs = self.criterion, self.source.dtype, len(self.source.accesses)
        epilogue = self.epilogue.bind(code.operands[inputs:])
        index_type = I32 if dim.always_at_most(self.length, 2**31 - 1) else I64
        transposes = self.stride == 1 and inputs == 1
        unroll = 1 if transposes else tuning.VECTOR_UNROLL * target.registers // 32
        strides = [access.strides for access in accesses]
        rows = RowLoop(code, self.kept, strides, chunk=tuning.VECTOR_UNROLL * target.lanes)
        length, stride = code.argument(self.length), code.argument(self.stride)
        for offsets, block in rows.iterate(unroll):
            starts = map(operator.add, code.operands[:inputs], offsets)
            operands = list(zip(starts, rows.inner_strides, strict=False))
            worst, width = criterion.worst(dtype), block[0].width
            bests = [code.variable(code.constant(worst, dtype, width)) for _ in block]
            indices = [code.variable(code.constant(0, index_type, width)) for _ in block]
            if transposes:
                for position, column in column_loop(block[0], *operands[0], self.length):
                    criterion.update(bests[0], indices[0], column, position)
            else:
                row = InterpolatedRow(code, self.source, operands)
                for position in code.loop(length):
                    for lanes, best, index in zip(block, bests, indices, strict=True):
                        criterion.update(best, index, row.load(lanes, position * stride), position)
            for lanes, best, index in zip(block, bests, indices, strict=True):
                result = criterion.result(index.value, best.value, length)
                epilogue.store(lanes, offsets[inputs:], result, rows.inner_strides[inputs:])
        cycles = self.length * (inputs + 2) * tuning.VECTOR_UNROLL + 20
        return code.kernel("arg_reduce_columns", rows.units, cycles)


@dataclass(frozen=True)
class MarkWinners:
    """Store a 1 at each index along an axis. Operands: the indices, and the output."""

    kept: Shape
    length: Size
    stride: Size
    indices: Access
    output: Access

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, self.output.dtype])
        indices, output = code.operands
        rows = StridedLoop(code, self.kept, [self.indices.strides, self.output.strides], True)
        for index, row in rows.iterate(code.begin, code.end):
            output[indices[index] * code.argument(self.stride) + row] = 1
        return code.kernel("mark_winners", rows.count * dim.minimum(self.length, 1), 4)
