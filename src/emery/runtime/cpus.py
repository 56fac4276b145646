"""How many threads this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 1024


def default_threads(root: Path = Path("/")) -> int:
    """The least of the CPUs allowed, the cgroup's quota and `OMP_NUM_THREADS`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed or 1, MAX_THREADS, *_quotas(root)]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)


def _quotas(root: Path) -> Iterator[int]:
    """In CPUs, for this process's cgroup and those above it, in either version's files."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):
                path = root / "sys/fs/cgroup" / controllers / folder
                quota, period = " ".join((path / name).read_text() for name in files).split()
                yield math.ceil(int(quota) / int(period))
