"""The kernel that counts n-grams. After the counting, it visits only the features that occur.

for row:                                        # one unit
    for skip distance, for start position:
        walk the trie, and count each n-gram that ends on the way
    for feature that was counted: weigh it, and add it to the norm
    output[row] = the features, or the sum of their rows of the matrix
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.backends.cpu.kernels.hash_table import search
from emery.backends.cpu.kernels.loops import vector_block_loop, vector_loop
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, intrinsic, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_CYCLES_PER_TOKEN = 10


class _SparseRow:
    """A row of features in scratch memory: all their values, and a list of the nonzero columns."""

    def __init__(self, code: KernelBuilder, width: Expr) -> None:
        self._code, self.columns = code, code.scratch.to(I64)
        self.values = (self.columns + (width + 1)).to(F32)
        self.count = code.variable(0)
        _fill_with_zeros(code, self.values, width)

    @staticmethod
    def bytes_for(width: int) -> int:
        return (width + 1) * I64.itemsize + width * F32.itemsize

    def increment(self, column: Expr) -> None:
        """Add one to a feature, unless its column is negative."""
        with self._code.if_(column >= 0):
            value = self.values[column]
            self.values[column] = value + 1
            self.columns[self.count.value] = column  # It is overwritten unless it is new.
            self.count.value += value.eq(0).to(I64)

    def clear(self) -> None:
        for entry in self._code.loop(self.count.value):
            self.values[self.columns[entry]] = 0
        self.count.value = self._code.index(0)


@dataclass(frozen=True)
class NGramCounts:
    """The kernel of CountNGrams, which describes the parameters.

    Operands: the tokens, their spans, the hash table of the trie's edges, the trie's columns, the
    scales, the matrix, and the output. One that is absent is not read.

    Attributes:
        length: the tokens in each row, or None if there are spans.
        shift: that of the hash table, or 0 if the trie has no edges.
        products: the columns of the matrix, or None if there is none.
    """

    dtype: np.dtype
    rows: Size
    tokens: Size
    length: Size | None
    shift: int
    is_scaled: bool
    products: int | None
    max_skip_count: int
    width: int
    padding: int
    frequency: str
    norm: str

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64, I64, I64, F32, F32, F32])
        tokens, spans, slots, columns, scales, matrix, output = code.operands
        width = code.argument(self.width)
        features, longest = _SparseRow(code, width), code.variable(0)
        for row in code.loop(code.size(self.rows)) if self.padding >= 0 else ():
            longest.value = maximum(longest.value, spans[2 * row + 1])
        for row in code.loop(code.end, code.begin):
            if self.length is None:
                first, length = spans[2 * row], spans[2 * row + 1]
            else:
                length = code.argument(self.length)
                first = length * row
            token_at = self._token_reader(code, tokens + first, length)
            self._count(code, features, token_at, maximum(length, longest.value), slots, columns)
            norm = self._weigh(code, features, scales)
            if self.products is None:
                _store_features(code, features, norm, output + width * row, width)
            else:
                _store_products(code, features, norm, matrix, output, row, self.products)
            features.clear()
        mean_tokens = self.tokens // dim.maximum(self.rows, 1)
        cycles = _CYCLES_PER_TOKEN * mean_tokens + (self.products or self.width) // 4 + 20
        return code.kernel("count_ngrams", self.rows, cycles, _SparseRow.bytes_for(self.width))

    def _token_reader(
        self, code: KernelBuilder, tokens: Pointer, length: Expr
    ) -> Callable[[Index], Expr]:
        def padded(position: Index) -> Expr:
            token = code.variable(code.argument(self.padding))
            with code.if_(length > position):
                token.value = tokens[position].to(I64)
            return token.value

        return padded if self.padding >= 0 else lambda position: tokens[position].to(I64)

    def _count(
        self,
        code: KernelBuilder,
        features: _SparseRow,
        token_at: Callable[[Index], Expr],
        length: Expr,
        slots: Pointer,
        columns: Pointer,
    ) -> None:
        for start in code.loop(length):
            first = token_at(start)
            with code.if_(first >= 0):
                features.increment(columns[first])
                skips = minimum(length - start - 2, self.max_skip_count) + 1
                for skip in code.loop(skips) if self.shift else ():
                    node, position = code.variable(first), code.variable(start)
                    with code.while_true() as walk:
                        position.value += skip + 1
                        walk.break_if(position.value >= length)
                        walk.break_if((token := token_at(position.value)) < 0)
                        node.value = search(
                            slots, code.argument(self.shift), node.value << 32 | token
                        )
                        walk.break_if(node.value < 0)
                        features.increment(columns[node.value])

    def _weigh(self, code: KernelBuilder, features: _SparseRow, scales: Pointer) -> Expr:
        """Turn the counts into features, and return the norm that they are to be divided by."""
        total = code.variable(code.constant(0, F64))
        for entry in code.loop(features.count.value):
            column = features.columns[entry]
            value = features.values[column]
            if self.frequency == "BINARY":
                value = minimum(value, 1)
            elif self.frequency == "LOG":
                value = ELEMENTWISE_OPS["Log"].emit(value + 1)
            features.values[column] = value = value * scales[column] if self.is_scaled else value
            if self.norm != "NONE":
                total.value += (value if self.norm == "L1" else value * value).to(F64)
        norm = total.value.to(F32)
        return select(norm.eq(0), 1, intrinsic("sqrt", norm) if self.norm == "L2" else norm)


def _fill_with_zeros(code: KernelBuilder, row: Pointer, count: Expr) -> None:
    for lanes in vector_loop(code, count):
        lanes.store(row, code.constant(0, F32, lanes.width))


def _store_features(
    code: KernelBuilder, features: _SparseRow, norm: Expr, output: Pointer, width: Expr
) -> None:
    _fill_with_zeros(code, output, width)
    for entry in code.loop(features.count.value):
        column = features.columns[entry]
        output[column] = features.values[column] / norm


def _store_products(
    code: KernelBuilder,
    features: _SparseRow,
    norm: Expr,
    matrix: Pointer,
    output: Pointer,
    row: Index,
    count: int,
) -> None:
    width = min(code.target.lanes, 1 << (count - 1).bit_length())
    for block in vector_block_loop(code, count, unroll=tuning.VECTOR_UNROLL, width=width):
        totals = [code.variable(code.constant(0, F32, lanes.width)) for lanes in block]
        for entry in code.loop(features.count.value):
            column = features.columns[entry]
            value = features.values[column] / norm
            for total, lanes in zip(totals, block, strict=True):
                total.value = fma(value, lanes.load(matrix + column * count), total.value)
        for total, lanes in zip(totals, block, strict=True):
            lanes.store(output + row * count, total.value)
