"""Time two models against each other. They run in turn, so that drift in speed affects both."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.api.model import Model, driver_of
from emery.profiling.measure import timed_rounds

_SECONDS, _MAX_ROUNDS = 1.0, 200


class Speed(NamedTuple):
    """The median times of a run and of its baseline, and the median of their ratios."""

    seconds: float
    baseline_seconds: float
    speedup: float


class TimedStep(NamedTuple):
    """A step's name, its origins, and its shortest time, with that of any bodies."""

    name: str
    nodes: tuple[str, ...]
    seconds: float


def time_steps(models: Sequence[Model], feeds: Mapping[str, Any]) -> list[list[TimedStep]]:
    """Time each model's steps. Other processes can only add time, so the shortest is kept."""
    calls = []
    for driver in map(driver_of, models):
        arrays = driver.convert_feeds(feeds)
        calls.append((arrays, *driver.dispatch(arrays, driver.interface.default_key)))
    runs: list[list[list[float]]] = [[] for _ in models]
    for _ in timed_rounds(_SECONDS, _MAX_ROUNDS):
        for (arrays, specialization, sizes), own in zip(calls, runs, strict=True):
            for _ in range(2):  # The second run finds its weights in the caches.
                own.append([])
                specialization.run(arrays, dict(sizes), own[-1])
    return [
        [
            TimedStep(name, nodes, float(seconds))
            for (name, _, nodes), seconds in zip(
                specialization.program.steps(with_bodies=False), np.min(own, 0), strict=True
            )
        ]
        for (_, specialization, _), own in zip(calls, runs, strict=True)
    ]


def compare_speed(run: Callable[[], object], baseline: Callable[[], object]) -> Speed:
    rounds = [(_time(run), _time(baseline)) for _ in timed_rounds(_SECONDS, _MAX_ROUNDS)]
    seconds, baseline_seconds = map(statistics.median, zip(*rounds, strict=True))
    return Speed(seconds, baseline_seconds, statistics.median(b / a for a, b in rounds))


def _time(run: Callable[[], object]) -> float:
    run()  # Bring its weights back into the caches.
    started = time.perf_counter()
    run()
    return time.perf_counter() - started
