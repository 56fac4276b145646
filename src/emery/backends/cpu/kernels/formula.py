"""Elementwise formulas: a kernel's whole work, or the epilogue that finishes another's results."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from emery.backends.cpu.kernels.elementwise_ops import COMPUTABLE, ELEMENTWISE_OPS
from emery.backends.cpu.kernels.loops import Lanes
from emery.base.dim import Shape, Size
from emery.base.dtypes import I64
from emery.codegen.expr import Expr, Index
from emery.plan.strides import Access


class Leaf(Enum):
    RESULT = auto()  # What the kernel computed before its epilogue.
    OPERAND = auto()  # Holds the operand's number.
    CONSTANT = auto()  # Holds the bytes, which keep NaN and -0.0 apart from other values.
    SIZE = auto()  # Holds the size.
    POSITION = auto()  # The index along the last axis.


class Instruction(NamedTuple):
    """A leaf, or an operation on earlier terms, which `holds` its attributes."""

    kind: Leaf | str
    dtype: np.dtype
    inputs: tuple[int | None, ...] = ()
    holds: Any = None


@dataclass(frozen=True)
class AttributeRef:
    """Stands for an attribute whose value is that of an earlier term."""

    instruction: int


@dataclass(frozen=True)
class Formula:
    """The last term goes to the last access. Its operands are the last of their kernel's."""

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
        return [access.strides[:-1] for access in self.accesses]

    @property
    def cycles(self) -> int:
        """The rough cost of one vector."""
        computed = (
            ELEMENTWISE_OPS[t.kind].cycles for t in self.instructions if isinstance(t.kind, str)
        )
        return sum(computed) + 2 * len(self.accesses)

    def store(
        self,
        lanes: Lanes,
        offsets: Sequence[Index],
        result: Expr | None = None,
        steps: Sequence[Size] | None = None,
    ) -> None:
        """Evaluate at `lanes` of the row at `offsets`. `steps` default to the last strides."""
        code = lanes.code
        pointers = code.operands[-len(self.accesses) :]
        rows = [pointer + offset for pointer, offset in zip(pointers, offsets, strict=True)]
        steps = steps or [access.strides[-1] for access in self.accesses]
        values: list[Any] = []
        for term in self.instructions:
            match term.kind:
                case Leaf.RESULT:
                    value = result
                case Leaf.OPERAND:
                    value = lanes.load(rows[term.holds], steps[term.holds])
                case Leaf.CONSTANT:
                    as_number = (
                        term.dtype if term.dtype in COMPUTABLE else f"i{term.dtype.itemsize}"
                    )
                    number = np.frombuffer(term.holds, as_number).item()
                    value = code.constant(number, term.dtype, lanes.width)
                case Leaf.SIZE:
                    value = code.index(code.size(term.holds)).to(term.dtype).splat(lanes.width)
                case Leaf.POSITION:
                    value = (code.iota(lanes.width, I64) + lanes.start).to(term.dtype)
                case str(name):
                    operation = ELEMENTWISE_OPS[name]
                    inputs = [None if number is None else values[number] for number in term.inputs]
                    context = [lanes] if operation.takes_lanes else []
                    attributes = {
                        key: values[item.instruction] if isinstance(item, AttributeRef) else item
                        for key, item in term.holds
                    }
                    value = operation.emit(*context, *inputs, **attributes)
            values.append(value)
        lanes.store(rows[-1], values[-1], steps[-1])

    def prefetch(self, lanes: Lanes, offsets: Sequence[Index], rows_ahead: int) -> None:
        """Ask for the same lanes of a later row, in each operand that has dense rows."""
        pointers = lanes.code.operands[-len(self.accesses) :]
        for pointer, offset, (*_, down, across) in zip(
            pointers, offsets, self.strides, strict=True
        ):
            if across == 1 and down != 0:
                (pointer + offset + lanes.start + lanes.code.size(down * rows_ahead)).prefetch()
