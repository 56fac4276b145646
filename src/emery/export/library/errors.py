"""Functions that can fail: they return a status, and leave a message in an error record."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.display import printable
from emery.base.dtypes import I32, I64, U8
from emery.codegen.constants import constant_string
from emery.codegen.expr import Expr, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Argument, Routine, RoutineBuilder
from emery.codegen.target import Target
from emery.export.library.records import MESSAGE_BYTES, Status

# Of a message: text, a number, or the address of a string.
Part = str | int | Expr | Pointer


class FallibleBuilder(RoutineBuilder):
    """The first parameter is the error record, which is never null."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.error = self.pointer_parameter(I32)

    def text(self, text: str) -> Pointer:
        return self.address_of(constant_string(printable(text)), U8)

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
        with self.if_(condition):
            yield
            self.ret(int(status))

    def fail_if(self, condition: Expr, status: Status, *message: Part) -> None:
        with self.failing(condition, status):
            self.say(*message)

    def attempt(self, routine: Routine, *arguments: Argument) -> None:
        """Call another that can fail, and fail if it does."""
        status = self.status_of(routine, *arguments)
        with self.if_(status.ne(Status.OK)):
            self.ret(status)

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
    code = RoutineBuilder(target)
    message, text = (code.pointer_parameter(I32) + 1).to(U8), code.pointer_parameter(U8)
    has_number, number = code.integer_parameter(), code.integer_parameter()
    plain, numbered = (code.address_of(constant_string(form)).address for form in ("%s", "%s%lld"))
    form = code.pointer(select(has_number.ne(0), numbered, plain), U8)
    used = code.call("strlen", message, returns=I64)
    code.call_variadic("snprintf", (message + used, MESSAGE_BYTES - used, form), text, number)
    return code.finish("append")
