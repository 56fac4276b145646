"""The code cache: compiled objects on disk. Any failure to use it only means compiling again."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs

from emery.base.dim import round_up

MAX_CACHE_BYTES = 2**28

_DIGEST_BYTES = hashlib.sha256().digest_size
_DISK_BLOCK_BYTES = 4096
_IGNORED_ERRORS = OSError, RuntimeError  # The second is for a user who has no home folder.
# Only files with such names are evicted, since the user may keep others in the folder.
_CACHE_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(code|\w+\.partial)")
# Listing the folder is slow, so eviction frees this fraction of the limit for later writes.
_SLACK = 1 / 16

# The bytes that this process may still write to each folder before it evicts again.
_write_budgets: dict[Path, float] = {}


def read(key: str) -> bytes | None:
    """Return the cached object for `key`, or None if it is missing or damaged."""
    try:
        stored = (path := _path(key)).read_bytes()
    except _IGNORED_ERRORS:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by modification time.
    # LLVM's loader crashes on a damaged object, so it never sees an unchecked one.
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Cache an object atomically, or do nothing if that is not possible."""
    with contextlib.suppress(*_IGNORED_ERRORS):
        path, stored = _path(key), _checksum(key, code) + code
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _reserve_space(path.parent, _size_on_disk(len(stored))):
            return
        handle, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(stored)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = os.environ.get("EMERY_CACHE_DIR") or _default_folder()
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.code")


@functools.cache
def _default_folder() -> str:
    return platformdirs.user_cache_dir("emery")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _size_on_disk(size: int) -> int:
    return round_up(size, _DISK_BLOCK_BYTES)


def _reserve_space(folder: Path, size: int) -> bool:
    """Account for `size` more bytes, evicting if needed. Return False if that is too large."""
    slack = MAX_CACHE_BYTES * _SLACK
    if size > slack:
        return False
    if _write_budgets.get(folder, 0) < size:
        _evict(folder, MAX_CACHE_BYTES - slack)
        _write_budgets[folder] = slack
    _write_budgets[folder] -= size
    return True


def _evict(folder: Path, max_bytes: float) -> None:
    """Remove the least recently used objects. Other processes may be doing the same."""
    found, total = [], 0
    with os.scandir(folder) as entries:
        for entry in filter(lambda entry: _CACHE_FILE_NAME.fullmatch(entry.name), entries):
            with contextlib.suppress(OSError):
                status = entry.stat()
                found.append((status.st_mtime_ns, status.st_size, entry.path))
    for _, size, path in sorted(found, reverse=True):
        if (total := total + _size_on_disk(size)) > max_bytes:
            Path(path).unlink(missing_ok=True)
