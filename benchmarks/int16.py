"""`precision="int16"` beside f32, in Emery and in its peers."""

from typing import NamedTuple

import numpy as np

from benchmarks.cases import ALL_CASES, PIPELINE_CASES
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES, PEERS
from benchmarks.speed import time_with_optimized_file


class Int16Speed(NamedTuple):
    milliseconds: dict[str, float]  # Of "int16", "f32", and the peers outside the second suite.
    error: float  # The relative RMS error from f32, of the worst float output.


def measure_int16(name: str, threads: int, rounds: int) -> Int16Speed:
    case = ALL_CASES[name]
    path, feeds = model_path(case.model), case.feeds()
    runners = {p: ENGINES["emery"](path, feeds, threads, precision=p) for p in ("int16", "f32")}
    errors = map(_rms_error, runners["int16"](), runners["f32"]())
    if name not in PIPELINE_CASES:
        runners |= {peer: ENGINES[peer](path, feeds, threads) for peer in PEERS}
    return Int16Speed(time_with_optimized_file(case, runners, threads, rounds), max(errors))


def _rms_error(result: object, expected: object) -> float:
    if not isinstance(result, np.ndarray) or not isinstance(expected, np.ndarray):
        return 0
    if result.shape != expected.shape:
        return np.inf
    norm = np.linalg.norm(expected) if expected.dtype.kind == "f" else 0
    return float(np.linalg.norm(result - expected) / norm) if norm else 0
