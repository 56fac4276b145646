"""Functions that can fail: they return a status, and leave a message in an error record."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.dtypes import I32, I64, U8
from emery.base.text import printable
from emery.exporting.library.records import MESSAGE_BYTES, Status
from emery.jit.code import Argument, Code, Routine
from emery.jit.data import stored_text
from emery.jit.expr import Expr, select
from emery.jit.memory import Pointer
from emery.jit.target import Target

# Of a message: text, a number, or the address of a string.
Part = str | int | Expr | Pointer


class FailingCode(Code):
    """The first parameter is the error record, which is never null."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.error = self.pointer_parameter(I32)

    def text(self, text: str) -> Pointer:
        return self.refer(stored_text(printable(text)), U8)

    def say(self, *parts: Part) -> None:
        """Add to the message."""
        words = ""
        for part in parts:
            if isinstance(part, str | int):
                words += str(part)
                continue
            self._append(self.text(words), part if isinstance(part, Expr) else None)
            if isinstance(part, Pointer):
                self._append(part)
            words = ""
        if words:
            self._append(self.text(words))

    @contextmanager
    def failing(self, condition: Expr, status: Status) -> Iterator[None]:
        with self.when(condition):
            yield
            self.leave(int(status))

    def fail_if(self, condition: Expr, status: Status, *message: Part) -> None:
        with self.failing(condition, status):
            self.say(*message)

    def attempt(self, routine: Routine, *arguments: Argument) -> None:
        """Call another that can fail, and fail if it does."""
        status = self.status_of(routine, *arguments)
        with self.when(status.ne(Status.OK)):
            self.leave(status)

    def status_of(self, routine: Routine, *arguments: Argument) -> Expr:
        return self.call(routine, self.error, *arguments, returns=I64)

    def succeed(self, name: str) -> Routine:
        return self.finish(name, int(Status.OK))

    def _append(self, text: Pointer, number: Expr | None = None) -> None:
        numbers = (0, 0) if number is None else (1, number)
        self.call_void(_append(self.target), self.error, text, *numbers)


@functools.cache
def _append(target: Target) -> Routine:
    """append(error, text, has a number, number). What does not fit is cut off."""
    code = Code(target)
    message, text = (code.pointer_parameter(I32) + 1).to(U8), code.pointer_parameter(U8)
    has_number, number = code.integer_parameter(), code.integer_parameter()
    plain, numbered = (code.refer(stored_text(form)).address for form in ("%s", "%s%lld"))
    form = code.pointer(select(has_number.ne(0), numbered, plain), U8)
    used = code.call("strlen", message, returns=I64)
    code.call_variadic("snprintf", (message + used, MESSAGE_BYTES - used, form), text, number)
    return code.finish("append")
