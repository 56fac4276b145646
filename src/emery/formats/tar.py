"""Read the members of a tar archive, gzipped or not. Nothing is written to disk."""

import gzip
import io
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Collection
from typing import Any

from emery.base.errors import LimitError, ModelError
from emery.formats.detection import GZIP_MAGIC
from emery.formats.folders import normalize_name
from emery.formats.unpacking import MAX_MEMBERS, UnpackBudget, check_member_count

_MAX_HEADER_BYTES = 1 << 14  # Including extended headers. A path has at most 4,096 bytes.
_MAX_TOTAL_HEADER_BYTES = MAX_MEMBERS * 4 * tarfile.BLOCKSIZE
_MAX_TRAILING_BYTES = 1 << 26
_TYPICAL_EXPANSION_RATIO = 8


class _BufferStream:
    """Reads a buffer as a file, without the copy that `BytesIO` would make of it."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._position = contents, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < 0:
            raise ValueError("an offset is negative")
        self._position = position

    def read(self, count: int) -> bytes:
        data = bytes(self._contents[self._position :][:count])
        self._position += len(data)
        return data


class _HeaderStream:
    """A stream that limits how much `tarfile` reads as headers.

    By itself, `tarfile` would read extended headers of any length and number.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell
        self._remaining, self._remaining_for_member = _MAX_TOTAL_HEADER_BYTES, _MAX_HEADER_BYTES

    def next_member(self) -> None:
        self._remaining_for_member = min(self._remaining, _MAX_HEADER_BYTES)

    def read(self, count: int) -> bytes:
        if not 0 <= count <= self._remaining_for_member:
            raise LimitError(
                f"the archive's headers take over {_MAX_HEADER_BYTES:,} bytes for one member, "
                f"or {_MAX_TOTAL_HEADER_BYTES:,} in all"
            )
        self._remaining -= count
        self._remaining_for_member -= count
        return bytes(self._stream.read(count))


def read_tar_members(contents: memoryview) -> dict[str, memoryview]:
    """Return the contents of the archive's regular files and hard links, by name."""
    try:
        return _read_members(contents)
    except (tarfile.TarError, OSError, EOFError, ValueError, LookupError, zlib.error) as error:
        raise ModelError(f"the archive is cut short or damaged: {error}") from None
    except OverflowError:
        raise ModelError("the archive is damaged: an offset is out of range") from None


def _read_members(contents: memoryview) -> dict[str, memoryview]:
    stream: Any = _BufferStream(contents)
    is_gzipped = contents[:2] == GZIP_MAGIC
    stream = gzip.GzipFile(fileobj=stream, mode="rb") if is_gzipped else stream
    headers: Any = _HeaderStream(stream)
    budget = UnpackBudget("the archive", len(contents))
    members: dict[str, tarfile.TarInfo] = {}
    extracted: dict[tarfile.TarInfo, memoryview] = {}
    with tarfile.open(fileobj=headers, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            check_member_count(count)
            if member.size < 0 or archive.offset <= member.offset:
                raise tarfile.ReadError("its list of members has no end")
            is_in_place = not (is_gzipped or member.issparse())
            budget.add(0 if is_in_place else max(member.size, archive.offset - member.offset))
            name = posixpath.normpath(member.name)
            if member.islnk() and (linked := members.get(posixpath.normpath(member.linkname))):
                members[name] = linked
            elif member.isfile():
                members[name] = member
                if is_in_place:
                    extracted[member] = contents[member.offset_data :][: member.size]
                # Past a typical ratio, extract only once the total is known to be within the limit.
                elif budget.total <= _TYPICAL_EXPANSION_RATIO * len(contents):
                    extracted[member] = _extract(archive, stream, member)
            headers.next_member()
        if is_gzipped:  # Read to the end, so that gzip verifies its checksum.
            stream.seek(_MAX_TRAILING_BYTES, io.SEEK_CUR)
            if stream.read(1):
                raise LimitError(
                    f"over {_MAX_TRAILING_BYTES:,} bytes follow the archive's last member"
                )
        for member in sorted(
            set(members.values()) - extracted.keys(), key=lambda item: item.offset
        ):
            extracted[member] = _extract(archive, stream, member)
    return {name: extracted[member] for name, member in members.items()}


def _extract(archive: tarfile.TarFile, stream: Any, member: tarfile.TarInfo) -> memoryview:
    """Copy a member's data out of the underlying stream, which has no limit on headers."""
    headers = archive.fileobj
    archive.fileobj = stream
    file: Any = archive.extractfile(member)
    archive.fileobj = headers
    shutil.copyfileobj(file, copy := io.BytesIO())
    return memoryview(copy.getvalue())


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
        return self._members[posixpath.join(self._root, normalize_name(name))]

    def has(self, name: str) -> bool:
        return posixpath.join(self._root, normalize_name(name)) in self._members
