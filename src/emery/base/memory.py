"""Make a lack of memory an exception."""

from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.errors import LimitError
from emery.base.host import memory_limit

_MOST_BYTES = memory_limit()


def check_memory_fits(size: int) -> None:
    """A system that overcommits would grant any size, and end the process when it is used."""
    if size > _MOST_BYTES and size > (most := memory_limit()):
        raise LimitError(f"these sizes need {size:,} bytes of memory, but the machine has {most:,}")


@contextmanager
def reporting_out_of_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise LimitError(f"there is not enough memory {purpose}{detail}") from None
