"""A formula at every position of a shape. With strides, it also copies, fills and joins."""

from dataclasses import dataclass, replace

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import Formula, Leaf
from emery.backends.cpu.kernels.loops import Lanes, RowLoop, StridedLoop, axis_strides, vector_loop
from emery.backends.cpu.kernels.shuffles import interleave_vectors, transpose_vectors
from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import I32
from emery.codegen.expr import Expr, Index, minimum
from emery.codegen.target import Target
from emery.plan.kernel import Kernel
from emery.plan.strides import coalesce

_BLOCK_SIDE = 64
_MOST_INTERLEAVED = 4


@dataclass(frozen=True)
class Elementwise:
    shape: Shape
    formula: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, self.formula.dtypes)
        shape, strides = coalesce(self.shape, self.formula.strides)
        if 1 in strides[-1] and not dim.always_at_most(shape[strides[-1].index(1)], 3):
            shape, strides = _move_axis(shape, strides, strides[-1].index(1), len(shape) - 1)
        for number, steps in enumerate(strides[:-1]):
            if steps[-1] not in (0, 1) and 1 in steps and strides[-1][-1] == 1:
                turned = _move_axis(shape, strides, steps.index(1), len(shape) - 2)
                if (crosswise := _TransposingGenerator(code, self.formula, *turned, number)).pays:
                    return crosswise.generate()
        rows = RowLoop(code, shape, strides)
        for offsets, (lanes,) in rows.iterate():
            self.formula.store(lanes, offsets, steps=rows.inner_strides)
        cycles = (rows.unit_length // target.lanes + 2) * self.formula.cycles
        return code.kernel("elementwise", rows.units, cycles)


def _move_axis(shape: Shape, strides: list[Shape], axis: int, to: int) -> tuple[Shape, list[Shape]]:
    order = [other for other in range(len(shape)) if other != axis]
    order.insert(to, axis)
    shape, *strides = (tuple(items[at] for at in order) for items in (shape, *strides))
    return shape, strides


class _TransposingGenerator:
    """The output runs along the last axis, and the operand `turned` along the one before it."""

    def __init__(
        self, code: KernelBuilder, formula: Formula, shape: Shape, strides: list[Shape], turned: int
    ) -> None:
        self.code, self.shape, self.strides, self.turned = code, shape, strides, turned
        terms = (
            term._replace(kind=Leaf.RESULT)
            if (term.kind, term.holds) == (Leaf.OPERAND, turned)
            else term
            for term in formula.instructions
        )
        self.formula = replace(formula, instructions=tuple(terms))
        self.steps = [each[-1] for each in strides]
        width, others = shape[-1], strides[:turned] + strides[turned + 1 :]
        # A few planes, such as an image's colors, that become one dense run.
        self.interleaves = isinstance(width, int) and 0 < width <= _MOST_INTERLEAVED
        self.interleaves &= all(each[-2] == width * each[-1] for each in others)
        is_thin = any(dim.always_at_most(size, code.target.lanes // 4) for size in shape[-2:])
        self.pays = self.interleaves or not is_thin

    def generate(self) -> Kernel:
        code, (*outer, height, width), rank = self.code, self.shape, len(self.shape)
        tall = _BLOCK_SIDE**2 // _MOST_INTERLEAVED if self.interleaves else _BLOCK_SIDE
        space = (*outer, dim.ceil_divide(height, tall), dim.ceil_divide(width, _BLOCK_SIDE))
        corners = axis_strides(rank - 2, rank, tall), axis_strides(rank - 1, rank, _BLOCK_SIDE)
        blocks = StridedLoop(code, space, [*corners, *((*each[:-2], 0, 0) for each in self.strides)])
        for top, left, *offsets in blocks.iterate(code.begin, code.end):
            for rows in vector_loop(code, minimum(code.size(height) - top, tall), top):
                if self.interleaves:
                    self._interleave(rows, offsets)
                    continue
                for columns in vector_loop(code, minimum(code.size(width) - left, _BLOCK_SIDE), left):
                    self._transpose(rows, columns, offsets)
        elements = dim.minimum(height, tall) * dim.minimum(width, _BLOCK_SIDE)
        cycles = (elements // code.target.lanes + 2) * (self.formula.cycles + 4)
        return code.kernel("crosswise", blocks.count, cycles)

    def _column(self, rows: Lanes, column: Index, offsets: list[Index]) -> Expr:
        start = offsets[self.turned] + column * self.code.size(self.steps[self.turned])
        return rows.load(self.code.operands[self.turned] + start)

    def _row(self, row: Index, offsets: list[Index]) -> list[Index]:
        pairs = zip(offsets, self.strides, strict=True)
        return [offset + row * self.code.size(each[-2]) for offset, each in pairs]

    def _transpose(self, rows: Lanes, columns: Lanes, offsets: list[Index]) -> None:
        code, side, (height, width) = self.code, rows.width, map(self.code.size, self.shape[-2:])
        picks = [columns.start + lane for lane in range(side)]
        if columns.mask is not None:  # Columns past the end repeat the last, and are never stored.
            picks = [minimum(pick, width - 1) for pick in picks]
        square = code.stack_array(code.operands[self.turned].dtype, side * side)
        for at, row in enumerate(transpose_vectors([self._column(rows, n, offsets) for n in picks])):
            (square + at * side).store(row)
        for number in code.loop(side if rows.mask is None else height - rows.start):
            places, values = self._row(rows.start + number, offsets), square + number * side
            self.formula.store(columns, places, values.load(side), self.steps)

    def _interleave(self, rows: Lanes, offsets: list[Index]) -> None:
        code, side, (width,) = self.code, rows.width, dim.static_shape(self.shape[-1:])
        left = code.index((code.size(self.shape[-2]) - rows.start) * width).to(I32)
        run = interleave_vectors([self._column(rows, column, offsets) for column in range(width)])
        for at, values in enumerate(run):
            mask = None if rows.mask is None else code.iota(side, I32) + at * side < left
            lanes = Lanes(code, at * side, side, mask)
            self.formula.store(lanes, self._row(rows.start, offsets), values, self.steps)
