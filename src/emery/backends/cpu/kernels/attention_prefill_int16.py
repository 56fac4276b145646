"""Prefill attention with both products in block-scaled int16. The softmax stays in f32.

Each key and each query is one block. In the second product a block is a block of keys: of one
query's exponentials, or of one channel of the values.
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.attention_prefill import (
    KEYS,
    QUERIES,
    KeyBlock,
    Panel,
    PrefillAttention,
    PrefillGenerator,
)
from emery.backends.cpu.kernels.block_scales import quantize_columns
from emery.backends.cpu.kernels.int16_rows import convert_spaced_rows, row_length
from emery.backends.cpu.microkernels.multipliers import Int16Dot
from emery.backends.cpu.microkernels.weight_formats.block_scaled import BLOCK
from emery.base import dim
from emery.base.dtypes import F32, I16, I32
from emery.base.target import CACHE_LINE, Target
from emery.codegen.expr import Expr, Index, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_KEY_PAIRS = KEYS // 2


@dataclass(frozen=True)
class Int16PrefillAttention(PrefillAttention):
    @staticmethod
    def fits(target: Target, key_size: int, value_size: int) -> bool:
        return key_size <= BLOCK and value_size % target.lanes == 0

    def generate(self, target: Target) -> Kernel:
        return _Generator(self, target).generate()


class _Generator(PrefillGenerator):
    """Each quantized matrix of columns has a row of words for each pair, and then one of scales."""

    multiplier = Int16Dot()

    def __init__(self, spec: PrefillAttention, target: Target) -> None:
        super().__init__(spec, target)
        blocks = dim.ceil_divide(spec.kv_length, KEYS)
        self.head_pairs = dim.ceil_divide(spec.key_size, 2)
        self.key_words = dim.evaluate(row_length(F32, spec.key_size), {}) // 2
        self.query_words = self._reserve((self.head_pairs + 1) * QUERIES)
        self.score_words = self._reserve((_KEY_PAIRS + 1) * QUERIES)
        self.value_words = self._reserve(blocks * (_KEY_PAIRS + 1) * spec.value_size)
        self.key_rows = self._reserve(blocks * KEYS * self.key_words)

    def _reserve(self, words: dim.Size) -> Pointer:
        start = dim.ceil_divide(self.scratch_bytes, CACHE_LINE) * (CACHE_LINE // I32.itemsize)
        self.scratch_bytes = (start + words) * I32.itemsize
        return self.code.scratch.to(I32) + self.code.size(start)

    def _prepare_keys(self) -> None:
        size, count = self.spec.key_size, self.code.size(self.spec.kv_length)
        convert_spaced_rows(self.code, self.keys, size, count, self.key_rows.to(I16))

    def _prepare_values(self) -> None:
        code, size, length = self.code, self.spec.value_size, self.code.size(self.spec.kv_length)
        for first in code.loop(length, step=KEYS):
            count, words = minimum(length - first, KEYS), self._value_block(first)
            for column in code.loop(size, step=self.width):
                source = self.values + (first * size + column)
                quantize_columns(source, size, count, words + column, _KEY_PAIRS)

    def _value_block(self, first_key: Index) -> Pointer:
        return self.value_words + first_key // KEYS * ((_KEY_PAIRS + 1) * self.spec.value_size)

    def _start(self, queries: Pointer) -> None:
        super()._start(queries)
        size, pairs = self.spec.key_size, self.head_pairs
        for first in self.code.loop(self.query_count, step=self.width):
            words = self.query_words + first * (pairs + 1)
            quantize_columns(self.queries + first * size, self.width, size, words, pairs)

    def _scores(self, key: Index, panel: Panel) -> list[list[Expr]]:
        keys, pairs = self.key_rows + key * self.key_words, self.head_pairs
        queries = self._vectors(self.query_words, pairs + 1, panel)
        tile = self._multiply(keys, (self.key_words, 1), panel.max_rows, queries, pairs)
        row_scales = keys + (self.key_words - 1), self.key_words
        return self._dequantize(
            tile, *row_scales, [words + pairs * self.width for words in queries]
        )

    def _multiply_values(self, block: KeyBlock, panel: Panel) -> None:
        for vector in self.code.loop(panel.vectors):
            first = panel.first + vector * self.width
            words = self.score_words + first * (_KEY_PAIRS + 1)
            quantize_columns(
                block.scores + first * KEYS, self.width, block.length, words, _KEY_PAIRS
            )
        super()._multiply_values(block, panel)

    def _totals(self, block: KeyBlock, panel: Panel, first: Index, rows: int) -> list[list[Expr]]:
        size, values = self.spec.value_size, self._value_block(block.first) + first
        scores = self._vectors(self.score_words, _KEY_PAIRS + 1, panel)
        tile = self._multiply(values, (1, size), rows, scores, (block.length + 1) // 2)
        column_scales = [words + _KEY_PAIRS * self.width for words in scores]
        return self._dequantize(tile, values + _KEY_PAIRS * size, 1, column_scales)

    def _dequantize(
        self, tile: list[list[Expr]], row_scales: Pointer, stride: int, column_scales: list[Pointer]
    ) -> list[list[Expr]]:
        scales = [address.to(F32).load(self.width) for address in column_scales]
        return [
            [
                sums.to(F32) * scale * row_scales.to(F32)[row * stride]
                for sums, scale in zip(vectors, scales, strict=True)
            ]
            for row, vectors in enumerate(tile)
        ]
