"""Integers that are stored in 128 bits and computed in 256, so no overflow goes unseen."""

from __future__ import annotations

from dataclasses import dataclass

from emery.base.dtypes import BOOL, I64
from emery.codegen.expr import Expr
from emery.codegen.pointer import Pointer
from emery.codegen.routine import RoutineBuilder

WIDE_WORDS = 2


@dataclass(frozen=True)
class WideInt:
    code: RoutineBuilder
    name: str

    @staticmethod
    def of(word: Expr) -> WideInt:
        return WideInt(word.code, word.code.assign(f"sext {word} to i256"))

    @staticmethod
    def load(place: Pointer) -> WideInt:
        stored = place.code.assign(f"load i128, {place}, align 8")
        return WideInt(place.code, place.code.assign(f"sext i128 {stored} to i256"))

    def store(self, place: Pointer) -> None:
        self.code.statement(f"store i128 {self._cut(128)}, {place}, align 8")

    @property
    def word(self) -> Expr:
        return Expr(self.code, I64, 1, self._cut(64))

    def fits(self, bits: int) -> Expr:
        again = self.code.assign(f"sext i{bits} {self._cut(bits)} to i256")
        return self.compare("eq", WideInt(self.code, again))

    def binary(self, opcode: str, other: WideInt | int) -> WideInt:
        return WideInt(self.code, self.code.assign(f"{opcode} i256 {self.name}, {_name(other)}"))

    def compare(self, relation: str, other: WideInt | int) -> Expr:
        return self.code.emit(f"icmp {relation} i256 {self.name}, {_name(other)}", BOOL)

    def unless(self, condition: Expr, other: WideInt | int) -> WideInt:
        instruction = f"select {condition}, i256 {_name(other)}, i256 {self.name}"
        return WideInt(self.code, self.code.assign(instruction))

    def _cut(self, bits: int) -> str:
        return self.code.assign(f"trunc i256 {self.name} to i{bits}")


def _name(operand: WideInt | int) -> str:
    return operand.name if isinstance(operand, WideInt) else str(operand)
