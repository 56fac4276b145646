"""Notice any change to ranges of this process's memory, mostly without reading them.

Linux 6.7 and later can record which pages are written: userfaultfd write-protects them in its
asynchronous mode, in which a write just lifts the protection, and the PAGEMAP_SCAN ioctl lists the
pages that have lost it. Memory that cannot be tracked like this is hashed at each check.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from emery.base import dim, host
from emery.base.locks import after_fork, fork_safe_lock

# From <linux/userfaultfd.h> and <linux/fs.h>. Each argument of an ioctl is a struct of u64.
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY, _UFFD_API = 1, 0xAA
_UFFD_FEATURE_WP_UNPOPULATED, _UFFD_FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA06, 0xC0606610
_UFFDIO_REGISTER_MODE_WP, _UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
_PM_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2
_SCAN_ARGUMENT_BYTES = 96

_libc = ctypes.CDLL(None)
# It keeps the GIL, which can take milliseconds to get back from a busy thread.
_ioctl = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("ioctl", _libc)
)

_lock = fork_safe_lock()
_watches = weakref.WeakSet["MemoryWatch"]()


class MemoryWatch:
    """Tells which of some ranges, each an address and a size, differ from when it was made.

    The ranges must be readable whenever `changed` is called. In between they may even be freed.
    """

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._ranges, self._contents = ranges, [host.memory_at(*item) for item in ranges]
        self._tracked: list[range] = []
        self._scans: list[ctypes.Array] = []
        self._is_suspect = False  # Whether a write may have happened that the pages do not show.
        with _lock:
            self._track()
            self._digests = list(map(xxhash.xxh3_128_digest, self._contents))
            _watches.add(self)
        weakref.finalize(self, _stop_tracking, self._tracked).atexit = False

    def changed(self) -> list[int]:
        """The indices of the ranges whose bytes have changed."""
        with _lock:
            self._poll()
            self._is_suspect |= b"".join(self._edges) != self._edge_bytes
            compared: Sequence[int] = self._untracked
            if self._is_suspect:
                self._track()
                compared = range(len(self._ranges))
            digest = xxhash.xxh3_128_digest
            changed = [i for i in compared if digest(self._contents[i]) != self._digests[i]]
            self._is_suspect = bool(changed)
            return changed

    def _poll(self) -> None:
        # A scan also fails if the pages are no longer tracked, as after a fork or an munmap.
        if self._scans and not self._is_suspect:
            files = _tracking_files()
            self._is_suspect = not files or any(
                _ioctl(files.pagemap, _PAGEMAP_SCAN, scan) for scan in self._scans
            )

    def _track(self) -> None:
        """Protect the whole pages in each range, and copy its edges, which share their pages."""
        for watch in _watches:  # Protecting a page erases what any other watch would see there.
            watch._poll()
        shared = _shared_mappings() if _tracking_files() else []
        self._untracked, self._edges, self._tracked[:] = list[int](), list[memoryview](), []
        for index, (address, size) in enumerate(self._ranges):
            contents, end = self._contents[index], address + size
            pages = range(dim.round_up(address, host.PAGE_BYTES), end - end % host.PAGE_BYTES)
            if not pages:
                self._edges.append(contents)
            elif any(m.start < end and address < m.stop for m in shared) or not _protect(pages):
                self._untracked.append(index)
            else:
                self._tracked.append(pages)
                self._edges += contents[: pages.start - address], contents[pages.stop - address :]
        self._scans = list(map(_scan_for_a_written_page, self._tracked))
        self._edge_bytes = b"".join(self._edges)


class _TrackingFiles(NamedTuple):
    userfaultfd: int
    pagemap: int


@functools.cache
def _tracking_files() -> _TrackingFiles | None:
    """The descriptors for tracking, or None if the kernel is too old or a sandbox forbids it."""
    if (number := _SYS_USERFAULTFD.get(host.architecture())) is None:
        return None
    if (userfaultfd := _libc.syscall(number, os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)) < 0:
        return None
    features = _UFFD_FEATURE_WP_ASYNC | _UFFD_FEATURE_WP_UNPOPULATED
    try:
        if not _ioctl(userfaultfd, _UFFDIO_API, _struct(_UFFD_API, features, 0)):
            return _TrackingFiles(userfaultfd, os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        pass
    os.close(userfaultfd)
    return None


after_fork(_tracking_files.cache_clear)  # A child's copies refer to its parent's memory.


def _struct(*fields: int) -> ctypes.Array:
    return (ctypes.c_uint64 * len(fields))(*fields)


_found_region = _struct(0, 0, 0)  # Where every scan writes its result, which is not read.


def _scan_for_a_written_page(pages: range) -> ctypes.Array:
    """The `pm_scan_arg` with which PAGEMAP_SCAN returns 0 only if all pages are still protected."""
    where = pages.start, pages.stop, 0
    results = ctypes.addressof(_found_region), 1, 0
    categories = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
    return _struct(_SCAN_ARGUMENT_BYTES, _PM_SCAN_CHECK_WPASYNC, *where, *results, *categories)


def _protect(pages: range) -> bool:
    """Start recording the writes to some pages, and return whether that is possible."""
    if (files := _tracking_files()) is None:
        return False
    register = _struct(pages.start, len(pages), _UFFDIO_REGISTER_MODE_WP, 0)
    protect = _struct(pages.start, len(pages), _UFFDIO_WRITEPROTECT_MODE_WP)
    return not (
        _ioctl(files.userfaultfd, _UFFDIO_REGISTER, register)
        or _ioctl(files.userfaultfd, _UFFDIO_WRITEPROTECT, protect)
    )


def _stop_tracking(tracked: list[range]) -> None:
    """Another watch of these pages then finds its scan failing, and tracks them again."""
    if files := _tracking_files():
        for pages in tracked:
            _ioctl(files.userfaultfd, _UFFDIO_UNREGISTER, _struct(pages.start, len(pages)))


def _shared_mappings() -> list[range]:
    """The addresses that can change without a write to them: through another mapping or process."""
    with open("/proc/self/maps", "rb") as file:
        rows = [line.split(maxsplit=2) for line in file]
    bounds = (span.split(b"-") for span, permissions, _ in rows if permissions.endswith(b"s"))
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]
