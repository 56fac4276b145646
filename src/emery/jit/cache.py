"""Compiled objects on disk. The cache is disposable: any fault in it means compiling again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


class CodeCache:
    def __init__(self) -> None:
        root = os.environ.get("EMERY_CACHE_DIR") or platformdirs.user_cache_dir("emery")
        self._folder = Path(root)

    def read(self, key: str) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        # LLVM's loader crashes on a damaged object, so it never sees an unchecked one.
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return code if digest == _checksum(key, code) else None

    def write(self, key: str, code: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", dir=self._folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, code) + code)
                os.replace(partial, self._path(key))
            finally:
                Path(partial).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.code"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
