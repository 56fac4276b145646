"""Runs and their steps in Chrome's trace format."""

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from emery.base.atomic_files import replace_atomically
from emery.runtime.driver import Driver

Step = tuple[str, str, tuple[str, ...]]  # Its name, its executor and its origins.

_MAX_EVENTS = 1_000_000  # Later runs are left out, so that a forgotten trace cannot fill memory.


class Trace:
    """Collects an event for each run and for each of its steps, and saves them as JSON."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []

    def run(self, driver: Driver, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run a model once, record the run, and return the outputs."""
        arrays = driver.convert_feeds(feeds)
        specialization, sizes = driver.dispatch(arrays, driver.interface.default_key)
        steps, start = list(specialization.program.steps(with_bodies=False)), time.perf_counter()
        results = specialization.run(arrays, dict(sizes), step_seconds := list[float]())
        self.add_run(start, steps, step_seconds)
        return results

    def add_run(self, start: float, steps: Sequence[Step], seconds: Sequence[float]) -> None:
        """Record a run. Only the steps' durations are known, so they are laid end to end."""
        if len(self._events) >= _MAX_EVENTS:
            return
        self._add_event("Session", "model_run", start, sum(seconds), {})
        for (name, executor, nodes), duration in zip(steps, seconds, strict=True):
            details = {"op_name": name, "nodes": nodes, "executor": executor}
            self._add_event("Node", name, start, duration, details)
            start += duration

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary:
            temporary.write_text(json.dumps(self._events))

    def _add_event(
        self, category: str, name: str, start: float, duration: float, details: object
    ) -> None:
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        times = {"ph": "X", "ts": 1e6 * start, "dur": 1e6 * duration}
        self._events.append({"cat": category, "name": name, **thread, **times, "args": details})
