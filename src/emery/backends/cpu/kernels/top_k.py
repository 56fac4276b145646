"""TopK. Along contiguous rows, only the elements that pass a threshold are sorted:

    for row, part of the row:                   # one unit
        deal the part's keys out to about 2k groups, and find the best of each
        threshold = the k-th of those, which at least k elements reach
        sort the elements that reach the threshold, and store the first k

Threads share a long row as several parts, and a second step selects from the results of those.
For a small k, each lane can instead take a row of its own, and keep its best k in registers.
"""

import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.columns import column_loop
from emery.backends.cpu.kernels.loops import Lanes, RowLoop, StridedLoop, axis_strides, vector_loop
from emery.backends.cpu.kernels.sorting import key_dtype, sort, sort_key, sort_workspace_bytes
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum, select
from emery.codegen.masks import first_lane, mask_bits
from emery.codegen.pointer import Pointer, Variable
from emery.plan.kernel import Kernel
from emery.plan.strides import Access


@dataclass(frozen=True)
class TopKRows:
    """The best `k` of each of `parts` parts of each row, in order. No part is shorter than `k`.

    Operands: the source, the values and the indices, which are contiguous. A kernel that `merges`
    takes the values of an earlier step as its source, and that step's indices as a fourth operand.
    """

    dtype: np.dtype
    shape: Shape
    row_strides: Shape
    k: Size
    is_largest: bool
    parts: Size = 1
    merges: bool = False

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, self.dtype, I64, *[I64] * self.merges])
        source, values, indices, *origins = code.operands
        *outer, length = self.shape
        space = (*outer, self.parts)
        strides = [(*self.row_strides, 0), axis_strides(len(outer), len(space))]
        units, k = StridedLoop(code, space, strides, is_general=True), code.argument(self.k)
        longest = length // self.parts + (self.parts - 1)  # The last part takes the remainder.
        capacity = dim.ceil_divide(longest, 16) * 16
        positions = code.scratch.to(I64)
        keys = (positions + code.argument(capacity)).to(key_dtype(self.dtype))
        selector = _Selector(code, keys, positions, keys + code.argument(capacity), self.is_largest)
        step, parts = code.argument(length // self.parts), code.size(self.parts)
        result = code.variable(code.begin * k)
        for offset, part in units.iterate(code.begin, code.end):
            start = code.index(part) * step
            count = select(code.index(part).eq(parts - 1), code.argument(length) - start, step)
            row = source + offset + start
            # The results of a single part are in order already.
            selector.select(row, count, k, is_sorted=count.eq(k) if self.merges else None)
            for rank in code.loop(k):
                position = positions[rank]
                values[result.value + rank] = row[position]
                index = origins[0][offset + position] if origins else start + position
                indices[result.value + rank] = index
            result.value += k
        scratch = capacity * (8 + keys.dtype.itemsize)
        scratch += sort_workspace_bytes(capacity, keys.dtype, I64)
        unit_count = units.count * dim.minimum(self.k, 1)
        return code.kernel("top_k_rows", unit_count, longest // 2 + 30 * self.k + 100, scratch)


@dataclass(frozen=True)
class _Selector:
    """Emits the selection from one row. The arrays have room for the whole row."""

    code: KernelBuilder
    keys: Pointer
    positions: Pointer
    workspace: Pointer
    is_largest: bool

    def select(self, row: Pointer, count: Expr, k: Expr, is_sorted: Expr | None) -> None:
        """Leave the positions of the best `k` elements, in order, at the start of `positions`."""
        code, width = self.code, self.code.target.lanes
        groups = (k * tuning.TOP_K_GROUPS_PER_RESULT + (width - 1)) // width * width
        candidates, filters = code.variable(count), groups * tuning.MIN_TOP_K_GROUP_SIZE <= count
        with code.if_(filters):
            threshold = self._threshold(row, count, k, groups)
            candidates.value = self._filter(row, count, k, threshold)
        with code.if_(~filters):
            for start in code.loop(count, 0, width):
                lanes = Lanes(code, start, width, code.iota(width) < count - start)
                (self.keys + start).store(self._load_keys(lanes, row))
                (self.positions + start).store(code.iota(width) + start)
        for _ in code.folded_if(is_sorted is None or ~is_sorted):
            sort(self.keys, self.positions, candidates.value, self.workspace)

    def _load_keys(self, lanes: Lanes, row: Pointer) -> Expr:
        return sort_key(lanes.load(row), descending=self.is_largest)

    def _threshold(self, row: Pointer, count: Expr, k: Expr, groups: Expr) -> Expr:
        """A key that at least `k` elements do not exceed."""
        code, width = self.code, self.code.target.lanes
        for group in code.loop(groups, 0, width):
            (self.keys + group).store(code.constant(-1, self.keys.dtype, width))
        next_group = code.variable(0)
        for start in code.loop(count // width * width, 0, width):
            best, following = self.keys + next_group.value, next_group.value + width
            best.store(minimum(self._load_keys(Lanes(code, start, width), row), best.load(width)))
            next_group.value = select(following.eq(groups), 0, following)
        sort(self.keys, self.positions, groups, self.workspace)
        return self.keys[k - 1]

    def _filter(self, row: Pointer, count: Index, k: Expr, threshold: Expr) -> Expr:
        """Collect the elements that may be among the best `k`, and return their number."""
        code = self.code
        found, limit = code.variable(0), code.variable(threshold.splat(code.target.lanes))
        for lanes in vector_loop(code, count):
            passes = lanes.fill_masked(self._load_keys(lanes, row) <= limit.value, 0)
            bits = code.variable(mask_bits(passes))
            with code.if_(bits.value.ne(0)):
                with code.while_true() as candidates:
                    position = first_lane(bits.value) + lanes.start
                    self.keys[found.value] = sort_key(row[position], self.is_largest)
                    self.positions[found.value] = position
                    found.value += 1
                    bits.value &= bits.value - 1
                    candidates.break_if(bits.value.eq(0))
                # After k candidates, an element that only ties with the threshold is too late.
                strict = select(found.value >= k, maximum(threshold, 1) - 1, threshold)
                limit.value = strict.splat(lanes.width)
        return found.value


@dataclass(frozen=True)
class TopKColumns:
    """The best `k` along the last axis, by insertion. Operands: the source, values and indices."""

    shape: Shape
    k: int
    is_largest: bool
    source: Access
    result_strides: Shape

    def generate(self, target: Target) -> Kernel:
        dtype, (*kept, length) = self.source.dtype, self.shape
        code = KernelBuilder(target, [dtype, dtype, I64])
        index_type = I32 if dim.always_at_most(length, 2**31 - 1) else I64
        strides = [self.source.strides[:-1], *[self.result_strides[:-1]] * 2]
        rows = RowLoop(code, (*kept,), strides, chunk=target.lanes)
        lane_stride, result_lane_stride, _ = rows.inner_strides
        stride, result_stride = map(
            code.argument, (self.source.strides[-1], self.result_strides[-1])
        )
        for offsets, (lanes,) in rows.iterate(width=target.lanes):
            source, values, indices = map(operator.add, code.operands, offsets)
            keys, positions = (
                [code.variable(code.constant(-1, type_, lanes.width)) for _ in range(self.k)]
                for type_ in (key_dtype(dtype), index_type)
            )
            # Going backwards, an element wins ties, and so also beats the keys of empty places.
            for position, column in column_loop(
                lanes, source, lane_stride, length, self.source.strides[-1], is_reversed=True
            ):
                key = sort_key(column, self.is_largest)
                _insert(keys, positions, key, code.index(position).to(index_type))
            exists = code.constant(1, BOOL, lanes.width) if lanes.mask is None else lanes.mask
            firsts = (code.iota(lanes.width) + lanes.start) * code.size(lane_stride)
            best = code.stack_array(index_type, self.k * lanes.width)
            for place, found in enumerate(positions):
                (best + place * lanes.width).store(found.value)
            for rank in code.loop(self.k):
                index = (best + rank * lanes.width).load(lanes.width).to(I64)
                value = source.gather(firsts + index * stride, exists)
                lanes.store(values + rank * result_stride, value, result_lane_stride)
                lanes.store(indices + rank * result_stride, index, result_lane_stride)
        return code.kernel("top_k_columns", rows.units, (length + 16) * (2 * self.k + 4))


def _insert(keys: list[Variable], positions: list[Variable], key: Expr, position: Expr) -> None:
    """Insert a key into each lane's ascending list, before any equal ones, and drop the last."""
    moving_key, moving_position = key, position
    for place_key, place_position in zip(keys, positions, strict=True):
        old_key, old_position = place_key.value, place_position.value
        is_displaced = key <= old_key
        place_key.value = minimum(old_key, moving_key)
        place_position.value = select(is_displaced, moving_position, old_position)
        moving_key = maximum(old_key, key)
        moving_position = select(is_displaced, old_position, position)
