"""The errors that Emery raises on purpose."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

_NAMES_LISTED = 8


class Error(Exception):
    """The base of every error that Emery raises on purpose."""


class ModelError(Error):
    """The model, or a fact given about it, cannot be read or makes no sense."""


class UnsupportedOperatorError(Error):
    """The model uses operators, or forms of them, that Emery lacks."""


class VariableNotFoundError(Error):
    """A name is not one of the model's, or a needed input was not fed."""


class DtypeMismatchError(Error):
    """A tensor has another element type than its reader needs."""


class DimensionMismatchError(Error):
    """Sizes disagree with the model or with each other."""


class BackendError(Error):
    """The backend, instruction set or setting asked for is not available."""


class ExecutionError(Error):
    """The values met while running are invalid, such as an index out of range."""


class LimitError(Error):
    """The model or a feed is beyond one of Emery's stated limits."""


def list_names(names: Iterable[str]) -> str:
    """Quote the first few names. `repr` keeps control characters away from terminals."""
    names = list(names)
    shown = ", ".join(map(repr, names[:_NAMES_LISTED])) or "none"
    hidden = len(names) - _NAMES_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def near_names(name: object, known: Iterable[str]) -> str:
    """A suggestion, or nothing if no name is near."""
    near = difflib.get_close_matches(str(name), list(known))
    return f"did you mean {list_names(near)}?" if near else ""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> VariableNotFoundError:
    if "\0" in str(name):
        return VariableNotFoundError(f"the model has no {kind} named {name!r}, which holds a NUL")
    known = list(known)
    hint = near_names(name, known) or f"it has {list_names(known)}"
    return VariableNotFoundError(f"the model has no {kind} named {name!r}; {hint}")


def check_choice(kind: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        hint = near_names(given, choices) or f"use {list_names(choices)}"
        raise BackendError(f"unknown {kind}: {given!r}; {hint}")


@contextmanager
def error_context(node: object, malformed: type[Error] = ModelError) -> Iterator[None]:
    """Name `node` in any error. NumPy's and Python's own complaints become `malformed`."""
    try:
        yield
    except Error as error:
        if str(error).startswith(f"{node}: "):
            raise
        raise type(error)(f"{node}: {error}") from None
    except (ValueError, TypeError, IndexError, KeyError, ArithmeticError) as error:
        raise malformed(f"{node}: {error}") from error
