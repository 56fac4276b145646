"""The files of a model that has several: in a folder, or in an archive that is never unpacked."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from emery.base.errors import ModelError
from emery.formats.files import MappedFiles
from emery.formats.tar import tar_files

# Called with a file's name before it is opened, for models that live elsewhere.
Fetch = Callable[[str], object]


class Folder(Protocol):
    def read(self, name: str) -> memoryview: ...

    def has(self, name: str) -> bool: ...


def _inside(name: str) -> str:
    plain = posixpath.normpath(name.lstrip("/"))
    if plain.split("/")[0] == "..":
        raise ModelError(f"{name!r} lies outside the model's folder")
    return plain


class DiskFolder:
    """A model that came as bytes has no `path`."""

    def __init__(self, path: Path | None, files: MappedFiles, fetch: Fetch | None = None) -> None:
        self._path, self._files, self._fetch = path and path.absolute(), files, fetch

    def read(self, name: str) -> memoryview:
        if self._path is None:
            raise ModelError(f"the model needs its file {name!r}; load it from its folder")
        if self._fetch:
            self._fetch(_inside(name))
        return self._files.read(self._path / _inside(name))

    def has(self, name: str) -> bool:
        if self._fetch:
            with contextlib.suppress(ModelError):
                self._fetch(_inside(name))
        return self._path is not None and os.path.isfile(self._path / _inside(name))


class Archive:
    """A tar file. The model's folder is the outermost that holds one of `main_names`."""

    def __init__(self, contents: memoryview, main_names: Collection[str]) -> None:
        self._members = tar_files(contents)
        mains = [name for name in self._members if posixpath.basename(name) in main_names]
        self._root = posixpath.dirname(min(mains, key=lambda name: name.count("/"), default=""))

    def read(self, name: str) -> memoryview:
        if not self.has(name):
            raise ModelError(f"the archive lacks the file {name!r}")
        return self._members[posixpath.join(self._root, _inside(name))]

    def has(self, name: str) -> bool:
        return posixpath.join(self._root, _inside(name)) in self._members
