"""Evaluate symbolic sizes, from a list of instructions that one small routine walks."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from enum import IntEnum

from emery.base import dim
from emery.base.dim import Atom, Size
from emery.base.dtypes import I64
from emery.base.errors import LimitError
from emery.base.guards import Relation, Requirement
from emery.codegen.constants import constant_words
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.codegen.target import Target
from emery.codegen.wide_int import WIDE_WORDS, WideInt
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextCode
from emery.export.library.records import Status

Symbols = Mapping[str, Index]

_INSTRUCTION_WORDS = 3
_STORED_BITS, _CHECKED_BITS = 128, 59  # A checked size can still be multiplied by a little.


class Opcode(IntEnum):
    """An instruction is one of these and two operands, which are earlier instructions' numbers."""

    CONSTANT = 0  # The operands are its two halves.
    GIVEN = 1  # The first operand counts among the values that are given.
    CHECKED = 2
    ADD = 3
    MULTIPLY = 4
    DIVIDE = 5
    MIN = 6
    MAX = 7
    BROADCAST = 8


class Values:
    """By their instructions' numbers. One that was not checked may have wrapped."""

    def __init__(self, words: Pointer) -> None:
        self._words = words

    def __getitem__(self, number: Index) -> Expr:
        return self._words[number * WIDE_WORDS]


class Instructions:
    """Each method returns the number of the instruction that gives its result."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._atoms: dict[Atom, int] = {}
        self._given: list[Index] = []

    def size(self, size: Size) -> int:
        terms = []
        for monomial, factor in dim.terms_of(size).items():
            factors = [self._constant(factor)] if factor != 1 or not monomial else []
            terms.append(self.apply(Opcode.MULTIPLY, *factors, *map(self._atom, monomial)))
        return self.apply(Opcode.ADD, *terms)

    def given(self, value: Index) -> int:
        self._given.append(value)
        return self._add(Opcode.GIVEN, len(self._given) - 1, 0)

    def apply(self, operation: Opcode, *operands: int) -> int:
        return functools.reduce(functools.partial(self._add, operation), operands)

    def checked(self, number: int) -> int:
        return self._add(Opcode.CHECKED, number, number)

    def aligned(self, number: int, alignment: int) -> int:
        raised = self.apply(Opcode.ADD, number, self.size(alignment - 1))
        units = self.apply(Opcode.DIVIDE, raised, self.size(alignment))
        return self.apply(Opcode.MULTIPLY, units, self.size(alignment))

    def breach(self, requirement: Requirement) -> int:
        """1 if it is broken, and else 0."""
        left, right, zero, one = map(self.size, (requirement.left, requirement.right, 0, 1))
        if requirement.relation is Relation.AT_LEAST:
            gaps = [self.apply(Opcode.MAX, self._difference(right, left), zero)]
        else:
            may_be_one = requirement.relation is Relation.BROADCAST
            pairs = [(left, right), *[(left, one), (right, one)] * may_be_one]
            gaps = [
                self.apply(Opcode.MAX, self._difference(a, b), self._difference(b, a))
                for a, b in pairs
            ]
        return self.apply(Opcode.MIN, *gaps, one)

    def evaluate(self, code: ContextCode) -> Values:
        program, count = constant_words(itertools.chain(*self._numbers)), len(self._numbers)
        given = code.stack_array(I64, len(self._given))
        values = code.words(program, WIDE_WORDS * count)
        for position, value in enumerate(self._given):
            given[position] = value
        code.attempt(_evaluate(code.target), code.address_of(program), count, given, values)
        return Values(values)

    def _difference(self, left: int, right: int) -> int:
        return self.apply(Opcode.ADD, left, self.apply(Opcode.MULTIPLY, right, self.size(-1)))

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            self._atoms[atom] = (
                self.given(self._symbols[atom.text])
                if atom.kind == "symbol"
                else self.apply(Opcode[atom.kind.upper()], *map(self.size, atom.operands))
            )
        return self._atoms[atom]

    def _constant(self, number: int) -> int:
        if number.bit_length() >= _STORED_BITS:
            raise LimitError(f"a size of an exported model must fit in {_STORED_BITS} bits")
        return self._add(Opcode.CONSTANT, number % 2**64, number >> 64)

    def _add(self, operation: Opcode, first: int, second: int) -> int:
        return self._numbers.setdefault((int(operation), first, second), len(self._numbers))


def evaluate(code: ContextCode, symbols: Symbols, sizes: Iterable[Size]) -> list[Expr]:
    """Fails if any is too large."""
    instructions = Instructions(symbols)
    numbers = [instructions.checked(instructions.size(size)) for size in sizes]
    return list(map(instructions.evaluate(code).__getitem__, numbers)) if numbers else []


@functools.cache
def _evaluate(target: Target) -> Routine:
    """evaluate(error, instructions, their count, given values, values)"""
    code = FallibleBuilder(target)
    program, count = code.pointer_parameter(I64), code.integer_parameter()
    given, values = code.pointer_parameter(I64), code.pointer_parameter(I64)
    for number in code.loop(count):
        instruction, place = program + number * _INSTRUCTION_WORDS, values + number * WIDE_WORDS
        operation = instruction[0]
        with code.if_(operation.eq(Opcode.CONSTANT)):
            WideInt.load(instruction + 1).store(place)
        with code.if_(operation.eq(Opcode.GIVEN)):
            WideInt.of(given[instruction[1]]).store(place)
        with code.if_(operation > Opcode.GIVEN):
            a, b = (WideInt.load(values + instruction[at] * WIDE_WORDS) for at in (1, 2))
            fits = code.variable(a.fits(_CHECKED_BITS) | operation.ne(Opcode.CHECKED))
            for each in (each for each in Opcode if each > Opcode.GIVEN):
                with code.if_(operation.eq(each)):
                    (result := _result(each, a, b)).store(place)
                    fits.value &= result.fits(_STORED_BITS)
            code.fail_if(~fits.value, Status.BAD_SIZES, "these sizes are too large for any machine")
    return code.succeed("evaluate")


def _result(operation: Opcode, a: WideInt, b: WideInt) -> WideInt:
    match operation:
        case Opcode.ADD:
            return a.binary("add", b)
        case Opcode.MULTIPLY:
            return a.binary("mul", b)
        case Opcode.MIN:
            return a.unless(b.compare("slt", a), b)
        case Opcode.MAX:
            return a.unless(b.compare("sgt", a), b)
        case Opcode.BROADCAST:
            return a.unless(a.compare("eq", 1), b)
        case Opcode.DIVIDE:
            return _floor_quotient(a, b)
    return a


def _floor_quotient(a: WideInt, b: WideInt) -> WideInt:
    """A divisor of zero gives zero."""
    is_zero = b.compare("eq", 0)
    quotient = a.binary("sdiv", b.unless(is_zero, 1))
    is_inexact = quotient.binary("mul", b).compare("ne", a)
    was_rounded_up = is_inexact & a.binary("xor", b).compare("slt", 0)
    return quotient.unless(was_rounded_up, quotient.binary("sub", 1)).unless(is_zero, 0)
