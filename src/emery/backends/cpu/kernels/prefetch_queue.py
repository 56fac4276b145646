"""Prefetch strided rows one cache line at a time, from inside a loop that is bound by arithmetic.

A burst of prefetches would stall once the line fill buffers are full, and so hide nothing.
"""

from collections.abc import Iterator

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I64
from emery.base.target import CACHE_LINE
from emery.codegen.expr import Index
from emery.codegen.pointer import Pointer


def queue_bytes(*matrices: tuple[Size, int]) -> Size:
    """The memory that a queue needs, given each matrix's rows and the bytes of one."""
    lines = sum(rows * dim.ceil_divide(row_bytes, CACHE_LINE) for rows, row_bytes in matrices)
    return (lines + 1) * I64.itemsize


class PrefetchQueue:
    """The addresses of the cache lines that are still to be prefetched, in `memory`."""

    def __init__(self, code: KernelBuilder, memory: Pointer) -> None:
        self._code, self._addresses = code, memory.to(I64)
        self._next, self._end = code.variable(1), code.variable(1)
        # Once the queue has run out, loops prefetch this line, which they keep in the L1 cache.
        self._addresses[0] = memory.address

    def clear(self) -> None:
        self._next.value = self._end.value = self._code.index(1)

    def add(self, first: Pointer, stride: Size, rows: Index, row_bytes: int) -> None:
        """Append contiguous rows, which are `stride` elements apart."""
        code, offsets = self._code, range(0, row_bytes, CACHE_LINE)
        for row in code.loop(rows):
            address, end = (first + row * code.size(stride)).address, self._end.value
            for line, offset in enumerate(offsets):
                self._addresses[end + line] = address + offset
            self._end.value = end + len(offsets)

    def loop(self, stop: Index, step: int) -> Iterator[Index]:
        """Like `code.loop`, with a prefetch in each pass if the queue has enough for all of them.

        `step` divides `stop`.
        """
        code, first, passes = self._code, self._next.value, stop // step
        advance = (first + passes <= self._end.value).to(I64)
        self._next.value = first + advance * passes
        cursor = code.variable(first * advance)
        for position in code.loop(stop, step=step):
            code.pointer(self._addresses[cursor.value], F32).prefetch()
            cursor.value += advance
            yield position
