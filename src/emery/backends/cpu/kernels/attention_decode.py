"""The two GEMV-like kernels of decode attention, which read the KV cache in place.

Both take one block of positions at a time for all the query rows that share it (several heads, with
GQA), so each key and value comes from memory once. Threads share the blocks, however few heads
there are.

    scores: for batch, block:                   # one unit
                for vector of positions in block:
                    for row:
                        scores[row, positions] = epilogue(keys[positions] @ query[row])

    values: for batch, block:                   # one unit
                for row:
                    for group of vectors along the head size:
                        for position in block:
                            accumulators += probabilities[row, position] * values[position, group]
                        partial_sums[row, block, group] = accumulators
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    StridedLoop,
    axis_strides,
    vector_block_loop,
    vector_loop,
)
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32
from emery.base.target import CACHE_LINE, Target
from emery.codegen.expr import Index, fma, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


class _Prefetcher:
    """Prefetches ahead of a block, spread over the passes that its rows make through it."""

    def __init__(
        self, code: KernelBuilder, block: Pointer, block_bytes: Index, passes: Size
    ) -> None:
        self._code, self._passes = code, max(int(dim.bounds(passes)[0]), 1)
        self._address = code.variable(block.address + tuning.DECODE_PREFETCH_BYTES)
        self._end = block.address + (block_bytes + tuning.DECODE_PREFETCH_BYTES)

    def after_reading(self, size: int) -> None:
        """Emit the prefetches that are due after one pass has read `size` bytes."""
        for _ in range(0, size, self._passes * CACHE_LINE):
            self._code.pointer(minimum(self._address.value, self._end), F32).prefetch()
            self._address.value += CACHE_LINE


@dataclass(frozen=True)
class _DecodeKernel:
    """What the two decode kernels share. Their operands are A, the KV cache, and outputs.

    A is the queries or the probabilities, and `a_strides` are along `batch` and `rows`.
    `cache_strides` are along `batch` and the `kv_length` positions, each of which is `head_size`
    contiguous elements.
    """

    batch: Shape
    rows: Shape
    kv_length: Size
    head_size: int
    a_strides: Shape
    cache_strides: Shape

    def _block_loop(self, code: KernelBuilder, output_strides: list[Shape]) -> StridedLoop:
        """A loop that gives each block's first position, and each operand's batch offset."""
        rank, block_length = len(self.batch), tuning.DECODE_BLOCK_POSITIONS
        count = dim.ceil_divide(self.kv_length, block_length)
        # Without rows there are no units, as when the prefill path has all the queries.
        space = (*self.batch, count * dim.minimum(dim.product(self.rows), 1))
        strides = [
            (*operand[:rank], 0)
            for operand in (self.a_strides, self.cache_strides, *output_strides)
        ]
        return StridedLoop(code, space, [axis_strides(rank, rank + 1, block_length), *strides])

    def _row_loop(self, code: KernelBuilder, output_strides: list[Shape]) -> StridedLoop:
        """A loop that gives each row's offset in A and in the outputs."""
        axes = slice(len(self.batch), len(self.batch) + len(self.rows))
        return StridedLoop(
            code, self.rows, [operand[axes] for operand in (self.a_strides, *output_strides)]
        )

    def _prefetcher(self, code: KernelBuilder, block: Pointer, positions: int) -> _Prefetcher:
        block_bytes = code.size(self.cache_strides[-1] * positions * F32.itemsize)
        return _Prefetcher(code, block, block_bytes, dim.product(self.rows[:-1]))

    def _cycles(self, target: Target) -> Size:
        """The cost of one block. Waiting for memory takes about as long as two more rows."""
        return (
            (dim.product(self.rows) + 2)
            * tuning.DECODE_BLOCK_POSITIONS
            * (self.head_size // target.lanes + 2)
        )


@dataclass(frozen=True)
class DecodeScores(_DecodeKernel):
    """Queries times keys. Operands: the queries, the keys, and the epilogue's."""

    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32, *self.epilogue.dtypes])
        width = target.lanes
        queries, keys, *epilogue_operands = code.operands
        epilogue = self.epilogue.bind(epilogue_operands)
        key_stride = code.size(self.cache_strides[-1])
        blocks = self._block_loop(code, self.epilogue.strides)
        length = code.size(self.kv_length)
        for start, query_offset, key_offset, *outer in blocks.iterate(code.begin, code.end):
            stop = code.index(minimum(start + tuning.DECODE_BLOCK_POSITIONS, length))
            for first in code.loop(stop, start, width):
                remaining = code.index(length - first)
                # Keys past the end repeat the last one, and their scores are never stored.
                key_rows = [
                    keys + (key_offset + (minimum(remaining - 1, lane) + first) * key_stride)
                    for lane in range(width)
                ]
                mask = code.iota(width, I32) < minimum(remaining, width).to(I32)
                positions = Lanes(code, first, width, mask)
                prefetcher = self._prefetcher(code, key_rows[0], width)
                for row, *inner in self._row_loop(code, self.epilogue.strides).iterate():
                    totals = [code.variable(code.constant(0, F32, width)) for _ in key_rows]
                    for lanes in vector_loop(code, self.head_size):
                        q = lanes.load(queries + (query_offset + row))
                        for total, key_row in zip(totals, key_rows, strict=True):
                            total.value = fma(lanes.load(key_row), q, total.value)
                        prefetcher.after_reading(width * width * F32.itemsize)
                    offsets = [a + b for a, b in zip(outer, inner, strict=True)]
                    epilogue.store(positions, offsets, horizontal_sums([t.value for t in totals]))
        return code.kernel("decode_scores", blocks.count, self._cycles(target))


@dataclass(frozen=True)
class DecodeValues(_DecodeKernel):
    """Attention probabilities times values, as one partial sum for each block.

    Operands: the probabilities, the values, and the partial sums, whose `output_strides` are along
    `batch`, `rows` and the blocks.
    """

    output_strides: Shape

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32, F32])
        probabilities, values, partial_sums = code.operands
        value_stride = code.size(self.cache_strides[-1])
        block_length = tuning.DECODE_BLOCK_POSITIONS
        blocks = self._block_loop(code, [self.output_strides])
        unroll = max(min(self.head_size // target.lanes, tuning.MAX_DECODE_ACCUMULATORS), 1)
        for first, a_offset, value_offset, outer in blocks.iterate(code.begin, code.end):
            count = code.index(minimum(code.size(self.kv_length) - first, block_length))
            block = values + (value_offset + first * value_stride)
            output = partial_sums + (
                outer + first // block_length * code.size(self.output_strides[-1])
            )
            prefetcher = self._prefetcher(code, block, block_length)
            for row, inner in self._row_loop(code, [self.output_strides]).iterate():
                for columns in vector_block_loop(code, self.head_size, unroll=unroll):
                    totals = [code.variable(code.constant(0, F32, c.width)) for c in columns]
                    for position in code.loop(count):
                        weight = probabilities[a_offset + row + first + position]
                        for total, lanes in zip(totals, columns, strict=True):
                            term = lanes.load(block + position * value_stride)
                            total.value = fma(term, weight, total.value)
                        prefetcher.after_reading(len(columns) * target.lanes * F32.itemsize)
                    for total, lanes in zip(totals, columns, strict=True):
                        lanes.store(output + inner, total.value)
        return code.kernel("decode_values", blocks.count, self._cycles(target))
