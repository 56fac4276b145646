"""The errors that Emery raises on purpose."""

from collections.abc import Collection, Iterable

_MAX_NAMES_LISTED = 8


class Error(Exception):
    """The base of every error that Emery raises on purpose."""


class ModelError(Error):
    """The model, or a fact given about it, is unreadable or invalid."""


class UnsupportedOperatorError(Error):
    """The model uses operators, or forms of them, that Emery lacks."""


class VariableNotFoundError(Error):
    """A name is not one of the model's, or a needed input was not fed."""


class DtypeMismatchError(Error):
    """A tensor does not have the element type that its consumer needs."""


class DimensionMismatchError(Error):
    """Sizes disagree with the model or with each other."""


class BackendError(Error):
    """The backend, instruction set or setting asked for is not available."""


class ExecutionError(Error):
    """A value is invalid at run time, such as an index that is out of range."""


class LimitError(Error):
    """The model or a feed is beyond one of Emery's stated limits."""


def list_names(names: Iterable[str]) -> str:
    """Quote the first few names. `repr` keeps control characters away from terminals."""
    names = list(names)
    shown = ", ".join(map(repr, names[:_MAX_NAMES_LISTED])) or "none"
    hidden = len(names) - _MAX_NAMES_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def suggest_names(name: object, known: Iterable[str]) -> str:
    """Suggest the known names that resemble `name`, or return "" if none does."""
    import difflib  # Only errors need it.

    near = difflib.get_close_matches(str(name), list(known))
    return f"did you mean {list_names(near)}?" if near else ""


def unknown_name_error(kind: str, name: object, known: Iterable[str]) -> VariableNotFoundError:
    """Build the error for a name that the model lacks, with suggestions or a list of its names."""
    if "\0" in str(name):
        return VariableNotFoundError(f"the model has no {kind} named {name!r}, which holds a NUL")
    known = list(known)
    hint = suggest_names(name, known) or f"it has {list_names(known)}"
    return VariableNotFoundError(f"the model has no {kind} named {name!r}; {hint}")


def check_choice(kind: str, given: object, choices: Collection[str]) -> None:
    """Raise `BackendError` unless `given` is one of `choices`."""
    if not isinstance(given, str) or given not in choices:
        hint = suggest_names(given, choices) or f"use {list_names(choices)}"
        raise BackendError(f"unknown {kind}: {given!r}; {hint}")


class error_context:
    """Prefix any error's message with `node`, and convert built-in exceptions to `error_type`.

    Every node of a graph enters a few, and a class is faster than `contextmanager`.
    """

    def __init__(self, node: object, error_type: type[Error] = ModelError) -> None:
        self._node, self._error_type = node, error_type

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        if isinstance(error, Error) and not str(error).startswith(f"{self._node}: "):
            raise type(error)(f"{self._node}: {error}") from None
        if isinstance(error, ValueError | TypeError | IndexError | KeyError | ArithmeticError):
            raise self._error_type(f"{self._node}: {error}") from error
