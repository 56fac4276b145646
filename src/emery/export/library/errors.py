"""Generated functions that can fail: they return a status, and fill in an error record."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.display import printable
from emery.base.dtypes import I32, I64, U8
from emery.base.target import Target
from emery.codegen.constants import constant_string
from emery.codegen.expr import Expr, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Argument, Routine, RoutineBuilder
from emery.export.library.c_structs import MESSAGE_BYTES, ErrorRecord, Status

# A part of a message: text, a number, or a pointer to a C string.
MessagePart = str | int | Expr | Pointer


class FallibleBuilder(RoutineBuilder):
    """Builds a routine that returns a `Status`. Its first parameter is a non-null error record."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.error = self.pointer_parameter(I32)

    def text(self, text: str) -> Pointer:
        """A constant C string, with unprintable characters escaped."""
        return self.address_of(constant_string(printable(text)), U8)

    def append_message(self, *parts: MessagePart) -> None:
        """Emit code that appends to the error message."""
        pending = ""
        for part in parts:
            if isinstance(part, str | int):
                pending += str(part)
                continue
            self._append(self.text(pending), part if isinstance(part, Expr) else None)
            if isinstance(part, Pointer):
                self._append(part)
            pending = ""
        if pending:
            self._append(self.text(pending))

    def append_formatted(self, format_string: Pointer, *arguments: Argument) -> None:
        """Emit code that appends to the error message, as `printf` would."""
        _append_formatted(self.error, format_string, *arguments)

    @contextmanager
    def failing(self, condition: Expr, status: Status) -> Iterator[None]:
        """If the condition holds, run the block's code and then return `status`."""
        with self.if_(condition):
            yield
            self.ret(int(status))

    def fail_if(self, condition: Expr, status: Status, *message: MessagePart) -> None:
        with self.failing(condition, status):
            self.append_message(*message)

    def call_checked(self, routine: Routine, *arguments: Argument) -> None:
        """Call another fallible routine, and return its status if it fails."""
        status = self.call_for_status(routine, *arguments)
        with self.if_(status.ne(Status.OK)):
            self.ret(status)

    def call_for_status(self, routine: Routine, *arguments: Argument) -> Expr:
        return self.call(routine, self.error, *arguments, returns=I64)

    def finish_ok(self, label: str) -> Routine:
        """Finish the routine by returning `Status.OK`."""
        return self.finish(label, int(Status.OK))

    def _append(self, text: Pointer, number: Expr | None = None) -> None:
        numbers = (0, 0) if number is None else (1, number)
        self.call_void(_append_routine(self.target), self.error, text, *numbers)


@functools.cache
def _append_routine(target: Target) -> Routine:
    """Generate `append(error, text, has_number, number)`, which truncates what does not fit."""
    code = RoutineBuilder(target)
    error, text = code.pointer_parameter(I32), code.pointer_parameter(U8)
    has_number, number = code.integer_parameter(), code.integer_parameter()
    plain, numbered = (code.address_of(constant_string(form)).address for form in ("%s", "%s%lld"))
    format_string = code.pointer(select(has_number.ne(0), numbered, plain), U8)
    _append_formatted(error, format_string, text, number)
    return code.finish("append")


def _append_formatted(error: Pointer, format_string: Pointer, *arguments: Argument) -> None:
    message = (error + ErrorRecord.MESSAGE).to(U8)
    used = error.code.call("strlen", message, returns=I64)
    fixed = message + used, MESSAGE_BYTES - used, format_string
    error.code.call_variadic("snprintf", fixed, *arguments)
