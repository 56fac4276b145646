"""Build size programs from symbolic sizes and requirements."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Atom, Size
from emery.base.dtypes import I64
from emery.base.errors import LimitError
from emery.base.guards import Relation, Requirement
from emery.executable.abi import VALUE_WORDS
from emery.executable.programs import MISMATCH, SizeProgram
from emery.native.size_interpreter import VALUE_BITS, Header, Opcode

ENTRY = -1  # In place of a phase's number.


class Value:
    """The value of one instruction. Python's operators on values and ints add instructions.

    Its `phase` is the latest of its operands', or `ENTRY` if it does not depend on data.
    """

    __slots__ = ("builder", "number", "phase")

    def __init__(self, builder: SizeProgramBuilder, number: int, phase: int) -> None:
        self.builder, self.number, self.phase = builder, number, phase

    def apply(self, opcode: Opcode, *others: Value | int) -> Value:
        """Fold a binary operation over this value and the others."""
        result = self
        for other in others:
            operand = other if isinstance(other, Value) else self.builder.constant(other)
            phase = max(result.phase, operand.phase)
            result = self.builder.instruction(opcode, result.number, operand.number, phase)
        return result

    def __add__(self, other: Value | int) -> Value:
        return self.apply(Opcode.ADD, other)

    def __mul__(self, other: Value | int) -> Value:
        return self.apply(Opcode.MULTIPLY, other)

    def __sub__(self, other: Value | int) -> Value:
        return self + other * -1

    def __rsub__(self, other: int) -> Value:
        return self * -1 + other

    def __floordiv__(self, other: Value | int) -> Value:
        return self.apply(Opcode.DIVIDE, other)

    def __lt__(self, other: Value | int) -> Value:
        """1 if this value is the smaller, and otherwise 0."""
        return self.apply(Opcode.LESS, other)

    def __gt__(self, other: Value | int) -> Value:
        return (other if isinstance(other, Value) else self.builder.constant(other)) < self

    def differs_from(self, other: Value | int) -> Value:
        return (self < other) + (self > other)

    def min(self, *others: Value | int) -> Value:
        return self.apply(Opcode.MIN, *others)

    def max(self, *others: Value | int) -> Value:
        return self.apply(Opcode.MAX, *others)

    def round_up(self, multiple: int) -> Value:
        return (self + (multiple - 1)) // multiple * multiple

    def checked(self) -> Value:
        """The same value, after a check that small multiples of it fit in 64 bits."""
        return self.apply(Opcode.CHECKED, self)


# A part of an error's message. A size or a value stands for the number that it is at run time.
MessagePart = str | Size | Value


class SizeProgramBuilder:
    """Builds a program that takes `argument_count` arguments. Equal instructions are shared.

    `sizes` is the scope in which symbols get their values from the program's caller.
    """

    def __init__(self, argument_count: int = 0) -> None:
        self._instructions: dict[tuple[int, int, int], Value] = {}
        self._failures: dict[int, list[Any]] = {}
        self._symbols: dict[str, int] = {}  # Each one's index in the workspace.
        self._reported: dict[str, Value] = {}  # The symbols of the phases.
        self._phase_count = 0
        self.arguments = [self.instruction(Opcode.GIVEN, n, 0) for n in range(argument_count)]
        self.sizes = Scope(self, self._symbol)

    def instruction(self, opcode: Opcode, first: int, second: int, phase: int = ENTRY) -> Value:
        if (value := self._instructions.get(key := (opcode, first, second))) is None:
            value = self._instructions[key] = Value(self, len(self._instructions), phase)
        return value

    def add_phase(self, symbols: Iterable[str]) -> int:
        """Add a phase that is given the values of `symbols`, and return its number.

        Where a size has the symbols of several phases, the one added last must run last.
        """
        phase, self._phase_count = self._phase_count, self._phase_count + 1
        for position, name in enumerate(symbols):
            # The second operand is unused, but keeps the phases' instructions distinct.
            given = self.instruction(Opcode.GIVEN, position, 1 + phase, phase)
            self._reported[name] = given.checked()
        return phase

    def constant(self, number: int) -> Value:
        if number.bit_length() >= VALUE_BITS:
            raise LimitError(f"a size must fit in {VALUE_BITS} bits")
        return self.instruction(Opcode.CONSTANT, (number + 2**63) % 2**64 - 2**63, number >> 64)

    def require_equal(
        self, left: Value, right: Value | int, kind: str, message: Iterable[str | int | Value]
    ) -> None:
        """Add a check, which fails with `message`."""
        if left is right:
            return
        # The message's values come first, so that they are known if the check fails.
        parts: list[str | int] = []
        for is_value, run in itertools.groupby(message, lambda part: isinstance(part, Value)):
            items: list[Any] = list(run)
            parts += [item.number for item in items] if is_value else ["".join(map(str, items))]
        number = left.apply(Opcode.REQUIRE_EQUAL, right).number
        self._failures.setdefault(number, [number, kind, *parts])

    def finish(self, results: Iterable[Value] = ()) -> SizeProgram:
        listed = list(results)
        instructions = self._sort_by_phase() if self._phase_count else self._instructions
        count, results_at = len(instructions), len(self.arguments) + len(self._symbols)
        values_at = results_at + len(listed)
        phases = [value.phase for value in self._instructions.values()]
        body = [*itertools.chain(*instructions), *(value.number for value in listed)]
        phases_at = Header.WORDS + len(body)
        header = [count, results_at, values_at, phases.count(ENTRY), phases_at]
        return SizeProgram(
            np.array([*header, *body, *self._phase_words(phases_at, sorted(phases), listed)], I64),
            list(self._symbols),
            results_at,
            values_at,
            values_at + VALUE_WORDS * count,
            list(self._failures.values()),
        )

    def _sort_by_phase(self) -> list[tuple[int, int, int]]:
        """Renumber the values so that each phase's are consecutive, and list the instructions."""
        ordered = sorted(self._instructions.items(), key=lambda item: item[1].phase)
        new = {value.number: number for number, (_, value) in enumerate(ordered)}
        for _, value in ordered:
            value.number = new[value.number]
        for failure in self._failures.values():
            failure[:] = (part if isinstance(part, str) else new[part] for part in failure)
        return [
            (opcode, new[a], new[b]) if opcode > Opcode.GIVEN else (opcode, a, b)
            for (opcode, a, b), _ in ordered
        ]

    def _phase_words(self, start: int, phases: list[int], results: list[Value]) -> list[int]:
        """Lay out the index of the phases at `start`, and then each phase, as `PhaseWord` says."""
        updated: list[list[int]] = [[] for _ in range(self._phase_count)]
        for index, value in enumerate(results):
            if value.phase != ENTRY:
                updated[value.phase].append(index)
        starts, words = [], list[int]()
        for phase, indices in enumerate(updated):
            starts.append(start + self._phase_count + len(words))
            begin, end = bisect.bisect_left(phases, phase), bisect.bisect_right(phases, phase)
            words += begin, end, len(indices), *indices
        return starts + words

    def _symbol(self, name: str) -> Value:
        if name in self._reported:
            return self._reported[name]
        index = self._symbols.setdefault(name, len(self.arguments) + len(self._symbols))
        return self.instruction(Opcode.GIVEN, index, 0)


class Scope:
    """Turns sizes into values, given a function from a symbol's name to its value."""

    def __init__(self, builder: SizeProgramBuilder, symbol: Callable[[str], Value]) -> None:
        self.builder, self.symbol = builder, symbol
        self._sizes: dict[Size, Value] = {}
        self._atoms: dict[Atom, Value] = {}

    def with_symbols(self, symbols: Mapping[str, Value]) -> Scope:
        """A scope in which these symbols have other values."""
        return Scope(self.builder, lambda name: symbols.get(name) or self.symbol(name))

    def __call__(self, size: Size) -> Value:
        if (value := self._sizes.get(size)) is None:
            # In this order, no recursion is needed however deeply the size is nested.
            for atom in () if self._has_atoms(size) else dim.atoms_in_order([size]):
                if atom not in self._atoms:
                    self._atoms[atom] = self._atom(atom)
            value = self._sizes[size] = self._polynomial(size)
        return value

    def largest(self, sizes: Iterable[Size]) -> Value:
        """The maximum of `sizes` and zero. The sizes of a body that is not run may be negative."""
        distinct = dict.fromkeys(sizes)
        constant = max([0, *(size for size in distinct if isinstance(size, int))])
        return self(constant).max(*(self(size) for size in distinct if not isinstance(size, int)))

    def violation(self, requirement: Requirement) -> Value:
        """1 if the requirement is violated, and otherwise 0."""
        left, right = self(requirement.left), self(requirement.right)
        if requirement.relation is Relation.AT_LEAST:
            return left < right
        if requirement.relation is Relation.EQUAL:
            return left.differs_from(right)
        return left.differs_from(right) * left.differs_from(1) * right.differs_from(1)

    def require(
        self, requirements: Iterable[Requirement], sources: Mapping[str, str], kind: str = MISMATCH
    ) -> None:
        """Add a check of each requirement. `sources` says where each symbol got its value."""
        for item in requirements:
            self.fail_if(self.violation(item), kind, item.message(sources))

    def fail_if(self, condition: Value, kind: str, message: Iterable[MessagePart]) -> None:
        self.require_equal(condition, 0, kind, message)

    def require_equal(
        self, left: Value, right: Value | int, kind: str, message: Iterable[MessagePart]
    ) -> None:
        parts = (self(part) if isinstance(part, dim.Symbolic) else part for part in message)
        self.builder.require_equal(left, right, kind, parts)

    def _has_atoms(self, size: Size) -> bool:
        return all(atom in self._atoms for atoms in dim.terms_of(size) for atom in atoms)

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "symbol":
            return self.symbol(atom.text)
        first, *rest = map(self._polynomial, atom.operands)
        return first.apply(Opcode[atom.kind.upper()], *rest)

    def _polynomial(self, size: Size) -> Value:
        terms = []
        for monomial, coefficient in dim.terms_of(size).items():
            factors = [self._atoms[atom] for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.builder.constant(coefficient))
            terms.append(functools.reduce(Value.__mul__, factors))
        return functools.reduce(Value.__add__, terms)


def program_of_sizes(sizes: Iterable[Size], is_checked: bool = False) -> SizeProgram:
    """A program whose results are `sizes`. With `is_checked`, it fails if one is too large."""
    builder = SizeProgramBuilder()
    values = map(builder.sizes, sizes)
    return builder.finish(map(Value.checked, values) if is_checked else values)


def program_of_checks(
    requirements: Iterable[Requirement], sources: Mapping[str, str]
) -> SizeProgram:
    """A program that checks requirements, and has no results."""
    builder = SizeProgramBuilder()
    builder.sizes.require(requirements, sources)
    return builder.finish()
