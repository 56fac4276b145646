"""The elementwise kernel: a formula at every position of a shape. It also copies and fills."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.formula import BoundFormula, Formula, Leaf
from emery.backends.cpu.kernels.loops import (
    Lanes,
    RowLoop,
    StridedLoop,
    axis_strides,
    known_divisor,
    vector_loop,
)
from emery.backends.cpu.kernels.shuffles import interleave_vectors, transpose_vectors
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import I32
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, minimum
from emery.plan.kernel import Kernel
from emery.plan.strides import coalesce


@dataclass(frozen=True)
class Elementwise:
    """Evaluate a formula over a shape. The operands are the formula's.

    Vectors run along the output's contiguous axis. An input that is contiguous along another axis
    is transposed in registers, where that is faster than gathering it.
    """

    shape: Shape
    formula: Formula

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, self.formula.dtypes)
        formula = self.formula.bind(code.operands)
        shape, strides = coalesce(self.shape, self.formula.strides)
        if 1 in strides[-1]:  # The last operand is the output.
            axis = strides[-1].index(1)
            if not dim.always_at_most(shape[axis], tuning.MAX_SCALAR_ROW):
                shape, strides = _move_axis(shape, strides, axis, len(shape) - 1)
        for index, operand in enumerate(strides[:-1]):
            if operand[-1] not in (0, 1) and 1 in operand and strides[-1][-1] == 1:
                reordered = _move_axis(shape, strides, operand.index(1), len(shape) - 2)
                transposing = _TransposingGenerator(code, formula, *reordered, index)
                if transposing.is_profitable:
                    return transposing.generate()
        rows = RowLoop(code, shape, strides)
        for offsets, (lanes,) in rows.iterate():
            formula.store(lanes, offsets, strides=rows.inner_strides)
        cycles = (rows.unit_length // target.lanes + 2) * self.formula.cycles
        cycles += rows.gather_cycles(rows.inner_strides)
        if len(self.formula.instructions) == 1:  # A copy or a fill only waits for memory.
            cycles += rows.miss_cycles(self.formula.dtypes[-1])
        return code.kernel("elementwise", rows.units, cycles)


def _move_axis(
    shape: Shape, strides: list[Shape], axis: int, destination: int
) -> tuple[Shape, list[Shape]]:
    order = [other for other in range(len(shape)) if other != axis]
    order.insert(destination, axis)
    shape, *strides = (tuple(items[index] for index in order) for items in (shape, *strides))
    return shape, strides


class _TransposingGenerator:
    """Emits an elementwise kernel that transposes one input in registers.

    The output is contiguous along the last axis. The input whose index is `transposed` is
    contiguous along the axis before that.

        for outer axes, block of rows, block of columns:        # one unit
            for vector of rows:
                for vector of columns:
                    square = transpose([input[rows, column] for column in columns])
                    for row:
                        output[row, columns] = formula(square[row])

    With very few columns, they are instead interleaved into whole vectors of the output.
    """

    def __init__(
        self,
        code: KernelBuilder,
        bound: BoundFormula,
        shape: Shape,
        strides: list[Shape],
        transposed: int,
    ) -> None:
        self.code, self.shape, self.strides, self.transposed = code, shape, strides, transposed
        self.source = bound.pointers[transposed]
        # This generator loads the transposed input itself, and passes it in as the result.
        instructions = (
            instruction._replace(kind=Leaf.RESULT)
            if (instruction.kind, instruction.payload) == (Leaf.OPERAND, transposed)
            else instruction
            for instruction in bound.formula.instructions
        )
        self.formula = replace(bound.formula, instructions=tuple(instructions)).bind(bound.pointers)
        self.formula_cycles = bound.formula.cycles
        self.inner_strides = [operand[-1] for operand in strides]
        width = shape[-1]
        others = strides[:transposed] + strides[transposed + 1 :]
        # A few planes, such as an image's colors, that are interleaved into one contiguous run.
        self.interleaves = isinstance(width, int) and 0 < width <= tuning.MAX_INTERLEAVED_PLANES
        self.interleaves &= all(operand[-2] == width * operand[-1] for operand in others)
        thin = code.target.lanes // tuning.THIN_TRANSPOSE_DIVISOR
        is_thin = any(dim.always_at_most(size, thin) for size in shape[-2:])
        self.is_profitable = self.interleaves or not is_thin

    def generate(self) -> Kernel:
        code, rank = self.code, len(self.shape)
        *outer, height, width = self.shape
        block_width = tuning.TRANSPOSE_BLOCK
        block_height = (
            block_width**2 // tuning.MAX_INTERLEAVED_PLANES if self.interleaves else block_width
        )
        space = (*outer, dim.ceil_divide(height, block_height), dim.ceil_divide(width, block_width))
        corners = (
            axis_strides(rank - 2, rank, block_height),
            axis_strides(rank - 1, rank, block_width),
        )
        blocks = StridedLoop(
            code, space, [*corners, *((*operand[:-2], 0, 0) for operand in self.strides)]
        )
        for top, left, *offsets in blocks.iterate(code.begin, code.end):
            for rows in self._block_loop(height, top, block_height):
                if self.interleaves:
                    self._interleave(rows, offsets)
                    continue
                for columns in self._block_loop(width, left, block_width):
                    self._transpose(rows, columns, offsets)
        elements = dim.minimum(height, block_height) * dim.minimum(width, block_width)
        cycles = (elements // code.target.lanes + 2) * (self.formula_cycles + 4)
        return code.kernel("elementwise_transposed", blocks.count, cycles)

    def _block_loop(self, size: Size, start: Index, block: int) -> Iterator[Lanes]:
        """Loop over the vectors of the block from `start`, along an axis of this size."""
        count = minimum(self.code.size(size) - start, block)
        return vector_loop(self.code, count, start, math.gcd(known_divisor(size), block))

    def _load_column(self, rows: Lanes, column: Index, offsets: list[Index]) -> Expr:
        stride = self.code.size(self.inner_strides[self.transposed])
        return rows.load(self.source + (offsets[self.transposed] + column * stride))

    def _row_offsets(self, row: Index, offsets: list[Index]) -> list[Index]:
        pairs = zip(offsets, self.strides, strict=True)
        return [offset + row * self.code.size(operand[-2]) for offset, operand in pairs]

    def _transpose(self, rows: Lanes, columns: Lanes, offsets: list[Index]) -> None:
        code, side = self.code, rows.width
        height, width = map(code.size, self.shape[-2:])
        indices = [columns.start + lane for lane in range(side)]
        if columns.mask is not None:  # Columns past the end repeat the last, and are never stored.
            indices = [minimum(index, width - 1) for index in indices]
        square = code.stack_array(self.source.dtype, side * side)
        loaded = [self._load_column(rows, index, offsets) for index in indices]
        for lane, row in enumerate(transpose_vectors(loaded)):
            (square + lane * side).store(row)
        for row_index in code.loop(side if rows.mask is None else height - rows.start):
            row_offsets = self._row_offsets(rows.start + row_index, offsets)
            values = square + row_index * side
            self.formula.store(columns, row_offsets, values.load(side), self.inner_strides)

    def _interleave(self, rows: Lanes, offsets: list[Index]) -> None:
        code, side = self.code, rows.width
        (width,) = dim.static_shape(self.shape[-1:])
        remaining = code.index((code.size(self.shape[-2]) - rows.start) * width).to(I32)
        run = interleave_vectors(
            [self._load_column(rows, column, offsets) for column in range(width)]
        )
        for index, values in enumerate(run):
            mask = None if rows.mask is None else code.iota(side, I32) + index * side < remaining
            lanes = Lanes(code, index * side, side, mask)
            self.formula.store(
                lanes, self._row_offsets(rows.start, offsets), values, self.inner_strides
            )
