"""Call size programs from generated code, and turn their failures into errors."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from emery.base.dim import Size
from emery.base.display import printable
from emery.base.dtypes import I64, U8
from emery.base.target import Target
from emery.codegen.constants import constant_bytes, constant_words
from emery.codegen.expr import Expr, Index
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.executable.abi import OVERFLOW_MESSAGE, VALUE_WORDS
from emery.executable.programs import SizeProgram
from emery.export.library.c_structs import Status
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextBuilder
from emery.native.size_interpreter import Header, evaluate_routine
from emery.native.size_programs import program_of_sizes

Symbols = Mapping[str, Index]


class SizeCall:
    """A size program, with a workspace in the context. Its arguments go to `workspace`."""

    def __init__(self, code: ContextBuilder, program: SizeProgram) -> None:
        self._code, self._program = code, program
        words = constant_words(program.words.tolist())
        self.words = code.address_of(words)
        self.workspace = code.words(words, program.workspace_words)
        self.results = self.workspace + program.results_at

    def run(self, symbols: Symbols, arguments: Sequence[Index] = ()) -> None:
        """Emit a run, which stores the symbols' values, and any leading arguments, first."""
        code, program = self._code, self._program
        for position, argument in enumerate(arguments):
            self.workspace[position] = argument
        for position, name in enumerate(program.symbols, program.results_at - len(program.symbols)):
            self.workspace[position] = symbols[name]
        evaluate = evaluate_routine(code.target)
        self.check(code.call(evaluate, self.words, self.workspace, returns=I64))

    def check(self, failed: Expr) -> None:
        """Emit the error for the instruction that failed, unless its number is negative."""
        code = self._code
        tables = map(code.address_of, _message_tables(self._program))
        code.call_checked(_check_routine(code.target), failed, self.workspace, self.words, *tables)


def run_sizes(
    code: ContextBuilder, program: SizeProgram, symbols: Symbols, arguments: Sequence[Index] = ()
) -> list[Expr]:
    """Emit a run of a size program, and return its results."""
    (call := SizeCall(code, program)).run(symbols, arguments)
    return [call.results[index] for index in range(program.values_at - program.results_at)]


def evaluate(code: ContextBuilder, symbols: Symbols, sizes: Iterable[Size]) -> list[Expr]:
    """Emit code that evaluates `sizes`, and fails if any is too large."""
    listed = list(sizes)
    return run_sizes(code, program_of_sizes(listed, is_checked=True), symbols) if listed else []


def _message_tables(program: SizeProgram) -> tuple[Routine, Routine]:
    """The parts of the program's messages, and their texts as consecutive C strings.

    After their count, each part has two words: the instruction whose failure it describes, and
    either the offset of a text, or the complement of the number of an instruction to show.
    """
    words, texts = [], bytearray()
    for instruction, _, *parts in program.failures:
        for part in parts:
            words += [instruction, len(texts) if isinstance(part, str) else ~part]
            if isinstance(part, str):
                texts += printable(part).encode(errors="backslashreplace") + b"\0"
    return constant_words([len(words) // 2, *words]), constant_bytes(bytes(texts))


@functools.cache
def _check_routine(target: Target) -> Routine:
    """Generate `check_sizes(error, failed, workspace, program, message parts, texts)`."""
    code = FallibleBuilder(target)
    failed = code.integer_parameter()
    workspace, program, parts = (code.pointer_parameter(I64) for _ in range(3))
    texts: Pointer = code.pointer_parameter(U8)
    with code.failing(failed >= 0, Status.BAD_SIZES):
        values, has_message = workspace + program[Header.VALUES_AT], code.variable(0)
        for index in code.loop(parts[0]):
            with code.if_(parts[2 * index + 1].eq(failed)):
                part, has_message.value = parts[2 * index + 2], code.index(1)
                with code.if_(part >= 0):
                    code.append_message(texts + part)
                with code.if_(part < 0):
                    code.append_message(values[~part * VALUE_WORDS])
        with code.if_(has_message.value.eq(0)):
            code.append_message(OVERFLOW_MESSAGE)
    return code.finish_ok("check_sizes")
