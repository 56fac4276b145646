"""Values in generated code. Python's operators on them emit instructions.

Plain numbers mix freely with them, and arithmetic on plain numbers stays in Python, so one
generator serves sizes that are constant and sizes that arrive as arguments.
"""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from emery.base.dtypes import BOOL, F32, F64, I64

if TYPE_CHECKING:
    from emery.codegen.routine import RoutineBuilder

_FLOATS = frozenset((F32, F64))
_ELEMENT_TYPES = {F32: "float", F64: "double", BOOL: "i1"}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


@functools.cache
def type_text(dtype: np.dtype, lanes: int = 1) -> str:
    """The LLVM type of a scalar or a vector, such as `<8 x float>`."""
    # Low-precision floats are only moved and converted, so they are held as integers.
    element = _ELEMENT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def type_suffix(dtype: np.dtype, lanes: int) -> str:
    """The type as it appears in the name of an overloaded intrinsic, such as `v8f32`."""
    element = type_text(dtype).replace("float", "f32").replace("double", "f64")
    return element if lanes == 1 else f"v{lanes}{element}"


def literal_text(number: float, dtype: np.dtype) -> str:
    """The LLVM literal for a number. Integers wrap to 64 bits, and floats are in hexadecimal."""
    if dtype not in _FLOATS:
        return str((int(number) + 2**63) % 2**64 - 2**63)
    with np.errstate(over="ignore"):
        rounded = float(dtype.type(number))
    return "0x" + struct.pack(">d", rounded).hex()


class Expr:
    """An SSA value in generated code: a scalar, or a vector of `lanes` elements.

    `==` and `!=` keep their Python meaning; `eq` and `ne` emit the comparisons.
    """

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: RoutineBuilder, dtype: np.dtype, lanes: int, name: str) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name
        self.type = type_text(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value in generated code is not known yet; use `code.if_`")

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def splat(self, lanes: int) -> Expr:
        if self.lanes == lanes:
            return self
        vector = type_text(self.dtype, lanes)
        first = self.code.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        broadcast = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.code.emit(broadcast, self.dtype, lanes)

    def shuffle(self, indices: range | list[int], second: Expr | None = None) -> Expr:
        """Build a vector of the lanes at `indices`. Those of `second` follow this vector's."""
        if len(indices) == 1:
            return self.code.emit(f"extractelement {self}, i32 {indices[0]}", self.dtype)
        other = f"{self.type} poison" if second is None else second
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        return self.code.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(indices))

    def to(self, dtype: np.dtype) -> Expr:
        """Convert by value. Floats saturate at an integer type's limits, and NaN becomes 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        to_float, widens = dtype in _FLOATS, dtype.itemsize > self.dtype.itemsize
        if self.is_float and not to_float:
            suffixes = f"{type_suffix(dtype, self.lanes)}.{type_suffix(self.dtype, self.lanes)}"
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{suffixes}"
            return self.code.call(name, self, returns=dtype, lanes=self.lanes)
        if self.is_float:
            opcode = "fpext" if widens else "fptrunc"
        elif to_float:
            opcode = "sitofp" if self.is_signed else "uitofp"
        elif widens or self.dtype == BOOL:
            opcode = "sext" if self.is_signed else "zext"
        else:
            opcode = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self._cast(opcode, dtype)

    def to_exact_int(self, dtype: np.dtype) -> Expr:
        """Convert a float that is known to be exactly a value of `dtype`, with no saturation."""
        return self._cast("fptosi", dtype)

    def bitcast(self, dtype: np.dtype) -> Expr:
        return self._cast("bitcast", dtype)

    def bitcast_lanes(self, dtype: np.dtype) -> Expr:
        """Reinterpret the bits as lanes of another width, which changes the number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.emit(f"bitcast {self} to {type_text(dtype, lanes)}", dtype, lanes)

    def binary(self, opcode: str, other: Operand) -> Expr:
        left, right = unify(self, other)
        return self.code.emit(f"{opcode} {left}, {right.name}", left.dtype, left.lanes)

    def __add__(self, other: Operand) -> Expr:
        if self.is_float:
            return self.binary("fadd", other)
        return self if _is_literal(other, 0) else self.binary("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return (
            self
            if _is_literal(other, 1)
            else self.binary("fmul" if self.is_float else "mul", other)
        )

    def __truediv__(self, other: Operand) -> Expr:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Expr:
        """Unsigned division, meant for sizes and positions, which are never negative."""
        return self if _is_literal(other, 1) else self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Expr:
        return self.binary("urem", other)

    def __and__(self, other: Operand) -> Expr:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Expr:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Expr:
        return self.binary("ashr" if self.is_signed else "lshr", other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def __rsub__(self, other: Operand) -> Expr:
        return unify(other, self)[0] - self

    def __rtruediv__(self, other: Operand) -> Expr:
        return unify(other, self)[0] / self

    def __rfloordiv__(self, other: Operand) -> Expr:
        return unify(other, self)[0] // self

    def __neg__(self) -> Expr:
        return self.code.emit(f"fneg {self}", self.dtype, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __lt__(self, other: Operand) -> Expr:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Expr:
        return self._compare("ge", other)

    def eq(self, other: Operand) -> Expr:
        return self._compare("eq", other)

    def ne(self, other: Operand) -> Expr:
        return self._compare("ne", other)

    def in_range(self, limit: Operand) -> Expr:
        """Test `self < limit` as unsigned numbers, which for an index is `0 <= self < limit`."""
        index, limit = unify(self, limit)
        return self.code.emit(f"icmp ult {index}, {limit.name}", BOOL, index.lanes)

    def _compare(self, relation: str, other: Operand) -> Expr:
        left, right = unify(self, other)
        if self.is_float:
            test = f"fcmp {_FLOAT_COMPARISONS[relation]}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.is_signed else "u"
            test = f"icmp {sign}{relation}"
        return self.code.emit(f"{test} {left}, {right.name}", BOOL, left.lanes)

    def _cast(self, opcode: str, dtype: np.dtype) -> Expr:
        instruction = f"{opcode} {self} to {type_text(dtype, self.lanes)}"
        return self.code.emit(instruction, dtype, self.lanes)


Operand: TypeAlias = Expr | float
Index: TypeAlias = Expr | int


def _is_literal(operand: Operand, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def unify(*operands: Operand) -> list[Expr]:
    """Convert operands to one type: numbers take the others' dtype, and scalars are splatted."""
    exprs = [operand for operand in operands if isinstance(operand, Expr)]
    first, lanes = exprs[0], max([expr.lanes for expr in exprs])
    return [
        x.splat(lanes) if isinstance(x, Expr) else first.code.constant(x, first.dtype, lanes)
        for x in operands
    ]


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Choose between two values, lane by lane. Two plain numbers give an i64."""
    if not isinstance(if_true, Expr) and not isinstance(if_false, Expr):
        if_true = condition.code.constant(if_true, I64)
    if_true, if_false = unify(if_true, if_false)
    lanes = max(condition.lanes, if_true.lanes)
    instruction = f"select {condition}, {if_true.splat(lanes)}, {if_false.splat(lanes)}"
    return condition.code.emit(instruction, if_true.dtype, lanes)


def maximum(x: Any, low: Any) -> Any:
    """The larger of the two. A NaN in `x` propagates, and one in `low` is ignored."""
    return select(x < low, low, x) if Expr in (type(x), type(low)) else max(x, low)


def minimum(x: Any, high: Any) -> Any:
    """The smaller of the two. A NaN in `x` propagates, and one in `high` is ignored."""
    return select(x > high, high, x) if Expr in (type(x), type(high)) else min(x, high)


def intrinsic(name: str, *operands: Operand) -> Expr:
    """Call an LLVM intrinsic whose operands and result share a type."""
    first, *rest = unify(*operands)
    full_name = f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}"
    return first.code.call(full_name, first, *rest, returns=first.dtype, lanes=first.lanes)


def fma(a: Operand, b: Operand, addend: Operand) -> Expr:
    """Compute `a * b + addend`: fused if the CPU has FMA, and never by a library call."""
    return intrinsic("fmuladd", a, b, addend)
