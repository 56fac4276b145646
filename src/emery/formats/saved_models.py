"""The parts of a saved model that every release reads: its source, and how that was loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from emery.executable.container import Container
from emery.formats.folders import MAIN_FILES, Answer, Question

SUFFIX = ".emery"


class SavedSource(NamedTuple):
    """The model that a saved file was compiled from.

    Attributes:
        contents: its main file, or None if it was wholly built in code.
        name: that file's name in the model's folder, if the model was given as a folder.
        answers: what a front end finds when it looks for each of the model's other files.
        edits: the changes that a `ModelData` made to it.
    """

    contents: memoryview | None
    name: str | None
    answers: Mapping[Question, Answer]
    edits: list[Any]


class SavedIndex(NamedTuple):
    """A saved file. `arguments` are those of `emery.load`.

    `compiled` has a section for each target, which only the build `build` can decode.
    """

    container: Container
    source: SavedSource
    arguments: dict[str, Any]
    build: str
    compiled: list[memoryview]


def saved_index(
    source: SavedSource, arguments: dict[str, Any], build: str, compiled: list[memoryview]
) -> dict[str, Any]:
    """The index of a saved file, which `read_saved_index` reads."""
    return {
        "main": source.contents,
        "main_name": source.name,
        "files": [[*question, answer] for question, answer in source.answers.items()],
        "edits": source.edits,
        "arguments": arguments,
        "build": build,
        "compiled": compiled,
    }


def read_saved_index(contents: memoryview, label: str) -> SavedIndex:
    """Check and read a saved file, which may come from anywhere."""
    container = Container(contents, label)
    match container.index(has_records=False):
        case {
            "main": memoryview() | None as main,
            "main_name": str() | None as name,
            "files": list(files),
            "edits": list(edits),
            "arguments": dict(arguments),
            "build": str(build),
            "compiled": list(compiled),
        } if name in (None, *MAIN_FILES) and all(map(_is_answer, files)):
            answers = {(kind, file_name): answer for kind, file_name, answer in files}
            source = SavedSource(main, name, answers, edits)
            return SavedIndex(container, source, arguments, build, compiled)
    raise container.damage_error()


def _is_answer(entry: Any) -> bool:
    match entry:
        case ["has", str(), bool()] | ["read" | "read_external_data", str(), memoryview() | None]:
            return True
    return False
