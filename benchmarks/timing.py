"""Time functions side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

_BLOCK_SECONDS = 0.3
_MIN_RUNS_IN_BLOCK = 3
# Long enough for the last engine's workers to stop spinning.
PAUSE_SECONDS = 0.15


def median_milliseconds(
    runners: Mapping[str, Callable[[], object]],
    rounds: int,
    block_seconds: float = _BLOCK_SECONDS,
    pause_seconds: float = PAUSE_SECONDS,
) -> dict[str, float]:
    """Time the runners in alternating blocks, so that drift in the machine's speed affects all."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(pause_seconds)
            times[name] += _time_block(runner, block_seconds)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def _time_block(runner: Callable[[], object], seconds: float) -> list[float]:
    runner()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _MIN_RUNS_IN_BLOCK or time.perf_counter() < deadline:
        started = time.perf_counter()
        runner()
        times.append(time.perf_counter() - started)
    return times
