"""Make a lack of memory an exception."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emery.base import cgroups
from emery.base.errors import LimitError


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or a container's share of it."""
    groups = cgroups.settings("memory", ("memory.limit_in_bytes",), ("memory.max",), root)
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(limit for (limit,) in groups)])


_MOST_BYTES = memory_limit()


def check_fits(size: int) -> None:
    """A system that overcommits would grant any size, and end the process when it is used."""
    if size > _MOST_BYTES and size > (most := memory_limit()):
        raise LimitError(f"these sizes need {size:,} bytes of memory, but the machine has {most:,}")


def reserve(size: int) -> mmap.mmap:
    """Zeroed pages, which take no memory until they are touched."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise LimitError(f"the system cannot provide {size:,} bytes of memory") from None


@contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise LimitError(f"there is not enough memory {purpose}{detail}") from None
