"""The two products of attention for a token or a few, which read keys and values where they lie.

Both take a block of positions at a time, for all the `rows` that share it, so each key and value
comes from memory once. Threads share the blocks, however few heads there are.
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_block_loop, vector_loop
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32
from emery.codegen.expr import Index, fma, minimum
from emery.codegen.pointer import Pointer
from emery.codegen.target import CACHE_LINE, Target
from emery.plan.kernel import Kernel

BLOCK_POSITIONS = 64
_MOST_SUMS = 8
_PREFETCH_BYTES = 8192


class _Prefetcher:
    """Runs ahead of a block's reading, spread over the passes that its rows make."""

    def __init__(
        self, code: KernelBuilder, block: Pointer, block_bytes: Index, passes: Size
    ) -> None:
        self._code, self._passes = code, max(int(dim.bounds(passes)[0]), 1)
        self._address = code.variable(block.address + _PREFETCH_BYTES)
        self._end = block.address + (block_bytes + _PREFETCH_BYTES)

    def after_reading(self, size: int) -> None:
        for _ in range(0, size, self._passes * CACHE_LINE):
            self._code.pointer(minimum(self._address.value, self._end), F32).prefetch()
            self._address.value += CACHE_LINE


@dataclass(frozen=True)
class _DecodeKernel:
    """Operands: the left, with strides along `batch` and `rows`; the cache, with strides along
    `batch` and its `span` positions, each of `size` dense elements; and then the results'."""

    batch: Shape
    rows: Shape
    kv_length: Size
    head_size: int
    a_strides: Shape
    cache_strides: Shape

    def _block_loop(self, code: KernelBuilder, results: list[Shape]) -> StridedLoop:
        """Each block's first position, and the offsets of all operands along the batch."""
        rank, count = len(self.batch), dim.ceil_divide(self.kv_length, BLOCK_POSITIONS)
        space = (*self.batch, count * dim.minimum(dim.product(self.rows), 1))
        strides = [(*each[:rank], 0) for each in (self.a_strides, self.cache_strides, *results)]
        return StridedLoop(code, space, [axis_strides(rank, rank + 1, BLOCK_POSITIONS), *strides])

    def _row_loop(self, code: KernelBuilder, results: list[Shape]) -> StridedLoop:
        axes = slice(len(self.batch), len(self.batch) + len(self.rows))
        return StridedLoop(code, self.rows, [each[axes] for each in (self.a_strides, *results)])

    def _prefetcher(self, code: KernelBuilder, block: Pointer, positions: int) -> _Prefetcher:
        block_bytes = code.size(self.cache_strides[-1] * positions * F32.itemsize)
        return _Prefetcher(code, block, block_bytes, dim.product(self.rows[:-1]))

    def _cycles(self, target: Target) -> Size:
        """Waiting for memory takes about as long as two more rows."""
        return (dim.product(self.rows) + 2) * BLOCK_POSITIONS * (self.head_size // target.lanes + 2)


@dataclass(frozen=True)
class DecodeScores(_DecodeKernel):
    """Each row of queries times each key. The results go through the epilogue."""

    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code, run = KernelBuilder(target, [F32, F32, *self.epilogue.dtypes]), target.lanes
        (queries, keys, *_), pitch = code.operands, code.size(self.cache_strides[-1])
        blocks, span = self._block_loop(code, self.epilogue.strides), code.size(self.kv_length)
        for start, query, key, *outer in blocks.iterate(code.begin, code.end):
            for first in code.loop(code.index(minimum(start + BLOCK_POSITIONS, span)), start, run):
                left = code.index(span - first)
                # Keys past the end repeat the last one, and their scores are never stored.
                places = [
                    keys + (key + (minimum(left - 1, at) + first) * pitch) for at in range(run)
                ]
                stored = Lanes(code, first, run, code.iota(run, I32) < minimum(left, run).to(I32))
                ahead = self._prefetcher(code, places[0], run)
                for row, *inner in self._row_loop(code, self.epilogue.strides).iterate():
                    totals = [code.variable(code.constant(0, F32, run)) for _ in places]
                    for lanes in vector_loop(code, self.head_size):
                        factor = lanes.load(queries + (query + row))
                        for total, place in zip(totals, places, strict=True):
                            total.value = fma(lanes.load(place), factor, total.value)
                        ahead.after_reading(run * run * F32.itemsize)
                    offsets = [a + b for a, b in zip(outer, inner, strict=True)]
                    self.epilogue.store(stored, offsets, horizontal_sums([t.value for t in totals]))
        return code.kernel("scores", blocks.count, self._cycles(target))


@dataclass(frozen=True)
class DecodeValues(_DecodeKernel):
    """Each row of shares times the values, a sum for each block.

    `sums` holds the result's strides along `batch`, `rows` and the blocks.
    """

    output_strides: Shape

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32, F32])
        (shares, values, sums), pitch = code.operands, code.size(self.cache_strides[-1])
        blocks = self._block_loop(code, [self.output_strides])
        unroll = max(min(self.head_size // target.lanes, _MOST_SUMS), 1)
        for first, share, value, outer in blocks.iterate(code.begin, code.end):
            count = code.index(minimum(code.size(self.kv_length) - first, BLOCK_POSITIONS))
            block = values + (value + first * pitch)
            results = sums + (outer + first // BLOCK_POSITIONS * code.size(self.output_strides[-1]))
            ahead = self._prefetcher(code, block, BLOCK_POSITIONS)
            for row, inner in self._row_loop(code, [self.output_strides]).iterate():
                for columns in vector_block_loop(code, self.head_size, unroll=unroll):
                    totals = [code.variable(code.constant(0, F32, c.width)) for c in columns]
                    for at in code.loop(count):
                        weight = shares[share + row + first + at]
                        for total, lanes in zip(totals, columns, strict=True):
                            term = lanes.load(block + at * pitch)
                            total.value = fma(term, weight, total.value)
                        ahead.after_reading(len(columns) * target.lanes * F32.itemsize)
                    for total, lanes in zip(totals, columns, strict=True):
                        lanes.store(results + inner, total.value)
        return code.kernel("weighted_values", blocks.count, self._cycles(target))
