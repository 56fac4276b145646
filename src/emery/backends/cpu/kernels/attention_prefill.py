"""The kernel of prefill attention in f32, with a query in each lane of a vector.

It computes the transposes, Sᵀ = K Qᵀ and Oᵀ = Vᵀ Pᵀ. So the keys and values are the operands that
are broadcast, one register tile suits any head size, and the softmax needs no reduction across
lanes. The products prefetch the output, and the next unit's operands.

    for batch, block of queries:                # one unit
        copy the keys and values, unless the previous unit had the same
        transpose the queries
        for block of keys:
            for panel of queries:               # as wide as a register tile
                scores = score_epilogue(keys @ queries)
                maxima = max(maxima, scores)
        for block of keys:
            for panel of queries:
                scores = exp(scores - maxima)
                sums += scores
                totals += valuesᵀ @ scores
        output = output_epilogue(totalsᵀ / sums)

A formula that follows the softmax needs the probabilities themselves. The exponentials and their
sums then get a pass of their own, and the division moves to before the second product.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import BoundFormula, Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    StridedLoop,
    axis_strides,
    vector_block_loop,
    vector_loop,
)
from emery.backends.cpu.kernels.packing import pack_panel
from emery.backends.cpu.kernels.prefetch_queue import PrefetchQueue, queue_bytes
from emery.backends.cpu.kernels.shuffles import transpose_vectors
from emery.backends.cpu.microkernels.multipliers import F32_FMA
from emery.backends.cpu.microkernels.protocols import Multiplier
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.codegen.pointer import Pointer, Variable
from emery.codegen.vector_math import softmax_exp
from emery.plan.kernel import Kernel

QUERIES, KEYS = tuning.PREFILL_BLOCK_QUERIES, tuning.PREFILL_BLOCK_KEYS


@dataclass(frozen=True)
class PrefillAttention:
    """Attention for `length` queries. Operands: queries, keys, values, and each formula's in turn.

    The strides of the first three are along `batch`, the positions and the head. The score epilogue
    and `post_softmax` take a score as their `Leaf.RESULT`, and have no operand to store to.
    """

    batch: Shape
    length: Size
    kv_length: Size
    key_size: int
    value_size: int
    query_strides: Shape
    key_strides: Shape
    value_strides: Shape
    score_epilogue: Formula
    post_softmax: Formula | None
    output_epilogue: Formula
    threads: Size

    def unit_queries(self, lanes: int) -> Size:
        """A block of queries, or fewer vectors of them if threads would otherwise lack work."""
        vectors = dim.product((*self.batch, dim.ceil_divide(self.length, lanes)))
        share = vectors // (tuning.PREFILL_UNITS_PER_THREAD * self.threads)
        return dim.minimum(dim.maximum(share, 1) * lanes, QUERIES)

    def generate(self, target: Target) -> Kernel:
        return PrefillGenerator(self, target).generate()


class Panel(NamedTuple):
    """The queries of a register tile: `vectors` vectors of them, from `first` in their block."""

    first: Index
    vectors: int
    max_rows: int


class KeyBlock(NamedTuple):
    """Consecutive keys, and the scores of all the unit's queries for them."""

    first: Index
    length: Expr
    scores: Pointer


class _Epilogue(NamedTuple):
    """A formula, and where the current batch starts in each of its operands."""

    formula: BoundFormula
    offsets: Sequence[Index]


class PrefillGenerator:
    """Emits the kernel. A matrix with a column for each query is laid out [vector][row][lane]."""

    multiplier: Multiplier = F32_FMA

    def __init__(self, spec: PrefillAttention, target: Target) -> None:
        self.spec, self.width = spec, target.lanes
        formulas = filter(None, (spec.score_epilogue, spec.post_softmax, spec.output_epilogue))
        self.formulas = list(formulas)
        dtypes = [dtype for formula in self.formulas for dtype in formula.dtypes]
        self.code = code = KernelBuilder(target, [F32, F32, F32, *dtypes])
        self.total_rows = dim.ceil_divide(spec.value_size, self.width) * self.width
        padded_length = dim.ceil_divide(spec.kv_length, KEYS) * KEYS
        rows = (1, 1, spec.key_size, self.total_rows, padded_length)
        sizes = [count * QUERIES for count in rows]
        sizes += [padded_length * spec.key_size, padded_length * spec.value_size]
        *starts, end = itertools.accumulate(sizes, initial=0)
        self.prefetches = PrefetchQueue(code, code.scratch + code.size(end))
        self.key_bytes, self.value_bytes = (
            spec.key_size * F32.itemsize,
            spec.value_size * F32.itemsize,
        )
        self.output_bytes = spec.value_size * dtypes[-1].itemsize
        self.scratch_bytes = end * F32.itemsize + queue_bytes(
            (QUERIES, self.output_bytes),
            (QUERIES + spec.kv_length, self.key_bytes),
            (spec.kv_length, self.value_bytes),
        )
        self.maxima, self.sums, self.queries, self.totals, self.scores, self.keys, self.values = (
            code.scratch + code.size(start) for start in starts
        )
        self.copied = code.variable(0), code.variable(0)  # The sources of the keys and the values.

    def generate(self) -> Kernel:
        spec, code, rank = self.spec, self.code, len(self.spec.batch)
        strides = [spec.query_strides, spec.key_strides, spec.value_strides]
        strides += (operand for formula in self.formulas for operand in formula.strides)
        queries = spec.unit_queries(self.width)
        units = StridedLoop(
            code,
            (*spec.batch, dim.ceil_divide(spec.length, queries)),
            [axis_strides(rank, rank + 1, queries), *((*row[:rank], 0) for row in strides)],
        )
        for unit in code.loop(code.end, code.begin):
            self.first_query, *offsets = units.offsets(unit)
            remaining = code.size(spec.length) - self.first_query
            self.query_count = code.index(minimum(remaining, code.size(queries)))
            following = minimum(unit + 1, code.size(units.count) - 1)
            self._plan_prefetches(offsets, *units.offsets(following))
            self._emit_unit(offsets)
        formula_cycles = sum(formula.cycles for formula in self.formulas[:-1])
        score_cycles = (spec.key_size + spec.value_size) // 2 + formula_cycles + 8
        vectors = dim.ceil_divide(dim.minimum(spec.length, queries), self.width)
        cycles = vectors * (spec.kv_length * score_cycles + 4 * (spec.key_size + spec.value_size))
        return code.kernel("attention", units.count, cycles, self.scratch_bytes)

    def _plan_prefetches(self, offsets: list[Index], next_query: Index, *upcoming: Index) -> None:
        """Queue this unit's output, and what the next one copies."""
        spec, code, queue = self.spec, self.code, self.prefetches
        queries, keys, values, *_, output = code.operands
        queue.clear()
        for matrix, query, stride, row_bytes in (
            (
                output + offsets[-1],
                self.first_query,
                spec.output_epilogue.strides[-1][-2],
                self.output_bytes,
            ),
            (queries + upcoming[0], next_query, spec.query_strides[-2], self.key_bytes),
        ):
            rows = minimum(code.size(spec.length) - query, code.size(spec.unit_queries(self.width)))
            queue.add(matrix + query * code.size(stride), stride, rows, row_bytes)
        for matrix, index, stride, row_bytes in (
            (keys, 1, spec.key_strides[-2], self.key_bytes),
            (values, 2, spec.value_strides[-2], self.value_bytes),
        ):
            with code.if_(code.index(upcoming[index]).ne(offsets[index])):
                queue.add(matrix + upcoming[index], stride, code.size(spec.kv_length), row_bytes)

    def _emit_unit(self, offsets: list[Index]) -> None:
        operands, remaining = iter(self.code.operands), iter(offsets)
        queries, keys, values = (next(operands) + next(remaining) for _ in range(3))
        score_epilogue, *post_softmax, output_epilogue = (
            _Epilogue(
                formula.bind([next(operands) for _ in formula.accesses]),
                [next(remaining) for _ in formula.accesses],
            )
            for formula in self.formulas
        )
        spec = self.spec
        for _ in self._copy(keys, spec.key_strides, spec.key_size, self.keys, self.copied[0]):
            self._prepare_keys()
        for _ in self._copy(
            values, spec.value_strides, spec.value_size, self.values, self.copied[1]
        ):
            self._prepare_values()
        self._start(queries)
        for block, panel in self._blocks():
            self._multiply_keys(block, panel)
            self._find_maxima(score_epilogue, block, panel)
        for block, panel in self._blocks() if post_softmax else ():
            self._exponentiate(block, panel)
        for block, panel in self._blocks():
            if post_softmax:
                self._normalize(post_softmax[0], block, panel)
            else:
                self._exponentiate(block, panel)
            self._multiply_values(block, panel)
        self._finish(output_epilogue)

    def _blocks(self) -> Iterator[tuple[KeyBlock, Panel]]:
        """Loop over the blocks of keys, and in each over the panels of queries."""
        code, length = self.code, self.code.size(self.spec.kv_length)
        is_large = code.target.registers >= 32
        tiles = tuning.PREFILL_TILES_WITH_32_REGISTERS if is_large else tuning.PREFILL_TILES
        padded = (self.query_count + (self.width - 1)) & -self.width
        for first in code.loop(length, step=KEYS):
            count = code.index(minimum(length - first, KEYS))
            block, done = KeyBlock(first, count, self.scores + first * QUERIES), code.index(0)
            for rows, vectors in tiles:
                span = vectors * self.width
                for query in code.loop(padded & -span, done, span):
                    yield block, Panel(query, vectors, rows)
                done = padded & -span

    def _vectors(self, matrix: Pointer, rows: int, panel: Panel, row: Index = 0) -> list[Pointer]:
        """The addresses of a panel's vectors in one row of a matrix that has `rows` rows."""
        start = matrix + (panel.first * rows + row * self.width)
        return [start + vector * rows * self.width for vector in range(panel.vectors)]

    def _start(self, queries: Pointer) -> None:
        """Transpose the block's queries, and reset its maxima, sums and totals."""
        spec, code, width = self.spec, self.code, self.width
        position_stride, head_stride = spec.query_strides[-2:]
        zeros = code.constant(0, F32, width)
        for first in code.loop(self.query_count, step=width):
            pack_panel(
                code,
                source=queries + (self.first_query + first) * code.size(position_stride),
                strides=(head_stride, position_stride),
                k=spec.key_size,
                columns=minimum(self.query_count - first, width),
                panel=self.queries + first * spec.key_size,
                nr=width,
            )
            (self.maxima + first).store(code.constant(-math.inf, F32, width))
            (self.sums + first).store(zeros)
            for row in code.loop(self.total_rows):
                (self.totals + (first * self.total_rows + row * width)).store(zeros)

    def _copy(
        self, source: Pointer, strides: Shape, size: int, copy: Pointer, copied: Variable
    ) -> Iterator[None]:
        """Make a head's keys or values contiguous, unless the previous unit had the same ones.

        Interleaved with other heads, they would fill only a few of the caches' sets. The
        caller's loop body runs after each copy.
        """
        code = self.code
        with code.if_(source.address.ne(copied.value)):
            copied.value = source.address
            for row in code.loop(code.size(self.spec.kv_length)):
                start = source + row * code.size(strides[-2])
                for block in vector_block_loop(code, size, unroll=tuning.VECTOR_UNROLL):
                    for lanes in block:
                        lanes.store(copy + row * size, lanes.load(start, strides[-1]))
            yield

    def _prepare_keys(self) -> None:
        """Convert the copied keys to what the multiplier takes. In f32 they are that already."""

    def _prepare_values(self) -> None:
        """Likewise for the values."""

    def _multiply(
        self, a: Pointer, a_strides: tuple[int, int], rows: int, b: list[Pointer], k: Index
    ) -> list[list[Expr]]:
        """Compute a register tile: rows of A times vectors of B. A's strides are along M and K."""
        code, width, (m_stride, k_stride) = self.code, self.width, a_strides
        multiplier = self.multiplier
        zeros = code.constant(0, multiplier.accumulator_dtype, width)
        tile = [[code.variable(zeros) for _ in b] for _ in range(rows)]
        unroll = tuning.K_UNROLL
        whole = k // unroll * unroll
        for step, loop in (unroll, self.prefetches.loop(whole, unroll)), (1, code.loop(k, whole)):
            for first in loop:
                a_start, b_starts = a + first * k_stride, [vector + first * width for vector in b]
                for index in range(step):
                    loaded = ((b_start + index * width).load(width) for b_start in b_starts)
                    vectors = list(map(multiplier.prepare_b, loaded))
                    for row, accumulators in enumerate(tile):
                        word = a_start[row * m_stride + index * k_stride]
                        element = multiplier.prepare_a(word.splat(width))
                        for accumulator, vector in zip(accumulators, vectors, strict=True):
                            total = multiplier.multiply_add(accumulator.value, element, vector)
                            accumulator.value = total
        return [[accumulator.value for accumulator in row] for row in tile]

    def _multiply_keys(self, block: KeyBlock, panel: Panel) -> None:
        """Compute a block's scores. The last tile may run past the keys, into scores never read."""
        for first in self.code.loop(block.length, step=panel.max_rows):
            scores = self._vectors(block.scores, KEYS, panel, first)
            for row, results in enumerate(self._scores(block.first + first, panel)):
                for address, result in zip(scores, results, strict=True):
                    (address + row * self.width).store(result)

    def _scores(self, key: Index, panel: Panel) -> list[list[Expr]]:
        """The register tile of scores that starts at one key."""
        size = self.spec.key_size
        queries = self._vectors(self.queries, size, panel)
        return self._multiply(self.keys + key * size, (size, 1), panel.max_rows, queries, size)

    def _apply(
        self, epilogue: _Epilogue, block: KeyBlock, panel: Panel, row: Index, scores: list[Expr]
    ) -> list[Expr]:
        """Apply a formula to a panel's scores for one key, and store the results in their place."""
        code, width, strides = self.code, self.width, epilogue.formula.formula.strides
        offsets = [
            offset + (block.first + row) * code.size(axes[-1])
            for offset, axes in zip(epilogue.offsets, strides, strict=True)
        ]
        last = panel.vectors - 1  # Only that vector can be partial.
        remaining = (self.query_count - (panel.first + last * width)).to(I32)
        masks = [*[None] * last, code.iota(width, I32) < remaining]
        first, query_strides = self.first_query + panel.first, [axes[-2] for axes in strides]
        results = [
            epilogue.formula.evaluate(
                Lanes(code, first + vector * width, width, mask), offsets, score, query_strides
            )
            for vector, (score, mask) in enumerate(zip(scores, masks, strict=True))
        ]
        addresses = self._vectors(block.scores, KEYS, panel, row)
        for address, result in zip(addresses, results, strict=True):
            address.store(result)
        return results

    def _load(self, matrix: Pointer, rows: int, panel: Panel, row: Index = 0) -> list[Expr]:
        return [address.load(self.width) for address in self._vectors(matrix, rows, panel, row)]

    def _find_maxima(self, epilogue: _Epilogue, block: KeyBlock, panel: Panel) -> None:
        """Apply the score epilogue. The maxima may miss a NaN, but the sums cannot."""
        maxima = list(map(self.code.variable, self._load(self.maxima, 1, panel)))
        for row in self.code.loop(block.length):
            scores = self._load(block.scores, KEYS, panel, row)
            results = self._apply(epilogue, block, panel, row, scores)
            for largest, score in zip(maxima, results, strict=True):
                largest.value = maximum(largest.value, score)
        for address, largest in zip(self._vectors(self.maxima, 1, panel), maxima, strict=True):
            address.store(largest.value)

    def _exponentiate(self, block: KeyBlock, panel: Panel) -> None:
        code = self.code
        maxima = self._load(self.maxima, 1, panel)
        sums = [code.variable(code.constant(0, F32, self.width)) for _ in maxima]
        for row in code.loop(block.length):
            scores = self._vectors(block.scores, KEYS, panel, row)
            for address, largest, total in zip(scores, maxima, sums, strict=True):
                address.store(exponential := softmax_exp(address.load(self.width) - largest))
                total.value += exponential
        self._add(self._vectors(self.sums, 1, panel), [total.value for total in sums])

    def _add(self, addresses: list[Pointer], terms: list[Expr]) -> None:
        for address, term in zip(addresses, terms, strict=True):
            address.store(address.load(self.width) + term)

    def _scales(self, panel: Panel) -> list[Expr]:
        """The reciprocals of the sums. A sum is at least 1, unless there are no keys."""
        return [1.0 / maximum(total, 1.0) for total in self._load(self.sums, 1, panel)]

    def _normalize(self, post_softmax: _Epilogue, block: KeyBlock, panel: Panel) -> None:
        scales = self._scales(panel)
        for row in self.code.loop(block.length):
            pairs = zip(self._load(block.scores, KEYS, panel, row), scales, strict=True)
            self._apply(post_softmax, block, panel, row, [x * scale for x, scale in pairs])

    def _multiply_values(self, block: KeyBlock, panel: Panel) -> None:
        spec, code = self.spec, self.code
        # Rows are partitioned evenly, since a last tile with very few would run slowly.
        height, taller = divmod(spec.value_size, -(-spec.value_size // panel.max_rows))
        split = taller * (height + 1)
        for begin, end, rows in (0, split, height + 1), (split, spec.value_size, height):
            for first in code.loop(end, begin, rows):
                for row, results in enumerate(self._totals(block, panel, first, rows)):
                    self._add(
                        self._vectors(self.totals, self.total_rows, panel, first + row), results
                    )

    def _totals(self, block: KeyBlock, panel: Panel, first: Index, rows: int) -> list[list[Expr]]:
        """A block's share of the totals, for `rows` channels of the values from `first`."""
        size, scores = self.spec.value_size, self._vectors(block.scores, KEYS, panel)
        values = self.values + (block.first * size + first)
        return self._multiply(values, (1, size), rows, scores, block.length)

    def _finish(self, epilogue: _Epilogue) -> None:
        """Transpose the totals back, a square at a time, and apply the output's epilogue."""
        spec, code, width = self.spec, self.code, self.width
        square = code.stack_array(F32, width * width)
        query_strides = [code.size(axes[-2]) for axes in spec.output_epilogue.strides]
        for first in code.loop(self.query_count, step=width):
            panel = Panel(first, 1, width)
            (scale,) = [1] if spec.post_softmax else self._scales(panel)
            for lanes in vector_loop(code, spec.value_size):
                rows = (lanes.start + row for row in range(width))
                totals = [self._load(self.totals, self.total_rows, panel, r)[0] for r in rows]
                for row, vector in enumerate(transpose_vectors([x * scale for x in totals])):
                    (square + row * width).store(vector)
                for query in code.loop(minimum(self.query_count - first, width)):
                    position = self.first_query + first + query
                    pairs = zip(epilogue.offsets, query_strides, strict=True)
                    offsets = [offset + position * stride for offset, stride in pairs]
                    epilogue.formula.store(lanes, offsets, (square + query * width).load(width))
