"""The interpreter of size programs, as generated code.

A program is a header, its instructions, the numbers of the instructions that are its results, and
its phases. Each instruction gives one value, in integers so wide that any overflow is noticed.

The instructions that depend on data are left to phases. A phase runs whenever a step has reported
the values of its symbols, and updates the results that depend on them.
"""

import functools
from collections.abc import Callable
from enum import IntEnum

from emery.base.dtypes import I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine, RoutineBuilder
from emery.codegen.wide_int import WideInt
from emery.executable.abi import VALUE_WORDS

VALUE_BITS = 64 * VALUE_WORDS
_CHECKED_BITS = 59  # Below 64, so that small multiples of a checked size cannot overflow.


class Opcode(IntEnum):
    """An instruction's operation. Unless noted, its operands are earlier instructions' numbers."""

    CONSTANT = 0  # The operands are its low and high 64 bits.
    GIVEN = 1  # The first operand indexes the workspace, or in a phase the reported sizes.
    CHECKED = 2  # Passes its operand on, and fails unless it fits in `_CHECKED_BITS`.
    REQUIRE_EQUAL = 3  # Fails unless its operands are equal.
    LESS = 4  # 1 if the first is less than the second, and otherwise 0.
    ADD = 5
    MULTIPLY = 6
    # The rest are looked up by the names in `dim.FUNCTIONS`.
    DIVIDE = 7
    MIN = 8
    MAX = 9
    BROADCAST = 10


class Header(IntEnum):
    """The words that start a program."""

    INSTRUCTION_COUNT = 0
    RESULTS_AT = 1  # In the workspace, as is the next.
    VALUES_AT = 2
    ENTRY_COUNT = 3  # The leading instructions, which belong to no phase.
    PHASES_AT = 4  # In the program: for each phase, the index of its `PhaseWord`s.
    WORDS = 5


class PhaseWord(IntEnum):
    """The words that start a phase. The indices of the results that it updates follow."""

    BEGIN = 0  # Its range of instructions.
    END = 1
    RESULT_COUNT = 2
    WORDS = 3


class _Field(IntEnum):
    """The words of an instruction."""

    OPCODE = 0
    FIRST = 1
    SECOND = 2
    WORDS = 3


@functools.cache
def evaluate_routine(target: Target) -> Routine:
    """Generate `evaluate(program, workspace)`.

    It returns the number of the instruction that failed, or else -1. The results are then the low
    64 bits of their values.
    """
    code = RoutineBuilder(target)
    program, workspace = code.pointer_parameter(I64), code.pointer_parameter(I64)
    _run_instructions(program, workspace, workspace, 0, program[Header.ENTRY_COUNT])
    store_result = _result_storer(program, workspace)
    for index in code.loop(program[Header.VALUES_AT] - program[Header.RESULTS_AT]):
        store_result(index)
    return code.finish("evaluate", -1)


@functools.cache
def evaluate_phase_routine(target: Target) -> Routine:
    """Generate `evaluate_phase(program, workspace, phase, reported)`, which is like `evaluate`."""
    code = RoutineBuilder(target)
    program, workspace = code.pointer_parameter(I64), code.pointer_parameter(I64)
    phase = program + program[program[Header.PHASES_AT] + code.integer_parameter()]
    reported = code.pointer_parameter(I64)
    _run_instructions(program, workspace, reported, phase[PhaseWord.BEGIN], phase[PhaseWord.END])
    store_result = _result_storer(program, workspace)
    for position in code.loop(phase[PhaseWord.RESULT_COUNT]):
        store_result(phase[position + PhaseWord.WORDS])
    return code.finish("evaluate_phase", -1)


def _run_instructions(
    program: Pointer, workspace: Pointer, given: Pointer, begin: Index, end: Index
) -> None:
    """Emit a run of a range of instructions, which returns the number of one that fails."""
    code, values = program.code, workspace + program[Header.VALUES_AT]
    arguments = program + Header.WORDS, values, given, begin, end
    failed = code.call(_instructions_routine(code.target), *arguments, returns=I64)
    with code.if_(failed >= 0):
        code.ret(failed)


def _result_storer(program: Pointer, workspace: Pointer) -> Callable[[Index], None]:
    """Return a function that emits the copy of one result from its instruction's value."""
    numbers = program + (program[Header.INSTRUCTION_COUNT] * _Field.WORDS + Header.WORDS)
    results, values = (workspace + program[at] for at in (Header.RESULTS_AT, Header.VALUES_AT))

    def store(index: Index) -> None:
        results[index] = values[numbers[index] * VALUE_WORDS]

    return store


@functools.cache
def _instructions_routine(target: Target) -> Routine:
    """Generate `run_instructions(instructions, values, given, begin, end)`."""
    code = RoutineBuilder(target)
    instructions, values, given = (code.pointer_parameter(I64) for _ in range(3))
    begin, end = code.integer_parameter(), code.integer_parameter()
    for number in code.loop(end, begin):
        instruction, destination = (
            instructions + number * _Field.WORDS,
            values + number * VALUE_WORDS,
        )
        opcode = instruction[_Field.OPCODE]
        with code.if_(opcode.eq(Opcode.CONSTANT)):
            WideInt.load(instruction + _Field.FIRST).store(destination)
        with code.if_(opcode.eq(Opcode.GIVEN)):
            WideInt.of(given[instruction[_Field.FIRST]]).store(destination)
        with code.if_(opcode > Opcode.GIVEN):
            a, b = (values + instruction[n] * VALUE_WORDS for n in (_Field.FIRST, _Field.SECOND))
            for candidate in (candidate for candidate in Opcode if candidate > Opcode.GIVEN):
                with code.if_(opcode.eq(candidate)):
                    failed = _apply(candidate, WideInt.load(a), WideInt.load(b), destination)
                    for _ in code.folded_if(failed):
                        code.ret(number)
    return code.finish("run_instructions", -1)


def _apply(opcode: Opcode, a: WideInt, b: WideInt, destination: Pointer) -> Expr | bool:
    """Emit one operation, which stores its value, and return whether it failed."""
    match opcode:
        case Opcode.CHECKED:
            a.store(destination)
            return ~a.fits(_CHECKED_BITS)
        case Opcode.REQUIRE_EQUAL:
            return a.compare("ne", b)
        case Opcode.LESS:
            WideInt.of(select(a.compare("slt", b), 1, 0)).store(destination)
        case Opcode.ADD | Opcode.MULTIPLY:
            (result := a.binary("add" if opcode is Opcode.ADD else "mul", b)).store(destination)
            return ~result.fits(VALUE_BITS)
        case Opcode.DIVIDE:
            _floor_divide(a, b, destination)
        case Opcode.MIN | Opcode.MAX:
            prefers_b = b.compare("slt" if opcode is Opcode.MIN else "sgt", a)
            a.replace_if(prefers_b, b).store(destination)
        case Opcode.BROADCAST:
            a.replace_if(a.compare("eq", 1), b).store(destination)
    return False


def _floor_divide(a: WideInt, b: WideInt, destination: Pointer) -> None:
    """Emit floor division, in which a divisor of zero gives zero."""
    code, is_zero = a.code, b.compare("eq", 0)
    divisor = b.replace_if(is_zero, 1)
    # Wide division goes bit by bit, so the usual case uses the CPU's own instruction.
    with code.if_(is_narrow := a.fits(63) & b.fits(63)):
        WideInt.of(a.word.binary("sdiv", divisor.word)).store(destination)
    with code.if_(~is_narrow):
        a.binary("sdiv", divisor).store(destination)
    quotient = WideInt.load(destination)
    is_inexact = quotient.binary("mul", b).compare("ne", a)
    was_rounded_up = is_inexact & a.binary("xor", b).compare("slt", 0)
    rounded = quotient.replace_if(was_rounded_up, quotient.binary("sub", 1))
    rounded.replace_if(is_zero, 0).store(destination)
