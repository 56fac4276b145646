"""Time two models against each other. They run in turn, so that drift in speed affects both."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from emery.profiling.measure import timed_rounds

_SECONDS, _MAX_ROUNDS = 1.0, 200


class Speed(NamedTuple):
    """The median times of a run and of its baseline, and the median of their ratios."""

    seconds: float
    baseline_seconds: float
    speedup: float


def compare_speed(run: Callable[[], object], baseline: Callable[[], object]) -> Speed:
    rounds = [(_time(run), _time(baseline)) for _ in timed_rounds(_SECONDS, _MAX_ROUNDS)]
    seconds, baseline_seconds = map(statistics.median, zip(*rounds, strict=True))
    return Speed(seconds, baseline_seconds, statistics.median(b / a for a, b in rounds))


def _time(run: Callable[[], object]) -> float:
    run()  # Bring its weights back into the caches.
    started = time.perf_counter()
    run()
    return time.perf_counter() - started
