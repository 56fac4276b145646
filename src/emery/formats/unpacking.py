"""Limits against decompression bombs: small files of compressed, sparse or repeated data."""

from emery.base.errors import LimitError
from emery.base.memory import check_memory_fits

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 4 << 30
MAX_EXPANSION_RATIO = 100  # A large file may unpack to this many times its size.


class UnpackBudget:
    """The budget for what one file unpacks to. Add each part before allocating memory for it."""

    def __init__(self, what: str, packed_bytes: int = 0) -> None:
        self._what, self._packed_bytes, self.total = what, packed_bytes, 0

    def add(self, size: int, packed_bytes: int = 0) -> None:
        """Count `size` more unpacked bytes, which come from `packed_bytes` more of the file."""
        self._packed_bytes += packed_bytes
        self.total += max(size, 0)
        limit = max(MAX_UNPACKED_BYTES, MAX_EXPANSION_RATIO * self._packed_bytes)
        if self.total > limit:
            raise LimitError(f"{self._what} would take over {limit:,} bytes of memory, unpacked")
        check_memory_fits(self.total)


def check_member_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise LimitError(f"the archive has over {MAX_MEMBERS:,} members")
