"""The one module that asks the operating system for CPUs, memory, mappings and fork hooks."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import resource
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from emery.base.dtypes import U8
from emery.base.errors import LimitError

MAX_THREADS = 1024
PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = 2**21

_MAP_FIXED = 0x10
# libc's `void *mmap(address, size, protection, flags, descriptor, offset)`.
_mmap = ctypes.CFUNCTYPE(
    *[ctypes.c_size_t] * 3, *[ctypes.c_int] * 3, ctypes.c_long, use_errno=True
)(("mmap", ctypes.CDLL(None)))


def architecture() -> str:
    """The operating system's name for the CPU's architecture, such as `x86_64`."""
    return platform.machine()


def default_threads(root: Path = Path("/")) -> int:
    """The default thread count: the minimum of CPU affinity, cgroup quota and `OMP_NUM_THREADS`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",), root)
    limits = [allowed or 1, MAX_THREADS, *(math.ceil(quota / period) for quota, period in quotas)]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)


def memory_limit(root: Path = Path("/")) -> int:
    """The bytes of physical memory, or the cgroup's limit if that is lower."""
    groups = _cgroup_limits("memory", ("memory.limit_in_bytes",), ("memory.max",), root)
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(limit for (limit,) in groups)])


def has_address_space_limit() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def map_anonymous(size: int) -> mmap.mmap:
    """Map zeroed pages, which take no physical memory until they are touched."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise LimitError(f"the system cannot provide {size:,} bytes of memory") from None


class FileMapping(mmap.mmap):
    """A read-only mapping of a file, whose pages can be dropped and read again."""


def map_file(path: Path, size: int) -> FileMapping:
    """Map a file read-only, without keeping its descriptor open.

    Python's `mmap` of a file holds a descriptor, and a model may have thousands of files. So the
    file is mapped over an anonymous mapping, which then owns its pages.
    """
    mapping = FileMapping(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, U8).ctypes.data
    with path.open("rb") as file:
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


def release_pages(data: object) -> None:
    """If an array or a buffer lies in a file mapping, drop all that mapping's resident pages.

    They are read again if they are needed. Any other memory is left alone.
    """
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    if isinstance(data, FileMapping):
        with contextlib.suppress(OSError):  # Locked pages stay.
            data.madvise(mmap.MADV_DONTNEED)


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for transparent huge pages, where the system has them."""
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def protect_page(address: int) -> None:
    """Make a page a guard page, so that any access to it faults."""
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE_BYTES), 0):
        raise LimitError("the system allows no more guard pages")


def after_fork(in_child: Callable[[], object]) -> None:
    """Call `in_child` in the child after each fork."""
    os.register_at_fork(after_in_child=in_child)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call `before` ahead of each fork, and `after` in both the parent and the child."""
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _cgroup_limits(
    controller: str, files_v1: Sequence[str], files_v2: Sequence[str], root: Path
) -> Iterator[list[int]]:
    """Yield the numbers in the limit files of this process's cgroup and of each ancestor.

    A group that sets no limit is skipped.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):
                path = root / "sys/fs/cgroup" / controllers / folder
                texts = [(path / n).read_text() for n in (files_v1 if controllers else files_v2)]
                if min(numbers := list(map(int, " ".join(texts).split()))) > 0:
                    yield numbers
