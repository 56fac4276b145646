"""Routines compiled and loaded into this process."""

from collections.abc import Iterable

from emery.base.target import Target
from emery.codegen.compilation import Compilation, Progress
from emery.codegen.routine import Routine, with_callees
from emery.executable.code import LoadedCode


class JitLibrary:
    """Has the `addresses` of routines, which are valid until it is garbage collected."""

    def __init__(
        self, routines: Iterable[Routine], target: Target, progress: Progress | None = None
    ) -> None:
        routines = with_callees(routines)
        with Compilation(target, progress) as compilation:
            compilation.add(routines)
            self._code = LoadedCode(compilation.image())
        self.addresses = {routine: self._code.addresses[routine.symbol] for routine in routines}
