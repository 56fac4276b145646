"""Sums, products, means and extremes over any axes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import UNROLL, RowReducer, Lanes, RowLoop, StridedLoop
from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F32, F64, highest, lowest
from emery.codegen.expr import Expr
from emery.codegen.target import Target
from emery.plan.kernel import Kernel
from emery.plan.strides import Access, coalesce

REDUCERS: dict[str, tuple[Callable[[np.dtype], float], Callable[[Expr, Expr], Expr]]] = {
    "ReduceSum": (lambda _: 0, operator.add),
    "ReduceMean": (lambda _: 0, operator.add),
    "ReduceProd": (lambda _: 1, operator.mul),
    "ReduceMax": (lowest, nan_propagating_max),
    "ReduceMin": (highest, nan_propagating_min),
}


@dataclass(frozen=True)
class Reduce:
    """Operands: the source, whose strides cover `kept` and then `reduced`; the epilogue's."""

    kind: str
    kept: Shape
    reduced: Shape
    source: Access
    epilogue: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.source.dtype, *self.epilogue.dtypes])
        identity, combine = REDUCERS[self.kind]
        # A long f32 sum would drift, and reading the source costs more than widening it.
        widens = self.source.dtype == F32 and combine not in (nan_propagating_max, nan_propagating_min)
        dtype = F64 if widens else self.source.dtype
        start = code.constant(identity(dtype), dtype)
        shape, (strides,) = coalesce(self.reduced, [self.source.strides[len(self.kept) :]])
        count = dim.product(shape)
        outer = [self.source.strides[: len(self.kept)], *self.epilogue.strides]

        def finish(lanes: Lanes, offsets: list, total: Expr, steps: list) -> None:
            if self.kind == "ReduceMean":
                total = total / code.index(code.size(count)).to(dtype)
            self.epilogue.store(lanes, offsets, total.to(self.source.dtype), steps)

        source = code.operands[0]
        if strides[-1] == 1 and not dim.always_at_most(shape[-1], 3):
            results = StridedLoop(code, self.kept, outer)
            for first, *offsets in results.iterate(code.begin, code.end):
                fold = RowReducer(start, combine)
                for (row,) in StridedLoop(code, shape[:-1], [strides[:-1]]).iterate():
                    read = partial(Lanes.load, row=source + (first + row))
                    fold.add_row(code, code.size(shape[-1]), read)
                finish(Lanes(code, 0, 1), offsets, fold.result(), [0] * len(offsets))
            return code.kernel("reduce_rows", results.count, count // 2 + 20)

        rows = RowLoop(code, self.kept, outer, chunk=UNROLL * target.lanes)
        for (first, *offsets), block in rows.iterate(unroll=UNROLL):
            totals = [code.variable(start.splat(lanes.width)) for lanes in block]
            for (row,) in StridedLoop(code, shape, [strides]).iterate():
                for total, lanes in zip(totals, block, strict=True):
                    term = lanes.load(source + (first + row), rows.inner_strides[0])
                    total.value = combine(total.value, term.to(dtype))
            for total, lanes in zip(totals, block, strict=True):
                finish(lanes, offsets, total.value, rows.inner_strides[1:])
        return code.kernel("reduce_columns", rows.units, count * 2 * UNROLL + 20)
