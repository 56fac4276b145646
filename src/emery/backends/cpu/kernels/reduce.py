"""Sums, products, means, minima and maxima over any axes.

If the innermost reduced axis is contiguous and not very short, vectors run along it:

    for output element:                         # one unit
        for outer reduced axes:
            for vector of the row:
                accumulators = combine(accumulators, source[vector])
        output[element] = epilogue(combine the lanes)

Several short rows are reduced side by side, and then share the combining of their lanes.

Otherwise vectors run along the kept axes:

    for block of output vectors:                # one unit
        for reduced axes:
            accumulators = combine(accumulators, source[block])
        output[block] = epilogue(accumulators)

A long reduction to few results has too few units. An earlier step then reduces all but the end of
its axis in parts, whose results are combined before the epilogue.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import (
    Lanes,
    RowLoop,
    RowReducer,
    StridedLoop,
    reduce_lanes,
    vector_block_loop,
)
from emery.backends.cpu.kernels.shuffles import horizontal_sums
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64, highest, lowest
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, coalesce, contiguous_strides

# For each operator: its identity in a given dtype, and how it combines two values.
REDUCERS: dict[str, tuple[Callable[[np.dtype], float], Callable[[Expr, Expr], Expr]]] = {
    "ReduceSum": (lambda _: 0, operator.add),
    "ReduceMean": (lambda _: 0, operator.add),
    "ReduceProd": (lambda _: 1, operator.mul),
    "ReduceMax": (lowest, nan_propagating_max),
    "ReduceMin": (highest, nan_propagating_min),
}


def accumulator_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    """A long f32 sum would drift, and reading the source costs more than widening it."""
    return F64 if dtype == F32 and kind not in ("ReduceMax", "ReduceMin") else dtype


class Partials(NamedTuple):
    """The accumulators of parts of `length` elements, as [part][kept axes]."""

    parts: Size
    length: int


@dataclass(frozen=True)
class Reduce:
    """A reduction by one of `REDUCERS`. Operands: the source, the epilogue's, and any partials.

    The source's strides are along `kept` and then `reduced`.
    """

    kind: str
    kept: Shape
    reduced: Shape
    source: Access
    epilogue: Formula
    partials: Partials | None = None
    is_partial: bool = False  # Whether the epilogue takes the accumulator as it is.

    def generate(self, target: Target) -> Kernel:
        identity, combine = REDUCERS[self.kind]
        dtype, partials = accumulator_dtype(self.kind, self.source.dtype), self.partials
        dtypes = [self.source.dtype, *self.epilogue.dtypes]
        code = KernelBuilder(target, [*dtypes, dtype] if partials else dtypes)
        source, epilogue = code.operands[0], self.epilogue.bind(code.operands[1 : len(dtypes)])
        start = code.constant(identity(dtype), dtype)
        shape, (strides,) = coalesce(self.reduced, [self.source.strides[len(self.kept) :]])
        count = dim.product(shape)
        terms = count + partials.parts if partials else count
        outer = [self.source.strides[: len(self.kept)], *self.epilogue.strides]
        outer += [contiguous_strides(self.kept)] if partials else []

        def store_result(lanes: Lanes, offsets: list, total: Expr, lane_strides: list) -> None:
            whole_count = count
            if partials:
                combined, part_stride = code.variable(total), code.argument(dim.product(self.kept))
                for part in code.loop(code.argument(partials.parts)):
                    row = code.operands[-1] + (offsets[-1] + part * part_stride)
                    combined.value = combine(combined.value, lanes.load(row, lane_strides[-1]))
                total, offsets, lane_strides = combined.value, offsets[:-1], lane_strides[:-1]
                whole_count += partials.parts * partials.length
            if not self.is_partial:
                if self.kind == "ReduceMean":
                    total = total / code.argument(dim.maximum(whole_count, 1)).to(dtype)
                total = total.to(self.source.dtype)
            epilogue.store(lanes, offsets, total, lane_strides)

        is_by_rows = strides[-1] == 1 and not dim.always_at_most(shape[-1], tuning.MAX_SCALAR_ROW)
        if is_by_rows and len(shape) == 1 and dim.always_at_most(count, tuning.MAX_GROUPED_ROW):
            width = max(target.lanes // 2, tuning.VECTOR_UNROLL)
            rows = RowLoop(code, self.kept, outer, chunk=tuning.VECTOR_UNROLL * width)
            for (first, *offsets), (group,) in rows.iterate(width=width):
                starts = _row_starts(rows, group, source + first)
                sums = _reduce_side_by_side(
                    code, starts, code.size(count), start.splat(width), combine
                )
                store_result(group, offsets, sums, rows.inner_strides[1:])
            return code.kernel("reduce_short_rows", rows.units, rows.unit_length * (terms // 4 + 4))

        if is_by_rows:
            results = StridedLoop(code, self.kept, outer)
            for first, *offsets in results.iterate(code.begin, code.end):
                reducer = RowReducer(start, combine)
                for (row,) in StridedLoop(code, shape[:-1], [strides[:-1]]).iterate():
                    read = partial(Lanes.load, row=source + (first + row))
                    reducer.add_row(code, code.size(shape[-1]), read)
                store_result(Lanes(code, 0, 1), offsets, reducer.result(), [0] * len(offsets))
            return code.kernel("reduce_rows", results.count, terms // 2 + 20)

        rows = RowLoop(code, self.kept, outer, chunk=tuning.VECTOR_UNROLL * target.lanes)
        for (first, *offsets), block in rows.iterate(unroll=tuning.VECTOR_UNROLL):
            totals = [code.variable(start.splat(lanes.width)) for lanes in block]
            for (row,) in StridedLoop(code, shape, [strides], is_general=True).iterate():
                for total, lanes in zip(totals, block, strict=True):
                    term = lanes.load(source + (first + row), rows.inner_strides[0])
                    total.value = combine(total.value, term.to(dtype))
            for total, lanes in zip(totals, block, strict=True):
                store_result(lanes, offsets, total.value, rows.inner_strides[1:])
        vectors = dim.ceil_divide(rows.unit_length, target.lanes)
        term_cycles = 4 * vectors + rows.gather_cycles(rows.inner_strides[:1])
        cycles = terms * term_cycles + vectors * self.epilogue.cycles + 20
        return code.kernel("reduce_columns", rows.units, cycles)


def _row_starts(rows: RowLoop, group: Lanes, source: Pointer) -> list[Pointer]:
    """The source row of each lane of a vector of results. Masked lanes repeat the last row."""
    code, numbers = group.code, [group.start + lane for lane in range(group.width)]
    if group.mask is not None:
        last = code.argument(rows.length - 1)
        numbers = [minimum(last, number) for number in numbers]
    stride = code.size(rows.inner_strides[0])
    return [source + number * stride for number in numbers]


def _reduce_side_by_side(
    code: KernelBuilder,
    rows: list[Pointer],
    length: Index,
    identity: Expr,
    combine: Callable[[Expr, Expr], Expr],
) -> Expr:
    """Reduce one row, or one for each lane of `identity`, to a lane each."""
    totals = [code.variable(identity) for _ in rows]
    for (lanes,) in vector_block_loop(code, length, width=identity.lanes):
        for total, row in zip(totals, rows, strict=True):
            term = lanes.load(row).to(identity.dtype)
            term = term if lanes.mask is None else select(lanes.mask, term, identity)
            total.value = combine(total.value, term)
    if len(rows) == 1:
        return reduce_lanes(totals[0].value, combine)
    return horizontal_sums([total.value for total in totals], combine)
