"""The kernel that finds the tokens in UTF-8 text, and looks them up.

for string:                                     # one unit
    while bytes remain:
        skip the bytes that are in no token
        scan a run of the others
        if the run is a token: append its index in the vocabulary
"""

import string
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.hash_table import search_string
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I32, I64, U8
from emery.base.target import Target
from emery.codegen.expr import Expr
from emery.codegen.pointer import Pointer, Variable
from emery.plan.kernel import Kernel

# The flags of a byte: it extends a run; it keeps its run from being a token; it starts a character.
_IN_RUN, _SPOILS_RUN, _STARTS_CHARACTER = 1, 2, 4
_WORD_CHARACTERS = f"{string.ascii_letters}{string.digits}_"
_CYCLES_PER_BYTE = 10


def byte_flags(members: str, has_non_ascii: bool, is_whole_word: bool) -> np.ndarray:
    """The flags of each byte, for tokens that are made of these characters."""
    flags = np.zeros(256, U8)
    if is_whole_word:
        flags[list(_WORD_CHARACTERS.encode())] = _IN_RUN | _SPOILS_RUN
    flags[list(members.encode())] = _IN_RUN
    flags[0x80:] = _IN_RUN if has_non_ascii else 0
    flags[np.arange(256) >> 6 != 0b10] |= _STARTS_CHARACTER
    return flags


@dataclass(frozen=True)
class TokenSearch:
    """Find the tokens of each string, which have from `shortest` to `longest` characters.

    Operands: the text, its strings' offsets, `byte_flags`, a string table's slots and records, the
    tokens' indices, and their spans. `marks` are the indices that open and close each span, if any.
    """

    strings: Size
    text_bytes: Size
    shift: int
    shortest: int
    longest: int | None
    is_whole_word: bool
    marks: tuple[int, ...]

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U8, I64, U8, I64, I64, I32, I64])
        text, offsets, flags, slots, records, indices, spans = code.operands
        shift = code.argument(self.shift)
        for row in code.loop(code.end, code.begin):
            first, end = offsets[row] + 2 * row, offsets[row + 1]
            position, count = code.variable(offsets[row]), code.variable(0)
            for mark in self.marks[:1]:
                _append(indices + first, count, code.argument(mark))
            with code.while_true() as scan:
                with code.while_true() as gap:
                    scan.break_if(position.value >= end)
                    gap.break_if(_has(flags[text[position.value].to(I64)], _IN_RUN))
                    position.value += 1
                start = position.value
                with code.if_(self._scan_run(code, text, flags, position, end)):
                    length = position.value - start
                    index = search_string(code, slots, shift, records, text + start, length)
                    _append(indices + first, count, index)
            for mark in self.marks[1:]:
                _append(indices + first, count, code.argument(mark))
            spans[2 * row], spans[2 * row + 1] = first, count.value
        mean_bytes = self.text_bytes // dim.maximum(self.strings, 1)
        return code.kernel("find_tokens", self.strings, _CYCLES_PER_BYTE * mean_bytes + 20)

    def _scan_run(
        self, code: KernelBuilder, text: Pointer, flags: Pointer, position: Variable, end: Expr
    ) -> Expr:
        """Advance `position` past a run, and return whether that is a token."""
        characters, all_flags = code.variable(0), code.variable(code.constant(0, U8))
        with code.while_true() as run:
            flag = flags[text[position.value].to(I64)]
            run.break_if(~_has(flag, _IN_RUN))
            counted = characters.value + _has(flag, _STARTS_CHARACTER).to(I64)
            if self.longest and not self.is_whole_word:
                run.break_if(counted > self.longest)
            characters.value = counted
            all_flags.value |= flag
            position.value += 1
            run.break_if(position.value >= end)
        is_token = characters.value >= self.shortest
        if self.is_whole_word:
            is_token &= ~_has(all_flags.value, _SPOILS_RUN)
            if self.longest:
                is_token &= characters.value <= self.longest
        return is_token


def _has(flags: Expr, flag: int) -> Expr:
    return (flags & flag).ne(0)


def _append(indices: Pointer, count: Variable, index: Expr) -> None:
    indices[count.value] = index.to(I32)
    count.value += 1
