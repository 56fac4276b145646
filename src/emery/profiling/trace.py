"""Runs and their steps in Chrome's trace format."""

import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from emery.base.atomic_files import replacing

_MOST_EVENTS = 1_000_000  # Later runs are left out, so that a forgotten trace cannot fill memory.


class Trace:
    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []

    def add_run(self, began: float, steps: Sequence[Any], seconds: Sequence[float]) -> None:
        """Only the steps' lengths are known, so they are laid end to end."""
        if len(self._events) >= _MOST_EVENTS:
            return
        self._add("Session", "model_run", began, sum(seconds), {})
        for step, took in zip(steps, seconds, strict=True):
            details = {"op_name": step.name, "nodes": step.nodes, "executor": step.executor}
            self._add("Node", step.name, began, took, details)
            began += took

    def save(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(self._events))

    def _add(self, kind: str, name: str, began: float, took: float, details: object) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        times = {"ph": "X", "ts": 1e6 * began, "dur": 1e6 * took}
        self._events.append({"cat": kind, "name": name, **place, **times, "args": details})
