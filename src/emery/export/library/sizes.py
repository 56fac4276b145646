"""Evaluate symbolic sizes in generated code, by a small interpreter of constant instructions."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from enum import IntEnum

from emery.base import dim
from emery.base.dim import Atom, Size
from emery.base.dtypes import I64
from emery.base.errors import LimitError
from emery.base.guards import Relation, Requirement
from emery.base.target import Target
from emery.codegen.constants import constant_words
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.codegen.wide_int import WIDE_WORDS, WideInt
from emery.export.library.c_structs import Status
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextBuilder

Symbols = Mapping[str, Index]

_STORED_BITS = 64 * WIDE_WORDS
_CHECKED_BITS = 59  # Below 64, so that small multiples of a checked size cannot overflow.


class Opcode(IntEnum):
    """An instruction's operation. Unless noted, its operands are earlier instructions' numbers."""

    CONSTANT = 0  # The operands are its low and high 64 bits.
    GIVEN = 1  # The first operand is an index into the values given at run time.
    CHECKED = 2  # Passes its operand on, and fails unless it fits in `_CHECKED_BITS`.
    ADD = 3
    MULTIPLY = 4
    # The rest are looked up by the names in `dim.FUNCTIONS`.
    DIVIDE = 5
    MIN = 6
    MAX = 7
    BROADCAST = 8


class _Field(IntEnum):
    """The words of an instruction."""

    OPCODE = 0
    FIRST = 1
    SECOND = 2
    WORDS = 3


class SizeValues:
    """The results of a size program, by instruction number. Unchecked ones may have wrapped."""

    def __init__(self, words: Pointer) -> None:
        self._words = words

    def __getitem__(self, number: Index) -> Expr:
        return self._words[number * WIDE_WORDS]


class SizeProgramBuilder:
    """Builds a program that computes sizes, sharing equal instructions.

    Each method that adds instructions returns the number of the one that gives its result.
    """

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._atoms: dict[Atom, int] = {}
        self._given: list[Index] = []

    def size(self, size: Size) -> int:
        terms = []
        for monomial, coefficient in dim.terms_of(size).items():
            factors = [self._constant(coefficient)] if coefficient != 1 or not monomial else []
            terms.append(self.apply(Opcode.MULTIPLY, *factors, *map(self._atom, monomial)))
        return self.apply(Opcode.ADD, *terms)

    def given(self, value: Index) -> int:
        """Add an input whose value is known only at run time."""
        self._given.append(value)
        return self._add(Opcode.GIVEN, len(self._given) - 1, 0)

    def apply(self, opcode: Opcode, *operands: int) -> int:
        """Fold a binary operation over the operands."""
        return functools.reduce(functools.partial(self._add, opcode), operands)

    def checked(self, number: int) -> int:
        return self._add(Opcode.CHECKED, number, number)

    def align_up(self, number: int, alignment: int) -> int:
        padded = self.apply(Opcode.ADD, number, self.size(alignment - 1))
        units = self.apply(Opcode.DIVIDE, padded, self.size(alignment))
        return self.apply(Opcode.MULTIPLY, units, self.size(alignment))

    def violation(self, requirement: Requirement) -> int:
        """Compute 1 if the requirement is violated, and otherwise 0."""
        left, right, zero, one = map(self.size, (requirement.left, requirement.right, 0, 1))
        # No gap is negative, and the requirement holds if any of them is zero.
        if requirement.relation is Relation.AT_LEAST:
            gaps = [self.apply(Opcode.MAX, self._difference(right, left), zero)]
        else:
            pairs = [(left, right)]
            if requirement.relation is Relation.BROADCAST:
                pairs += [(left, one), (right, one)]
            gaps = [
                self.apply(Opcode.MAX, self._difference(a, b), self._difference(b, a))
                for a, b in pairs
            ]
        return self.apply(Opcode.MIN, *gaps, one)

    def evaluate(self, code: ContextBuilder) -> SizeValues:
        """Emit code that runs the program, and return its results."""
        program, count = constant_words(itertools.chain(*self._numbers)), len(self._numbers)
        given = code.stack_array(I64, len(self._given))
        values = code.words(program, WIDE_WORDS * count)
        for position, value in enumerate(self._given):
            given[position] = value
        code.call_checked(
            _evaluate_routine(code.target), code.address_of(program), count, given, values
        )
        return SizeValues(values)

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

    def _add(self, opcode: Opcode, first: int, second: int) -> int:
        return self._numbers.setdefault((int(opcode), first, second), len(self._numbers))


def evaluate(code: ContextBuilder, symbols: Symbols, sizes: Iterable[Size]) -> list[Expr]:
    """Emit code that evaluates `sizes`, and fails if any is too large."""
    instructions = SizeProgramBuilder(symbols)
    numbers = [instructions.checked(instructions.size(size)) for size in sizes]
    return list(map(instructions.evaluate(code).__getitem__, numbers)) if numbers else []


@functools.cache
def _evaluate_routine(target: Target) -> Routine:
    """Generate the interpreter: `evaluate(error, instructions, count, given, values)`."""
    code = FallibleBuilder(target)
    program, count = code.pointer_parameter(I64), code.integer_parameter()
    given, values = code.pointer_parameter(I64), code.pointer_parameter(I64)
    for number in code.loop(count):
        instruction, destination = program + number * _Field.WORDS, values + number * WIDE_WORDS
        opcode = instruction[_Field.OPCODE]
        with code.if_(opcode.eq(Opcode.CONSTANT)):
            WideInt.load(instruction + _Field.FIRST).store(destination)
        with code.if_(opcode.eq(Opcode.GIVEN)):
            WideInt.of(given[instruction[_Field.FIRST]]).store(destination)
        with code.if_(opcode > Opcode.GIVEN):
            a, b = (
                WideInt.load(values + instruction[field] * WIDE_WORDS)
                for field in (_Field.FIRST, _Field.SECOND)
            )
            fits = code.variable(a.fits(_CHECKED_BITS) | opcode.ne(Opcode.CHECKED))
            for candidate in (candidate for candidate in Opcode if candidate > Opcode.GIVEN):
                with code.if_(opcode.eq(candidate)):
                    (result := _apply_opcode(candidate, a, b)).store(destination)
                    fits.value &= result.fits(_STORED_BITS)
            code.fail_if(~fits.value, Status.BAD_SIZES, "these sizes are too large for any machine")
    return code.finish_ok("evaluate")


def _apply_opcode(opcode: Opcode, a: WideInt, b: WideInt) -> WideInt:
    match opcode:
        case Opcode.ADD:
            return a.binary("add", b)
        case Opcode.MULTIPLY:
            return a.binary("mul", b)
        case Opcode.MIN:
            return a.replace_if(b.compare("slt", a), b)
        case Opcode.MAX:
            return a.replace_if(b.compare("sgt", a), b)
        case Opcode.BROADCAST:
            return a.replace_if(a.compare("eq", 1), b)
        case Opcode.DIVIDE:
            return _floor_divide(a, b)
    return a  # CHECKED


def _floor_divide(a: WideInt, b: WideInt) -> WideInt:
    """Emit floor division, in which a divisor of zero gives zero."""
    is_zero = b.compare("eq", 0)
    quotient = a.binary("sdiv", b.replace_if(is_zero, 1))
    is_inexact = quotient.binary("mul", b).compare("ne", a)
    was_rounded_up = is_inexact & a.binary("xor", b).compare("slt", 0)
    return quotient.replace_if(was_rounded_up, quotient.binary("sub", 1)).replace_if(is_zero, 0)
