"""Time the small models of `operator_cases` against onnxruntime, on one thread."""

import importlib
import math
import pkgutil
import time
from collections.abc import Callable

import onnx

from benchmarks import operator_cases
from benchmarks.agreement import relative_error
from benchmarks.cases import Feeds
from benchmarks.speed import Speed, median_milliseconds, start_engines

Builder = Callable[[], tuple[onnx.ModelProto, Feeds]]

_BLOCK_SECONDS = 0.008
# A slow case gets fewer rounds: as many as the times that one run of each engine fits into this.
_ROUNDS_SECONDS = 0.05
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def find_cases(patterns: list[str]) -> dict[str, Builder]:
    """Return the cases whose label contains a pattern or whose module is one; by default, all."""
    cases = {}
    for module in pkgutil.iter_modules(operator_cases.__path__):
        found = importlib.import_module(f"{operator_cases.__name__}.{module.name}").CASES
        for label, build in found.items():
            if not patterns or any(text in label or text == module.name for text in patterns):
                cases[label] = build
    return cases


def measure_operator(model: onnx.ModelProto, feeds: Feeds, rounds: int) -> Speed:
    """There is no error if onnxruntime cannot run the model, or if the outputs are random."""
    runners, results = start_engines(["emery", "onnxruntime"], model.SerializeToString(), feeds, 1)
    errors = {}
    if expected := results.get("onnxruntime"):
        if not any(node.op_type.startswith(_RANDOM_OPERATORS) for node in model.graph.node):
            errors["emery"] = relative_error(results["emery"], expected)
        elif [(x.shape, x.dtype) for x in results["emery"]] != [
            (x.shape, x.dtype) for x in expected
        ]:
            errors["emery"] = math.inf
    started = time.perf_counter()
    for runner in runners.values():
        runner()
    rounds = min(rounds, math.ceil(_ROUNDS_SECONDS / (time.perf_counter() - started)))
    return Speed(median_milliseconds(runners, rounds, _BLOCK_SECONDS, 0), errors, {})
