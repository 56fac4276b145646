"""Map model files into memory, so that weights are read once, straight to where they are packed."""

import ctypes
import errno
import io
import mmap
import os
import stat
from pathlib import Path

import numpy as np

from emery.base.errors import LimitError, ModelError

_MAP_FIXED = 0x10
_map_at = ctypes.CFUNCTYPE(
    *[ctypes.c_size_t] * 3, *[ctypes.c_int] * 3, ctypes.c_long, use_errno=True
)(("mmap", ctypes.CDLL(None)))


def text_of(contents: bytes | memoryview) -> str:
    """UTF-8, with or without a byte-order mark, and with any system's line ends."""
    return io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig").read()


def _mapped(path: Path, size: int) -> mmap.mmap:
    """Python's own map of a file holds a descriptor, and a model may have thousands of files.

    So the file is laid over an anonymous map, which then owns its pages.
    """
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    with path.open("rb") as file:
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _map_at(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


class MappedFiles:
    def __init__(self) -> None:
        self._maps: dict[Path, tuple[mmap.mmap, os.stat_result]] = {}

    def read(self, path: Path) -> memoryview:
        try:
            path = Path(os.path.realpath(path, strict=True))
            if path not in self._maps:
                status = path.stat()
                if not stat.S_ISREG(status.st_mode):
                    raise ModelError(f"{str(path)!r} is not a file")
                if status.st_size == 0:
                    return memoryview(b"")
                self._maps[path] = _mapped(path, status.st_size), status
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            kind = LimitError if getattr(error, "errno", 0) == errno.ENOMEM else ModelError
            raise kind(f"cannot read {str(path)!r}: {reason}") from None
        return memoryview(self._maps[path][0])

    def check_unchanged(self) -> None:
        """Refuse to read on from a file that was rewritten in place: its pages may be gone."""
        for path, (_, then) in self._maps.items():
            try:
                now = path.stat()
            except OSError:
                continue  # A removed file stays readable through its mapping.
            same_contents = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
            if os.path.samestat(now, then) and not same_contents:
                raise ModelError(f"{str(path)!r} has changed since it was loaded; load it again")

    def path_or_contents(self, path: str) -> str | bytes:
        """`path`, while it still leads to what was read. One file that has gone is still mapped."""
        self.check_unchanged()
        leads_there = os.path.isdir(path) or Path(os.path.realpath(path)) in self._maps
        if leads_there and all(
            file.exists() and os.path.samestat(file.stat(), then)
            for file, (_, then) in self._maps.items()
        ):
            return path
        if len(self._maps) != 1:
            raise ModelError(f"{path!r} has been moved or replaced since it was loaded")
        return bytes(next(iter(self._maps.values()))[0])

    def release_pages(self) -> None:
        """Give back the memory of pages already read. They return from the file if needed."""
        for mapping, _ in self._maps.values():
            mapping.madvise(mmap.MADV_DONTNEED)
