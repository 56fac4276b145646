"""Settings of the Python interpreter under which a compile is quicker."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from emery.base import tuning


@contextmanager
def tuned_for_compiling() -> Iterator[None]:
    """Put off full garbage collections, and hand the GIL to LLVM's threads sooner.

    The settings are the whole process's, so the caller must hold `compile_lock`.
    """
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    try:
        gc.set_threshold(*thresholds[:2], max(thresholds[2], tuning.COMPILE_GC_THRESHOLD))
        sys.setswitchinterval(min(interval, tuning.COMPILE_SWITCH_SECONDS))
        yield
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval + 1e-7)  # It is cut down to whole microseconds.
