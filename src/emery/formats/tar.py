"""The files in a tar archive, compressed or not. Nothing is written to disk."""

import gzip
import io
import posixpath
import shutil
import tarfile
import zlib
from typing import Any

from emery.base.errors import LimitError, ModelError
from emery.formats.detection import GZIP_MAGIC
from emery.formats.unpacking import MAX_MEMBERS, Unpacking, check_members

_LONGEST_HEADER = 1 << 14  # With its extensions. A path has at most 4,096 bytes.
_ALL_HEADERS = MAX_MEMBERS * 4 * tarfile.BLOCKSIZE
_MOST_PADDING = 1 << 26
_USUAL_GROWTH = 8


class _Headers:
    """A stream for `tarfile`, which would read extended headers of any length and number."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self._left, self._left_for_member = _ALL_HEADERS, _LONGEST_HEADER

    def next_member(self) -> None:
        self._left_for_member = min(self._left, _LONGEST_HEADER)

    def read(self, count: int) -> bytes:
        if not 0 <= count <= self._left_for_member:
            raise LimitError(
                f"the archive's headers take over {_LONGEST_HEADER:,} bytes for one member, "
                f"or {_ALL_HEADERS:,} in all"
            )
        self._left, self._left_for_member = self._left - count, self._left_for_member - count
        return bytes(self._stream.read(count))


def tar_files(contents: memoryview) -> dict[str, memoryview]:
    try:
        return _files(contents)
    except (tarfile.TarError, OSError, EOFError, ValueError, LookupError, zlib.error) as error:
        raise ModelError(f"the archive is cut short or damaged: {error}") from None
    except OverflowError:
        raise ModelError("the archive is damaged: an offset is out of range") from None


def _files(contents: memoryview) -> dict[str, memoryview]:
    whole: Any = contents.obj
    stream: Any = io.BytesIO(whole) if isinstance(whole, bytes) else whole
    stream.seek(0)
    is_packed = contents[:2] == GZIP_MAGIC
    stream = gzip.GzipFile(fileobj=stream, mode="rb") if is_packed else stream
    headers: Any = _Headers(stream)
    unpacking = Unpacking("the archive", len(contents))
    named: dict[str, tarfile.TarInfo] = {}
    read: dict[tarfile.TarInfo, memoryview] = {}
    with tarfile.open(fileobj=headers, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            check_members(count)
            if member.size < 0 or archive.offset <= member.offset:
                raise tarfile.ReadError("its list of members has no end")
            is_in_place = not (is_packed or member.issparse())
            unpacking.add(0 if is_in_place else max(member.size, archive.offset - member.offset))
            name = posixpath.normpath(member.name)
            if member.islnk() and (linked := named.get(posixpath.normpath(member.linkname))):
                named[name] = linked
            elif member.isfile():
                named[name] = member
                if is_in_place:
                    read[member] = contents[member.offset_data :][: member.size]
                # What grows more than is usual waits until all is known to be within the limit.
                elif unpacking.total <= _USUAL_GROWTH * len(contents):
                    read[member] = _unpacked(archive, stream, member)
            headers.next_member()
        if is_packed:  # Its checksum comes last.
            stream.seek(_MOST_PADDING, io.SEEK_CUR)
            if stream.read(1):
                raise LimitError(f"over {_MOST_PADDING:,} bytes follow the archive's last member")
        for member in sorted(set(named.values()) - read.keys(), key=lambda item: item.offset):
            read[member] = _unpacked(archive, stream, member)
    return {name: read[member] for name, member in named.items()}


def _unpacked(archive: tarfile.TarFile, stream: Any, member: tarfile.TarInfo) -> memoryview:
    headers, archive.fileobj = archive.fileobj, stream
    file: Any = archive.extractfile(member)
    archive.fileobj = headers
    shutil.copyfileobj(file, copy := io.BytesIO())
    return memoryview(copy.getvalue())
