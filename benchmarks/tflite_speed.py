"""Time Emery beside LiteRT with XNNPACK, after checking it against LiteRT's reference kernels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import emery
from benchmarks.agreement import relative_error
from benchmarks.cases import Feeds
from benchmarks.speed import TOLERANCE
from benchmarks.tflite_models import feeds_for, tflite_path
from benchmarks.timing import median_milliseconds


class TfliteSpeed(NamedTuple):
    """Both engines' times, and Emery's and XNNPACK's errors against the reference kernels."""

    emery_ms: float
    litert_ms: float
    error: float
    peer_error: float


class _LiteRt:
    """A LiteRT interpreter as a runner: calling it runs the feeds and returns the outputs."""

    def __init__(self, path: Path, feeds: Feeds, threads: int, kernels: OpResolverType) -> None:
        self._interpreter = Interpreter(
            str(path), num_threads=threads, experimental_op_resolver_type=kernels
        )
        self._interpreter.allocate_tensors()
        inputs = (item["index"] for item in self._interpreter.get_input_details())
        self._feeds = list(zip(inputs, feeds.values(), strict=True))
        self.outputs = {
            item["name"]: item["index"] for item in self._interpreter.get_output_details()
        }

    def __call__(self) -> list[np.ndarray]:
        for index, array in self._feeds:
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return list(map(self._interpreter.get_tensor, self.outputs.values()))


def tflite_errors(model: emery.Model, path: Path) -> tuple[float, float]:
    """Return Emery's error and XNNPACK's, against LiteRT's reference kernels."""
    feeds = feeds_for(model)
    xnnpack = _LiteRt(path, feeds, 1, OpResolverType.AUTO)
    try:
        reference = _LiteRt(path, feeds, 1, OpResolverType.BUILTIN_REF)
    except RuntimeError:  # Only XNNPACK has MediaPipe's transposed convolution.
        reference = xnnpack
    expected, results = reference(), list(model.run(feeds, reference.outputs).values())
    return relative_error(results, expected), relative_error(xnnpack(), expected)


def allowed_error(peer_error: float) -> float:
    """Return the tolerance, which is widened if LiteRT's own kernels differ by more than it."""
    return TOLERANCE if peer_error <= TOLERANCE else 2 * peer_error


def measure_tflite(name: str, threads: int, rounds: int) -> TfliteSpeed:
    path = tflite_path(name)
    model = emery.load(path, threads=threads)
    feeds, errors = feeds_for(model), tflite_errors(model, path)
    runners = {
        "emery": lambda: list(model.run(feeds).values()),
        "litert": _LiteRt(path, feeds, threads, OpResolverType.AUTO),
    }
    return TfliteSpeed(*median_milliseconds(runners, rounds).values(), *errors)
