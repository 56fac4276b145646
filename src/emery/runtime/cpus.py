"""How many threads this process can keep busy."""

import contextlib
import math
import os
from pathlib import Path

from emery.base import cgroups

MAX_THREADS = 1024


def default_threads(root: Path = Path("/")) -> int:
    """The least of the CPUs allowed, the cgroup's quota and `OMP_NUM_THREADS`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = cgroups.settings("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",), root)
    limits = [allowed or 1, MAX_THREADS, *(math.ceil(quota / period) for quota, period in quotas)]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)
