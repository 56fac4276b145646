"""Memory-map model files, so that weights are read only once, as they are packed."""

import errno
import io
import os
import stat

from emery.base import host
from emery.base.errors import LimitError, ModelError


def decode_text(contents: bytes | memoryview) -> str:
    """Decode UTF-8, with or without a byte-order mark, and normalize the line endings."""
    return io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig").read()


class MappedFiles:
    """The memory-mapped files of one model."""

    def __init__(self) -> None:
        self._maps: dict[str, tuple[memoryview, os.stat_result]] = {}

    def __len__(self) -> int:
        return len(self._maps)

    def read(self, path: str) -> memoryview:
        """Return a file's contents, mapping it on first use."""
        try:
            path = os.path.realpath(path, strict=True)
            if path not in self._maps:
                status = os.stat(path)
                if not stat.S_ISREG(status.st_mode):
                    raise ModelError(f"{path!r} is not a file")
                if status.st_size == 0:
                    return memoryview(b"")
                self._maps[path] = host.map_file(path), status
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            error_class = LimitError if getattr(error, "errno", 0) == errno.ENOMEM else ModelError
            raise error_class(f"cannot read {path!r}: {reason}") from None
        return self._maps[path][0]

    def check_unchanged(self) -> None:
        """Raise if a file was rewritten in place, since its mapped pages may be gone."""
        for path, (_, loaded) in self._maps.copy().items():
            try:
                current = os.stat(path)
            except OSError:
                continue  # A removed file stays readable through its mapping.
            changed = current.st_size != loaded.st_size or current.st_mtime_ns != loaded.st_mtime_ns
            if changed and os.path.samestat(current, loaded):
                raise ModelError(f"{path!r} has changed since it was loaded; load it again")

    def path_or_contents(self, path: str) -> str | bytes:
        """Return `path` if it still refers to the files that were read.

        Otherwise return the contents of the model's only file, which is still mapped.
        """
        self.check_unchanged()
        resolves = os.path.isdir(path) or os.path.realpath(path) in self._maps
        if resolves and all(
            os.path.exists(file) and os.path.samestat(os.stat(file), loaded)
            for file, (_, loaded) in self._maps.items()
        ):
            return path
        if len(self._maps) != 1:
            raise ModelError(f"{path!r} has been moved or replaced since it was loaded")
        return bytes(next(iter(self._maps.values()))[0])

    def release_pages(self) -> None:
        """Release the resident pages. They are read from the file again if needed."""
        for mapping, _ in self._maps.values():
            host.release_pages(mapping)
