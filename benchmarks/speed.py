"""Time the engines side by side, after checking that they agree."""

import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES, PEERS, Runner
from benchmarks.exact import outputs_in_f64

TOLERANCE = 1e-4
_BLOCK_SECONDS = 0.3
_MIN_RUNS_IN_BLOCK = 3
# Long enough for the last engine's workers to stop spinning.
PAUSE_SECONDS = 0.15


class Speed(NamedTuple):
    """Each engine's time and error on one case."""

    milliseconds: dict[str, float]
    errors: dict[str, float]  # Against onnxruntime's outputs.
    exact_errors: dict[str, float]  # Against f64, measured only if `errors` exceed the tolerance.

    @property
    def is_correct(self) -> bool:
        return _are_within_tolerance(self.exact_errors or self.errors)

    @property
    def ratio(self) -> float:
        """The faster peer's time divided by Emery's."""
        return min(self.milliseconds[peer] for peer in PEERS) / self.milliseconds["emery"]


def _are_within_tolerance(errors: Mapping[str, float]) -> bool:
    """Check the errors of each Emery backend that was run, ignoring the peers'."""
    return all(error <= TOLERANCE for name, error in errors.items() if name not in PEERS)


def relative_error(results: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Return the largest difference in any output, relative to that output's absmax."""
    errors = [
        np.abs(result - wanted).max() / np.abs(wanted).max() if result.shape == wanted.shape else 1
        for result, wanted in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))


def measure_speed(case: Case, engines: list[str], threads: int, rounds: int) -> Speed:
    path, feeds = model_path(case.model), case.feeds()
    runners = {name: ENGINES[name](path, feeds, threads) for name in engines}
    results = {name: runner() for name, runner in runners.items()}

    def errors_from(expected: list[np.ndarray]) -> dict[str, float]:
        return {name: relative_error(outputs, expected) for name, outputs in results.items()}

    errors = errors_from(results["onnxruntime"])
    exact = {} if _are_within_tolerance(errors) else errors_from(outputs_in_f64(path, feeds))
    return Speed(median_milliseconds(runners, rounds), errors, exact)


def median_milliseconds(runners: Mapping[str, Runner], rounds: int) -> dict[str, float]:
    """Time the runners in alternating blocks, so that drift in the machine's speed affects all."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(PAUSE_SECONDS)
            times[name] += _time_block(runner)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def _time_block(runner: Runner) -> list[float]:
    runner()
    times: list[float] = []
    deadline = time.perf_counter() + _BLOCK_SECONDS
    while len(times) < _MIN_RUNS_IN_BLOCK or time.perf_counter() < deadline:
        started = time.perf_counter()
        runner()
        times.append(time.perf_counter() - started)
    return times
