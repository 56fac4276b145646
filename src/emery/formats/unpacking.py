"""Limits on what a small file can stand for: compressed, sparse or repeated data."""

from emery.base.errors import LimitError
from emery.base.memory import check_memory_fits

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 4 << 30
MAX_GROWTH = 100  # Files that are large themselves may unpack to this many times their size.


class Unpacking:
    """Counts what one file unpacks to. Each part is counted before any memory is taken for it."""

    def __init__(self, what: str, packed_bytes: int = 0) -> None:
        self._what, self._packed_bytes, self.total = what, packed_bytes, 0

    def add(self, size: int, packed_bytes: int = 0) -> None:
        self._packed_bytes += packed_bytes
        self.total += max(size, 0)
        if self.total > (limit := max(MAX_UNPACKED_BYTES, MAX_GROWTH * self._packed_bytes)):
            raise LimitError(f"{self._what} would take over {limit:,} bytes of memory, unpacked")
        check_memory_fits(self.total)


def check_members(count: int) -> None:
    if count > MAX_MEMBERS:
        raise LimitError(f"the archive has over {MAX_MEMBERS:,} members")
