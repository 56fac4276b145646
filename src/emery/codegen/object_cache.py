"""Compiled objects on disk. The cache is disposable: any fault in it means compiling again."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs

MAX_CACHE_BYTES = 2**28

_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_FAULTS = OSError, RuntimeError  # The second is for a user who has no home folder.
# The folder may be one that the user keeps other files in.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(code|\w+\.partial)")
# Listing the folder is slow, so this share of the limit is freed, and then written without looking.
_SLACK = 1 / 16

# How much this process may still write to each folder before it looks again.
_room: dict[Path, float] = {}


def read(key: str) -> bytes | None:
    try:
        stored = (path := _path(key)).read_bytes()
    except _FAULTS:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # What is used is kept longest.
    # LLVM's loader crashes on a damaged object, so it never sees an unchecked one.
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(*_FAULTS):
        path, stored = _path(key), _checksum(key, code) + code
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _make_room(path.parent, _on_disk(len(stored))):
            return
        handle, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(stored)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = os.environ.get("EMERY_CACHE_DIR") or _usual_folder()
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.code")


@functools.cache
def _usual_folder() -> str:
    return platformdirs.user_cache_dir("emery")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _make_room(folder: Path, size: int) -> bool:
    slack = MAX_CACHE_BYTES * _SLACK
    if size > slack:
        return False
    if _room.get(folder, 0) < size:
        _trim(folder, MAX_CACHE_BYTES - slack)
        _room[folder] = slack
    _room[folder] -= size
    return True


def _trim(folder: Path, most_bytes: float) -> None:
    """Remove the objects that have gone longest unused. Other processes may be doing the same."""
    found, total = [], 0
    with os.scandir(folder) as entries:
        for entry in filter(lambda entry: _OWN_NAME.fullmatch(entry.name), entries):
            with contextlib.suppress(OSError):
                status = entry.stat()
                found.append((status.st_mtime_ns, status.st_size, entry.path))
    for _, size, path in sorted(found, reverse=True):
        if (total := total + _on_disk(size)) > most_bytes:
            Path(path).unlink(missing_ok=True)
