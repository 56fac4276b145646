"""Integers that are stored in 128 bits and computed in 256, so that overflow is detectable."""

from __future__ import annotations

from dataclasses import dataclass

from emery.base.dtypes import BOOL, I64
from emery.codegen.expr import Expr
from emery.codegen.pointer import Pointer
from emery.codegen.routine import RoutineBuilder


@dataclass(frozen=True)
class WideInt:
    """A signed 256-bit SSA value in generated code."""

    code: RoutineBuilder
    name: str

    @staticmethod
    def of(word: Expr) -> WideInt:
        return WideInt(word.code, word.code.assign(f"sext {word} to i256"))

    @staticmethod
    def load(pointer: Pointer) -> WideInt:
        stored = pointer.code.assign(f"load i128, {pointer}, align 8")
        return WideInt(pointer.code, pointer.code.assign(f"sext i128 {stored} to i256"))

    def store(self, pointer: Pointer) -> None:
        self.code.statement(f"store i128 {self._truncate(128)}, {pointer}, align 8")

    @property
    def word(self) -> Expr:
        """The low 64 bits."""
        return Expr(self.code, I64, 1, self._truncate(64))

    def fits(self, bits: int) -> Expr:
        """Test whether the value fits in a signed integer of this many bits."""
        extended = self.code.assign(f"sext i{bits} {self._truncate(bits)} to i256")
        return self.compare("eq", WideInt(self.code, extended))

    def binary(self, opcode: str, other: WideInt | int) -> WideInt:
        return WideInt(self.code, self.code.assign(f"{opcode} i256 {self.name}, {_name(other)}"))

    def compare(self, relation: str, other: WideInt | int) -> Expr:
        return self.code.emit(f"icmp {relation} i256 {self.name}, {_name(other)}", BOOL)

    def replace_if(self, condition: Expr, other: WideInt | int) -> WideInt:
        """Select `other` if the condition holds, and otherwise this value."""
        instruction = f"select {condition}, i256 {_name(other)}, i256 {self.name}"
        return WideInt(self.code, self.code.assign(instruction))

    def _truncate(self, bits: int) -> str:
        return self.code.assign(f"trunc i256 {self.name} to i{bits}")


def _name(operand: WideInt | int) -> str:
    return operand.name if isinstance(operand, WideInt) else str(operand)
