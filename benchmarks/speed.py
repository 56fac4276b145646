"""Time the engines side by side, after checking that they agree."""

import statistics
import time
from typing import NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES, PEERS, Runner

TOLERANCE = 1e-4
_BLOCK_SECONDS = 0.3
_LEAST_RUNS_IN_BLOCK = 3
# Long enough for the last engine's workers to stop spinning.
_PAUSE_SECONDS = 0.15


class Speed(NamedTuple):
    milliseconds: dict[str, float]
    error: float

    @property
    def ratio(self) -> float:
        """The faster peer's time over Emery's."""
        return min(self.milliseconds[peer] for peer in PEERS) / self.milliseconds["emery"]


def relative_error(results: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst difference in any output, as a share of that output's largest value."""
    errors = [
        np.abs(result - wanted).max() / np.abs(wanted).max() if result.shape == wanted.shape else 1
        for result, wanted in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))


def measure_speed(case: Case, engines: list[str], threads: int, rounds: int) -> Speed:
    path, feeds = model_path(case.model), case.feeds()
    runners = {name: ENGINES[name](path, feeds, threads) for name in engines}
    expected = runners["onnxruntime"]()
    own = [runner() for name, runner in runners.items() if name not in PEERS]
    error = float(np.max([relative_error(results, expected) for results in own]))
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(_PAUSE_SECONDS)
            times[name] += _time_block(runner)
    return Speed({name: 1e3 * statistics.median(each) for name, each in times.items()}, error)


def _time_block(runner: Runner) -> list[float]:
    runner()
    times: list[float] = []
    deadline = time.perf_counter() + _BLOCK_SECONDS
    while len(times) < _LEAST_RUNS_IN_BLOCK or time.perf_counter() < deadline:
        started = time.perf_counter()
        runner()
        times.append(time.perf_counter() - started)
    return times
