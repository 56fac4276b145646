"""Find a tensor's non-zero elements in two kernels: one marks them, and the other lists them.

The marks are one bit for each element, in 64-bit words. A unit of work is a block of words.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import FLOATS, I64, dtype_named
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, intrinsic, minimum
from emery.codegen.masks import first_lane, mask_bits
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_WORD_BITS = 64


def word_count(size: Size) -> Size:
    return dim.ceil_divide(size, _WORD_BITS)


def block_count(size: Size) -> Size:
    return dim.ceil_divide(word_count(size), tuning.NONZERO_BLOCK_WORDS)


def _words_of(code: KernelBuilder, block: Index, words: Expr) -> Iterator[Index]:
    first = block * tuning.NONZERO_BLOCK_WORDS
    return code.loop(minimum(words, first + tuning.NONZERO_BLOCK_WORDS), first)


@dataclass(frozen=True)
class MarkNonZeros:
    """Operands: the contiguous elements, their marks, and each block's count of marks."""

    dtype: np.dtype
    size: Size

    def generate(self, target: Target) -> Kernel:
        # As floats, denormals would be flushed to zero.
        code = KernelBuilder(target, [dtype_named(f"u{8 * self.dtype.itemsize}"), I64, I64])
        elements, marks, counts = code.operands
        size, words = code.argument(self.size), code.argument(word_count(self.size))
        for block in code.loop(code.end, code.begin):
            count = code.variable(0)
            for word in _words_of(code, block, words):
                first, remaining = elements + word * _WORD_BITS, size - word * _WORD_BITS
                bits = code.variable(0)
                with code.if_(remaining >= _WORD_BITS):
                    bits.value = mask_bits(self._test(first, _WORD_BITS))
                with code.if_(remaining < _WORD_BITS):
                    for bit in code.loop(remaining):
                        bits.value |= self._test(first + bit, 1).to(I64) << bit
                marks[word] = bits.value
                count.value += intrinsic("ctpop", bits.value)
            counts[block] = count.value
        cycles = tuning.NONZERO_BLOCK_WORDS * (3 + 2 * self.dtype.itemsize)
        return code.kernel("mark_nonzeros", block_count(self.size), cycles)

    def _test(self, first: Pointer, lanes: int) -> Expr:
        """Whether each element is not zero. A float's sign does not count."""
        bits = first.load(lanes)
        return (bits << 1 if self.dtype in FLOATS else bits).ne(0)


@dataclass(frozen=True)
class ListNonZeros:
    """Write the coordinates of the `count` marked elements, with a row for each axis of `shape`.

    Operands: the marks, the number of marks before each block, and the coordinates.
    """

    shape: Shape
    count: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64, I64, I64])
        marks, starts, coordinates = code.operands
        size = dim.product(self.shape)
        words, count = code.argument(word_count(size)), code.argument(self.count)
        for block in code.loop(code.end, code.begin):
            column = code.variable(starts[block])
            for word in _words_of(code, block, words):
                bits = code.variable(marks[word])
                with code.while_true() as marked:
                    marked.break_if(bits.value.eq(0))
                    bit = first_lane(bits.value)
                    self._store(code, coordinates + column.value, count, bit + word * _WORD_BITS)
                    column.value += 1
                    bits.value &= bits.value - 1
        blocks = block_count(size)
        cycles = 4 * tuning.NONZERO_BLOCK_WORDS + dim.floor_divide(
            3 * len(self.shape) * self.count, blocks
        )
        return code.kernel("list_nonzeros", blocks, cycles)

    def _store(self, code: KernelBuilder, column: Pointer, count: Expr, position: Expr) -> None:
        """Store the coordinates of a flat position down a column."""
        for axis in range(len(self.shape) - 1, 0, -1):
            length = code.size(self.shape[axis])
            outer = position // length
            column[count * axis] = position - outer * length
            position = outer
        column[0] = position
