"""Formulas: fused elementwise expressions, which are a whole kernel or another's epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import SymbolTable
from emery.backends.cpu.kernels.elementwise_ops import COMPUTABLE, ELEMENTWISE_OPS
from emery.backends.cpu.kernels.loops import Lanes
from emery.base.dim import Shape, Size
from emery.base.dtypes import I64
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer
from emery.plan.strides import Access


class Leaf(Enum):
    """The kinds of instruction that have no inputs."""

    RESULT = auto()  # What the kernel computed before its epilogue.
    OPERAND = auto()  # An element of the operand whose index the instruction holds.
    CONSTANT = auto()  # Held as bytes, so that NaN equals itself and -0.0 differs from 0.0.
    SIZE = auto()  # The value of the size that the instruction holds.
    POSITION = auto()  # The index along the last axis.


class Instruction(NamedTuple):
    """A leaf, or the name of an operator that is applied to earlier instructions.

    `inputs` are their indices, with None for an absent optional input. `payload` is a leaf's
    value, or an operator's attributes as (name, value) pairs.
    """

    kind: Leaf | str
    dtype: np.dtype
    inputs: tuple[int | None, ...] = ()
    payload: Any = None


@dataclass(frozen=True)
class AttributeRef:
    """An attribute whose value is the result of an earlier instruction."""

    instruction: int


@dataclass(frozen=True)
class Formula:
    """A list of instructions, the last of which is stored to the last operand.

    `accesses` has the dtype and the strides of each operand.
    """

    instructions: tuple[Instruction, ...]
    accesses: tuple[Access, ...]

    @property
    def dtypes(self) -> list[np.dtype]:
        return [access.dtype for access in self.accesses]

    @property
    def strides(self) -> list[Shape]:
        return [access.strides for access in self.accesses]

    @property
    def row_strides(self) -> list[Shape]:
        """Each operand's strides along all axes but the last."""
        return [access.strides[:-1] for access in self.accesses]

    @property
    def cycles(self) -> int:
        """The rough cost of evaluating one vector."""
        names = (item.kind for item in self.instructions if isinstance(item.kind, str))
        return sum(ELEMENTWISE_OPS[name].cycles for name in names) + 2 * len(self.accesses)

    def casts_result_to(self, dtype: np.dtype) -> bool:
        """Whether only Casts to `dtype` read the kernel's result, which can then be in that."""
        readers = [item for item in self.instructions if 0 in item.inputs]
        return bool(readers) and all(item[:2] == ("Cast", dtype) for item in readers)

    def for_any_rows(self, symbols: SymbolTable) -> "Formula":
        """This formula for two axes, with a symbol for the distance between an operand's rows.

        An operand that is the same in every row keeps its stride of zero.
        """
        accesses = (
            Access(dtype, (symbols.add(rows[-1]) if any(rows) else 0, lane_stride))
            for dtype, (*rows, lane_stride) in self.accesses
        )
        return Formula(self.instructions, tuple(accesses))

    def bind(self, pointers: Sequence[Pointer]) -> "BoundFormula":
        """Attach the kernel's pointers to this formula's operands."""
        assert [pointer.dtype for pointer in pointers] == self.dtypes
        return BoundFormula(self, pointers)


@dataclass(frozen=True)
class BoundFormula:
    """A formula with pointers to its operands, which emits its code inside a kernel."""

    formula: Formula
    pointers: Sequence[Pointer]

    def store(
        self,
        lanes: Lanes,
        offsets: Sequence[Index],
        result: Expr | None = None,
        strides: Sequence[Size] | None = None,
    ) -> None:
        """Like `evaluate`, but store the value to the last operand."""
        value = self.evaluate(lanes, offsets, result, strides)
        stride = strides[-1] if strides else self.formula.strides[-1][-1]
        lanes.store(self.pointers[-1] + offsets[-1], value, stride)

    def evaluate(
        self,
        lanes: Lanes,
        offsets: Sequence[Index],
        result: Expr | None = None,
        strides: Sequence[Size] | None = None,
    ) -> Expr:
        """Evaluate the formula for some lanes of a row.

        `offsets` locate the row in each operand, and `result` is the value of `Leaf.RESULT`.
        `strides` are those between lanes, and default to each operand's last.
        """
        code = lanes.code
        rows = [pointer + offset for pointer, offset in zip(self.pointers, offsets, strict=True)]
        strides = strides or [operand[-1] for operand in self.formula.strides]
        values: list[Any] = []
        for kind, dtype, input_indices, payload in self.formula.instructions:
            match kind:
                case Leaf.RESULT:
                    value = result
                case Leaf.OPERAND:
                    value = lanes.load(rows[payload], strides[payload])
                case Leaf.CONSTANT:
                    # LLVM holds a half float as the integer with the same bits.
                    as_number = dtype if dtype in COMPUTABLE else f"i{dtype.itemsize}"
                    number = np.frombuffer(payload, as_number).item()
                    value = code.constant(number, dtype, lanes.width)
                case Leaf.SIZE:
                    value = code.index(code.size(payload)).to(dtype).splat(lanes.width)
                case Leaf.POSITION:
                    value = (code.iota(lanes.width, I64) + lanes.start).to(dtype)
                case str(name):
                    op = ELEMENTWISE_OPS[name]
                    inputs = [None if index is None else values[index] for index in input_indices]
                    context = [lanes] if op.takes_lanes else []
                    attributes = {
                        key: values[item.instruction] if isinstance(item, AttributeRef) else item
                        for key, item in payload
                    }
                    value = op.emit(*context, *inputs, **attributes)
            values.append(value)
        return values[-1]

    def prefetch(self, lanes: Lanes, offsets: Sequence[Index], rows_ahead: int) -> None:
        """Prefetch the same lanes of a later row, in each operand that has contiguous rows."""
        operands = zip(self.pointers, offsets, self.formula.strides, strict=True)
        for pointer, offset, (*_, row_stride, lane_stride) in operands:
            if lane_stride == 1 and row_stride != 0:
                first = pointer + offset + lanes.start
                (first + lanes.code.size(row_stride * rows_ahead)).prefetch()
