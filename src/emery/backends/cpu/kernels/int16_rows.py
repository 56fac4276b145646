"""Convert rows of A for an i16 multiplier: quantize f32 by blocks, or widen u8.

One subroutine does it, for a step of its own or inside the GEMM that reads the rows.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.block_scales import block_scales, round_scaled
from emery.backends.cpu.kernels.builder import KernelBuilder, Subroutine, SubroutineBuilder
from emery.backends.cpu.kernels.loops import (
    Lanes,
    StridedLoop,
    known_divisor,
    reduce_lanes,
    vector_block_loop,
)
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.backends.cpu.microkernels.weight_formats.block_scaled import BLOCK, ROW_ALIGNMENT
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I16, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

# Rows are converted in groups, so that each has a lane when their scales are computed.
_GROUP = 8


def row_length(source_dtype: np.dtype, k: Size) -> Size:
    """The i16 elements that a converted row of `k` takes, with its padding and any scales."""
    values = dim.ceil_divide(k, 2 * ROW_ALIGNMENT) * (2 * ROW_ALIGNMENT)
    return values + 2 * dim.ceil_divide(k, BLOCK) if source_dtype == F32 else values


def row_cycles(target: Target, k: Size) -> Size:
    return 3 * k // target.lanes + 20


def convert_rows(
    code: KernelBuilder, dtype: np.dtype, k: Size, table: Pointer, count: Index, output: Pointer
) -> None:
    """Emit the conversion of the `count` rows whose addresses are in `table`.

    They are written `row_length` apart, and their new addresses replace those in the table.
    There may be as many as a register tile has.
    """
    assert tuning.MAX_MR <= _GROUP
    is_whole = known_divisor(k) % (2 * code.target.lanes) == 0
    sizes = map(code.argument, (k, row_length(dtype, k)))
    subroutine = _subroutine(code.target, dtype, is_whole)
    code.call_subroutine(subroutine, {}, 0, count, table, output, *sizes)


def convert_spaced_rows(
    code: KernelBuilder, source: Pointer, k: Size, count: Index, output: Pointer
) -> None:
    """Like `convert_rows`, for any number of rows that follow each other in memory."""
    table, length = code.stack_array(I64, _GROUP), code.size(row_length(source.dtype, k))
    for first in code.loop(count, step=_GROUP):
        for row in range(_GROUP):
            table[row] = (source + (first + row) * code.size(k)).address
        rows = minimum(count - first, _GROUP)
        convert_rows(code, source.dtype, k, table, rows, output + first * length)


def quantizing_loop(
    code: KernelBuilder, rows: Pointer, k: Size, output: Pointer
) -> Iterator[tuple[Index, Index]]:
    """Loop over ranges of a producer's units, which are contiguous rows of `k`.

    The caller writes each range, which is then quantized while it is in the L1 cache.
    """
    for first in code.loop(code.end, code.begin, _GROUP):
        stop = minimum(first + _GROUP, code.end)
        yield first, stop
        converted = output + first * code.size(row_length(F32, k))
        convert_spaced_rows(code, rows + first * code.size(k), k, stop - first, converted)


@dataclass(frozen=True)
class ConvertRows:
    """Convert rows of `k` contiguous elements. Operands: the source, and the rows of i16."""

    dtype: np.dtype
    shape: Shape
    k: Size
    source_strides: Shape

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I16])
        source, output = code.operands
        rows = StridedLoop(code, self.shape, [self.source_strides], is_general=True)
        table, length = code.stack_array(I64, _GROUP), row_length(self.dtype, self.k)
        for first in code.loop(code.end, code.begin, _GROUP):
            count = code.variable(0)
            for (offset,) in rows.iterate(first, minimum(first + _GROUP, code.end)):
                table[count.value] = (source + offset).address
                count.value += 1
            converted = output + first * code.argument(length)
            convert_rows(code, self.dtype, self.k, table, count.value, converted)
        return code.kernel("convert_rows", rows.count, row_cycles(target, self.k))


@functools.cache
def _subroutine(target: Target, dtype: np.dtype, is_whole: bool) -> Subroutine:
    """With `is_whole`, K is a multiple of two vectors."""
    code = SubroutineBuilder(target, [])
    table, output = code.pointer_parameter(I64), code.pointer_parameter(I16)
    k, length = code.integer_parameter(), code.integer_parameter()
    if dtype == F32:
        _quantize_rows(code, table, (output, length), k, is_whole)
    for index in code.loop(code.end):
        source, row = code.pointer(table[index], dtype), output + index * length
        for lanes in () if dtype == F32 else _pair_loop(code, 0, k, is_whole):
            (row + lanes.start).store(lanes.load(source).to(I16))
        table[index] = row.address
    return code.subroutine("quantize_rows" if dtype == F32 else "widen_rows")


def _pair_loop(code: KernelBuilder, first: Index, count: Index, is_whole: bool) -> Iterator[Lanes]:
    """Loop over two vectors of f32 at a time, which make one of i16."""
    width = 2 * code.target.lanes
    for (lanes,) in vector_block_loop(code, count, first, 1, width, width if is_whole else 1):
        yield lanes


def _quantize_rows(
    code: KernelBuilder, table: Pointer, output: tuple[Pointer, Expr], k: Expr, is_whole: bool
) -> None:
    """`output` is the first row and the distance to the next."""
    partial_sums = code.stack_array(F32, _GROUP * _GROUP)
    factors, scales, inverses = (code.stack_array(F32, _GROUP) for _ in range(3))
    for lane in range(_GROUP):  # Those of missing rows stay as they are.
        (partial_sums + lane * _GROUP).store(code.constant(1, F32, _GROUP))

    def measure(first: Index, count: Index, factor: Expr | None) -> tuple[Expr, Expr]:
        if factor is not None:
            factors.store(factor)
        for row in code.loop(code.end):
            source = code.pointer(table[row], F32)
            sums = code.variable(code.constant(0, F32, 2 * code.target.lanes))
            for lanes in _pair_loop(code, first, count, is_whole):
                x = lanes.load(source) if factor is None else lanes.load(source) * factors[row]
                sums.value = fma(x, x, sums.value)
            (partial_sums + row * _GROUP).store(reduce_lanes(sums.value, operator.add, _GROUP))
        square = [(partial_sums + row * _GROUP).load(_GROUP) for row in range(_GROUP)]
        return horizontal_sums(square), horizontal_sums(square, maximum)

    first_row, row_stride = output
    for first in code.loop(k, step=BLOCK):
        count = minimum(k - first, BLOCK)
        scale, inverse = block_scales(functools.partial(measure, first, count))
        scales.store(scale)
        inverses.store(inverse)
        first_values = first_row + 2 * (first // BLOCK)  # Past the scales of earlier blocks.
        end = first + count + (2 * ROW_ALIGNMENT - 1) & -2 * ROW_ALIGNMENT
        for row in code.loop(code.end):
            source, values = code.pointer(table[row], F32), first_values + row * row_stride
            (values + end).to(F32)[0] = scales[row]
            factor = inverses[row]
            for lanes in _pair_loop(code, first, count, is_whole):
                (values + lanes.start).store(round_scaled(lanes.load(source), factor).to(I16))
