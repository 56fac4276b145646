"""Run size programs, and word the errors of those that fail."""

from collections.abc import Mapping, Sequence

import numpy as np

from emery.base.dtypes import I64
from emery.base.errors import DimensionMismatchError, Error, LimitError
from emery.executable.abi import OVERFLOW_MESSAGE, VALUE_WORDS
from emery.executable.programs import GUARD, LIMIT, MISMATCH, SizeProgram
from emery.runtime.memory import address_of
from emery.runtime.native import NativeRuntime


class GuardError(DimensionMismatchError):
    """Sizes fail a shape guard, so a general specialization may accept them."""


_ERRORS: dict[str, type[Error]] = {
    MISMATCH: DimensionMismatchError,
    GUARD: GuardError,
    LIMIT: LimitError,
}


class SizeEvaluator:
    """Runs one size program, from any number of threads at once."""

    def __init__(self, program: SizeProgram, runtime: NativeRuntime) -> None:
        self.program, self._evaluate = program, runtime.evaluate
        self._address = address_of(program.words)
        self._last: tuple[list[int] | None, list[int]] = None, []

    def __call__(self, sizes: Mapping[str, int], arguments: Sequence[int] = ()) -> list[int]:
        """Return the results for these symbols and arguments. The caller must not change them."""
        program = self.program
        given = [*arguments, *map(sizes.__getitem__, program.symbols)]
        last_given, results = self._last
        if given != last_given:
            workspace = np.empty(program.workspace_words, I64)
            try:
                workspace[: program.results_at] = given
            except OverflowError:
                raise LimitError(OVERFLOW_MESSAGE) from None
            self.run_in(workspace)
            results = workspace[program.results_at : program.values_at].tolist()
            self._last = given, results
        return results

    def run_in(self, workspace: np.ndarray) -> None:
        """Run the program in a workspace that holds its arguments and its symbols' values."""
        if (failed := self._evaluate(self._address, address_of(workspace))) >= 0:
            raise self.error(failed, workspace)

    def error(self, instruction: int, workspace: np.ndarray) -> Error:
        """The error for an instruction that failed in this workspace."""
        values = workspace[self.program.values_at :]

        def text(part: str | int) -> str:
            if isinstance(part, str):
                return part
            words = values[part * VALUE_WORDS :][:VALUE_WORDS]
            return str(int.from_bytes(words.tobytes(), "little", signed=True))

        for number, kind, *parts in self.program.failures:
            if number == instruction:
                return _ERRORS[kind]("".join(map(text, parts)))
        return LimitError(OVERFLOW_MESSAGE)
