"""Refuse what the machine's memory could never hold."""

import mmap
import os

from emery.base.errors import LimitError

_PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def check_fits(size: int) -> None:
    """A system that overcommits would grant any size, and end the process when it is used."""
    if size > _PHYSICAL_BYTES:
        raise LimitError(
            f"these sizes need {size:,} bytes of memory, but the machine has {_PHYSICAL_BYTES:,}"
        )
