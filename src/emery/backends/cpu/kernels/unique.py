"""Unique: a stable sort of the rows, and then a pass over the runs of equal ones."""

from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.sorting import key_dtype, sort, sort_key, sort_workspace_bytes
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Unique:
    """Find the distinct rows of a matrix of `count` × `width`, as one unit of work.

    Operands, all contiguous: the source; ONNX's four results, each with room for `count` rows; and
    the number of distinct rows.
    """

    dtype: np.dtype
    count: Size
    width: Size
    is_sorted: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, self.dtype, I64, I64, I64, I64])
        source, values, firsts, inverse, counts, distinct = code.operands
        count, width = code.argument(self.count), code.size(self.width)
        key_type, order = key_dtype(self.dtype), code.scratch.to(I64)
        keys, workspace = (order + count).to(key_type), order + 2 * count
        distinct[0] = 0
        with code.if_(count.eq(0)):
            code.ret()
        for position in code.loop(count):
            order[position] = position
        # The first column is sorted last, so that it counts most.
        for done in code.loop(width):
            for position in code.loop(count):
                keys[position] = sort_key(source[order[position] * width + (width - 1 - done)])
            sort(keys, order, count, workspace)

        # Each row's leader is the first that equals it. Leaders are numbered in the results' order.
        leaders, numbers = inverse, workspace
        leader = code.variable(order[0])
        leaders[order[0]] = order[0]
        for position in code.loop(count, 1):
            row = order[position]
            differs = self._differs(code, source, keys + position, row, leader.value)
            leaders[row] = leader.value = select(differs, row, leader.value)
        found = code.variable(0)
        for position in code.loop(count):
            row = order[position] if self.is_sorted else code.index(position)
            # These are overwritten if the row is no leader, which is faster than a branch.
            numbers[row], firsts[found.value], counts[found.value] = found.value, row, 0
            found.value += leaders[row].eq(row).to(I64)
        for position in code.loop(count):
            inverse[position] = number = numbers[leaders[position]]
            counts[number] += 1
        for index in code.loop(found.value):
            for column in code.loop(width):
                values[index * width + column] = source[firsts[index] * width + column]
        distinct[0] = found.value
        scratch = 16 * self.count + sort_workspace_bytes(self.count, key_type, I64)
        return code.kernel("unique", 1, 20 * self.count * self.width + 100, scratch)

    def _differs(
        self, code: KernelBuilder, source: Pointer, key: Pointer, row: Index, previous: Index
    ) -> Expr:
        """Whether a row differs from the one before it. `key` is that of its first column."""
        if self.width == 1:
            return key[0].ne(key[-1])
        width, differs = code.size(self.width), code.variable(code.constant(0, BOOL))
        for column in code.loop(width):
            a, b = (sort_key(source[index * width + column]) for index in (row, previous))
            differs.value |= a.ne(b)
        return differs.value
