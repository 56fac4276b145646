"""Sums, products, means, minima and maxima over any axes.

If the innermost reduced axis is contiguous and not very short, vectors run along it:

    for output element:                         # one unit
        for outer reduced axes:
            for vector of the row:
                accumulators = combine(accumulators, source[vector])
        output[element] = epilogue(combine the lanes)

Otherwise they run along the kept axes:

    for block of output vectors:                # one unit
        for reduced axes:
            accumulators = combine(accumulators, source[block])
        output[block] = epilogue(accumulators)
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, RowLoop, RowReducer, StridedLoop
from emery.base import dim, tuning
from emery.base.dim import Shape
from emery.base.dtypes import F32, F64, highest, lowest
from emery.base.target import Target
from emery.codegen.expr import Expr
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, coalesce

# For each operator: its identity in a given dtype, and how it combines two values.
REDUCERS: dict[str, tuple[Callable[[np.dtype], float], Callable[[Expr, Expr], Expr]]] = {
    "ReduceSum": (lambda _: 0, operator.add),
    "ReduceMean": (lambda _: 0, operator.add),
    "ReduceProd": (lambda _: 1, operator.mul),
    "ReduceMax": (lowest, nan_propagating_max),
    "ReduceMin": (highest, nan_propagating_min),
}


@dataclass(frozen=True)
class Reduce:
    """A reduction by one of `REDUCERS`. Operands: the source, and the epilogue's.

    The source's strides are along `kept` and then `reduced`.
    """

    kind: str
    kept: Shape
    reduced: Shape
    source: Access
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.source.dtype, *self.epilogue.dtypes])
        source, *epilogue_operands = code.operands
        epilogue = self.epilogue.bind(epilogue_operands)
        identity, combine = REDUCERS[self.kind]
        # A long f32 sum would drift, and reading the source costs more than widening it.
        widens = self.source.dtype == F32 and self.kind not in ("ReduceMax", "ReduceMin")
        dtype = F64 if widens else self.source.dtype
        start = code.constant(identity(dtype), dtype)
        shape, (strides,) = coalesce(self.reduced, [self.source.strides[len(self.kept) :]])
        count = dim.product(shape)
        outer = [self.source.strides[: len(self.kept)], *self.epilogue.strides]

        def store_result(lanes: Lanes, offsets: list, total: Expr, lane_strides: list) -> None:
            if self.kind == "ReduceMean":
                total = total / code.argument(count).to(dtype)
            epilogue.store(lanes, offsets, total.to(self.source.dtype), lane_strides)

        if strides[-1] == 1 and not dim.always_at_most(shape[-1], tuning.MAX_SCALAR_ROW):
            results = StridedLoop(code, self.kept, outer)
            for first, *offsets in results.iterate(code.begin, code.end):
                reducer = RowReducer(start, combine)
                for (row,) in StridedLoop(code, shape[:-1], [strides[:-1]]).iterate():
                    read = partial(Lanes.load, row=source + (first + row))
                    reducer.add_row(code, code.size(shape[-1]), read)
                store_result(Lanes(code, 0, 1), offsets, reducer.result(), [0] * len(offsets))
            return code.kernel("reduce_rows", results.count, count // 2 + 20)

        rows = RowLoop(code, self.kept, outer, chunk=tuning.VECTOR_UNROLL * target.lanes)
        for (first, *offsets), block in rows.iterate(unroll=tuning.VECTOR_UNROLL):
            totals = [code.variable(start.splat(lanes.width)) for lanes in block]
            for (row,) in StridedLoop(code, shape, [strides], is_general=True).iterate():
                for total, lanes in zip(totals, block, strict=True):
                    term = lanes.load(source + (first + row), rows.inner_strides[0])
                    total.value = combine(total.value, term.to(dtype))
            for total, lanes in zip(totals, block, strict=True):
                store_result(lanes, offsets, total.value, rows.inner_strides[1:])
        return code.kernel("reduce_columns", rows.units, count * 2 * tuning.VECTOR_UNROLL + 20)
