"""Read the files of a multi-file model, from a directory or from an archive in memory."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from emery.base.errors import ModelError
from emery.formats.files import MappedFiles
from emery.formats.tar import read_tar_members

# Downloads a file of a remote model. It is called with the file's name before that is opened.
Fetch = Callable[[str], object]


class Folder(Protocol):
    """The files of one model, by their names relative to the model's root."""

    def read(self, name: str) -> memoryview: ...

    def has(self, name: str) -> bool: ...


def _normalize_name(name: str) -> str:
    """Normalize a relative file name, and reject one that escapes the model's folder."""
    normalized = posixpath.normpath(name.lstrip("/"))
    if normalized.split("/")[0] == "..":
        raise ModelError(f"{name!r} is outside the model's folder")
    return normalized


class DiskFolder:
    """A model's directory. `path` is None for a model that was given as bytes."""

    def __init__(self, path: Path | None, files: MappedFiles, fetch: Fetch | None = None) -> None:
        self._path, self._files, self._fetch = path and path.absolute(), files, fetch

    def read(self, name: str) -> memoryview:
        if self._path is None:
            raise ModelError(f"the model needs its file {name!r}; load it from its folder")
        if self._fetch:
            self._fetch(_normalize_name(name))
        return self._files.read(self._path / _normalize_name(name))

    def has(self, name: str) -> bool:
        if self._fetch:
            with contextlib.suppress(ModelError):
                self._fetch(_normalize_name(name))
        return self._path is not None and os.path.isfile(self._path / _normalize_name(name))


class TarFolder:
    """A tar archive. The model's root is the outermost directory with one of `main_names`."""

    def __init__(self, contents: memoryview, main_names: Collection[str]) -> None:
        self._members = read_tar_members(contents)
        main_files = [name for name in self._members if posixpath.basename(name) in main_names]
        self._root = posixpath.dirname(
            min(main_files, key=lambda name: name.count("/"), default="")
        )

    def read(self, name: str) -> memoryview:
        if not self.has(name):
            raise ModelError(f"the archive lacks the file {name!r}")
        return self._members[posixpath.join(self._root, _normalize_name(name))]

    def has(self, name: str) -> bool:
        return posixpath.join(self._root, _normalize_name(name)) in self._members
