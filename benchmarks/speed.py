"""Time the engines side by side, after checking that they agree."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.agreement import pipeline_error, relative_error
from benchmarks.cases import Case, Feeds
from benchmarks.catalog import model_path, optimized_path
from benchmarks.engines import ENGINES, PEERS, Runner
from benchmarks.exact import outputs_in_f64
from benchmarks.timing import median_milliseconds

TOLERANCE = 1e-4
_OPTIMIZED = "onnxruntime on the optimized file"


class Speed(NamedTuple):
    """Each engine's time and error on one case."""

    milliseconds: dict[str, float]  # Of the engines that count.
    errors: dict[str, float]  # Against onnxruntime's outputs.
    exact_errors: dict[str, float]  # Against f64, measured only if `errors` exceed the tolerance.

    @property
    def is_correct(self) -> bool:
        return _are_within_tolerance(self.exact_errors or self.errors)

    @property
    def ratio(self) -> float:
        """The faster peer's time divided by Emery's."""
        peers = (ms for name, ms in self.milliseconds.items() if name in PEERS)
        return min(peers) / self.milliseconds["emery"]


def _are_within_tolerance(errors: Mapping[str, float]) -> bool:
    """Check the errors of each Emery backend that was run, ignoring the peers'."""
    return all(error <= TOLERANCE for name, error in errors.items() if name not in PEERS)


def measure_speed(case: Case, engines: list[str], threads: int, rounds: int) -> Speed:
    path, feeds = model_path(case.model), case.feeds()
    runners = {name: ENGINES[name](path, feeds, threads) for name in engines}
    results = {name: runner() for name, runner in runners.items()}

    def errors_from(expected: list[Any]) -> dict[str, float]:
        return {name: relative_error(outputs, expected) for name, outputs in results.items()}

    errors = errors_from(results["onnxruntime"])
    exact = {} if _are_within_tolerance(errors) else errors_from(outputs_in_f64(path, feeds))
    times = time_with_optimized_file(case, runners, threads, rounds)
    return Speed(times, errors, exact)


def time_with_optimized_file(
    case: Case, runners: Mapping[str, Runner], threads: int, rounds: int
) -> dict[str, float]:
    """Time the runners. For a transformer, onnxruntime gets the faster of its two files."""
    if not case.architecture:
        return median_milliseconds(runners, rounds)
    path = optimized_path(case.model, case.architecture)
    runner = ENGINES["onnxruntime"](path, case.feeds(), threads)
    is_right = relative_error(runner(), runners["onnxruntime"]()) <= TOLERANCE
    times = median_milliseconds({**runners, _OPTIMIZED: runner} if is_right else runners, rounds)
    times["onnxruntime"] = min(times["onnxruntime"], times.pop(_OPTIMIZED, math.inf))
    return times


def measure_pipeline(case: Case, engines: list[str], threads: int, rounds: int) -> Speed:
    """Measure a case of the second suite, where a peer counts only if its result is right."""
    path, feeds = model_path(case.model), case.feeds()
    runners, results = start_engines(engines, path, feeds, threads)
    errors = {
        name: pipeline_error(case.model, feeds, outputs, results["onnxruntime"])
        for name, outputs in results.items()
    }
    timed = {n: run for n, run in runners.items() if n not in PEERS or errors[n] <= TOLERANCE}
    return Speed(median_milliseconds(timed, rounds), errors, {})


def start_engines(
    engines: list[str], model: Path | bytes, feeds: Feeds, threads: int
) -> tuple[dict[str, Runner], dict[str, list[Any]]]:
    """Return each engine's runner and first outputs, leaving out the peers that fail."""
    runners, results = {}, {}
    for name in engines:
        try:
            runner = ENGINES[name](model, feeds, threads)
            runners[name], results[name] = runner, runner()
        except Exception:  # onnxruntime's errors have no narrower base class.
            if name not in PEERS:
                raise
    return runners, results
