"""Where a model comes from, and the arguments that it was loaded with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from emery.base.locks import import_lock
from emery.formats.model_files import ModelFiles

if TYPE_CHECKING:
    from emery.formats.source import Source


class LoadArguments(NamedTuple):
    """The arguments of `emery.load` that a saved model keeps. Their names are in its format."""

    inputs: dict[str, str]
    outputs: Any = None
    precision: str = "f32"
    backend: str = "native"
    assume: Any = ()
    seed: int | None = None
    signature: str | None = None


class Origin(NamedTuple):
    """A model that has not been parsed yet.

    Attributes:
        files: its bytes, or None if it was wholly built in code.
        edits: plain data that describes how `open` changes the model in those files.
        open: parses it, and applies the edits.
    """

    files: ModelFiles | None
    edits: list[Any]
    open: Callable[[], "Source"]


def origin_of_files(files: ModelFiles, arguments: LoadArguments) -> Origin:
    """The origin of a model that is just what its files hold."""

    def parse() -> "Source":
        with import_lock:
            from emery.formats.opening import parse_files
        return parse_files(files, arguments.signature, list(arguments.inputs))

    return Origin(files, [], parse)
