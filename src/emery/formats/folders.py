"""Read the other files of a model that has several."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Literal, Protocol

from emery.base.errors import ModelError
from emery.formats.files import MappedFiles

# The names that a folder's or an archive's main file can have, and the format of each.
MAIN_FILES: dict[str, Literal["SavedModel", "NNEF"]] = {
    "saved_model.pb": "SavedModel",
    "saved_model.pbtxt": "SavedModel",
    "graph.nnef": "NNEF",
}

# Downloads a file of a remote model. It is called with the file's name before that is opened.
Fetch = Callable[[str], object]
# The name of a method of `Folder`, and a file's name; and the result, or None for an error.
Question = tuple[str, str]
Answer = memoryview | bool | None


class Folder(Protocol):
    """The files of one model, by their names relative to the model's root."""

    def read(self, name: str) -> memoryview: ...

    def has(self, name: str) -> bool: ...


class OnnxFolder(Folder, Protocol):
    """A folder that also reads ONNX's external data, which has stricter rules."""

    def read_external_data(self, location: str) -> memoryview: ...


def normalize_name(name: str) -> str:
    """Normalize a relative file name, and reject one that escapes the model's folder."""
    normalized = posixpath.normpath(name.lstrip("/"))
    if normalized.split("/")[0] == "..":
        raise ModelError(f"{name!r} is outside the model's folder")
    return normalized


class DiskFolder:
    """The directory of the file `main_path`, which is None for a model that was given as bytes."""

    def __init__(
        self, main_path: str | None, files: MappedFiles, fetch: Fetch | None = None
    ) -> None:
        self._files, self._fetch = files, fetch
        self._path = None if main_path is None else os.path.realpath(os.path.dirname(main_path))
        # A hub's cache symlinks each file to a folder of blobs, so that folder is allowed too.
        self._target_path = os.path.dirname(os.path.realpath(main_path or ""))

    def read(self, name: str) -> memoryview:
        if self._path is None:
            raise ModelError(f"the model needs its file {name!r}; load it from its folder")
        if self._fetch:
            self._fetch(normalize_name(name))
        return self._files.read(os.path.join(self._path, normalize_name(name)))

    def has(self, name: str) -> bool:
        if self._fetch:
            with contextlib.suppress(ModelError):
                self._fetch(normalize_name(name))
        return self._path is not None and os.path.isfile(f"{self._path}/{normalize_name(name)}")

    def read_external_data(self, location: str) -> memoryview:
        """Read a file that is next to the model, or next to the target of its symlink."""
        if self._path is None:
            raise ModelError(
                f"its data is in the external file {location!r}, so load the model by its path"
            )
        folders = self._path, self._target_path

        def check_inside(path: str) -> str:
            real = os.path.realpath(path)
            if not any(os.path.commonpath([real, folder]) == folder for folder in folders):
                raise ModelError(f"its external data {location!r} is outside the model's folder")
            return real

        beside, beside_target = (os.path.join(folder, location) for folder in folders)
        if self._fetch and not os.path.exists(check_inside(beside)):
            self._fetch(location)
        use_target = os.path.exists(beside_target) and not os.path.exists(beside)
        return self._files.read(check_inside(beside_target if use_target else beside))


class SavedFolder:
    """The files that a saved model holds. It never looks on the disk."""

    def __init__(self, answers: Mapping[Question, Answer]) -> None:
        self._answers = answers

    def read(self, name: str) -> memoryview:
        return self._contents("read", name)

    def has(self, name: str) -> bool:
        return bool(self._answers.get(("has", name)))

    def read_external_data(self, location: str) -> memoryview:
        return self._contents("read_external_data", location)

    def _contents(self, method: str, name: str) -> memoryview:
        if not isinstance(contents := self._answers.get((method, name)), memoryview):
            raise ModelError(f"the file {name!r} could not be read when the model was saved")
        return contents
