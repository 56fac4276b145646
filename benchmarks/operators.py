"""Time the small models of `operator_cases` against onnxruntime, on one thread."""

import importlib
import math
import pkgutil
import time
from collections.abc import Callable
from typing import Any

import onnx

from benchmarks import operator_cases
from benchmarks.agreement import relative_error
from benchmarks.cases import Feeds
from benchmarks.exact import outputs_in_f64
from benchmarks.speed import TOLERANCE, Speed, start_engines
from benchmarks.timing import median_milliseconds

Builder = Callable[[], tuple[onnx.ModelProto, Feeds]]

_BLOCK_SECONDS = 0.008
# A slow case gets fewer rounds: as many as the times that one run of each engine fits into this.
_ROUNDS_SECONDS = 0.05


def find_cases(patterns: list[str]) -> dict[str, Builder]:
    """Return the cases whose label contains a pattern or whose module is one; by default, all."""
    cases = {}
    for module in pkgutil.iter_modules(operator_cases.__path__):
        found = importlib.import_module(f"{operator_cases.__name__}.{module.name}").CASES
        for label, build in found.items():
            if not patterns or any(text in label or text == module.name for text in patterns):
                cases[label] = build
    return cases


def _types(outputs: list[Any]) -> list[tuple[Any, ...]]:
    return [(output.shape, output.dtype) for output in outputs]


def measure_operator(model: onnx.ModelProto, feeds: Feeds, rounds: int) -> Speed:
    """Outputs that differ between onnxruntime's runs are random: only their types are checked."""
    source = model.SerializeToString()
    runners, results = start_engines(["emery", "onnxruntime"], source, feeds, 1)
    started = time.perf_counter()
    again = {name: runner() for name, runner in runners.items()}
    rounds = min(rounds, math.ceil(_ROUNDS_SECONDS / (time.perf_counter() - started)))
    errors, exact = {}, {}
    if expected := results.get("onnxruntime"):
        is_random = relative_error(again["onnxruntime"], expected) > 0
        if not is_random or _types(results["emery"]) != _types(expected):
            errors["emery"] = relative_error(results["emery"], expected)
    if TOLERANCE < errors.get("emery", 0) < math.inf:
        in_f64 = outputs_in_f64(source, feeds)
        exact = {name: relative_error(outputs, in_f64) for name, outputs in results.items()}
    return Speed(median_milliseconds(runners, rounds, _BLOCK_SECONDS, 0), errors, exact)
