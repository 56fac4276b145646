"""Stress measurements: a core that another process keeps busy, and very long graphs."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import emery
from benchmarks.cases import CASES
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES
from benchmarks.timing import PAUSE_SECONDS

CHAIN_LENGTHS = (5_000, 50_000)
# The operators that each kind of chain repeats, with the shape of their constant operand, if any.
CHAINS: dict[str, list[tuple[str, tuple[int, ...] | None]]] = {
    "elementwise": [("Mul", ()), ("Add", (8,)), ("Tanh", None)],
    "dense layers": [("MatMul", (8, 8)), ("Add", (8,)), ("Relu", None)],
    "convolutions": [("Conv", (4, 4, 3, 3)), ("Relu", None)],
}
_BLOCK_SECONDS = 1.0


@contextmanager
def _on_two_cores_with_one_busy() -> Iterator[None]:
    original = os.sched_getaffinity(0)
    cores = sorted(original)[:2]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, cores[-1:])
            _set_affinity(set(cores))
            yield
        finally:
            busy.kill()
            _set_affinity(original)


def _set_affinity(cores: set[int]) -> None:
    """Set the CPU affinity of all of this process's threads."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)


def slowdown_beside_a_busy_process(engine: str, case: str, rounds: int) -> float:
    """Return the time on two threads divided by that on one, as means so that rare stalls count."""
    path, feeds = model_path(CASES[case].model), CASES[case].feeds()
    runners = [ENGINES[engine](path, feeds, threads) for threads in (1, 2)]
    means: list[list[float]] = [[], []]
    for runner in runners:
        runner()
    with _on_two_cores_with_one_busy():
        for _ in range(rounds):
            for runner, found in zip(runners, means, strict=True):
                time.sleep(PAUSE_SECONDS)
                started, runs = time.perf_counter(), 0
                while (spent := time.perf_counter() - started) < _BLOCK_SECONDS:
                    runner()
                    runs += 1
                found.append(spent / runs)
    return statistics.mean(means[1]) / statistics.mean(means[0])


def seconds_to_load_chain(kind: str, length: int, rounds: int) -> float:
    """Return the median time to load a chain of `length` nodes."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for index in range(length):
        op_type, shape = CHAINS[kind][index % len(CHAINS[kind])]
        inputs = [f"x{index}"]
        if shape is not None:
            inputs.append(f"w{index}")
            weights.append(numpy_helper.from_array(random.random(shape, np.float32), f"w{index}"))
        attributes = {"pads": [1] * 4} if op_type == "Conv" else {}
        nodes.append(helper.make_node(op_type, inputs, [f"x{index + 1}"], **attributes))
    first = helper.make_tensor_value_info("x0", TensorProto.FLOAT, ["batch", 4, 8, 8])
    last = helper.make_empty_tensor_value_info(f"x{length}")
    graph = helper.make_graph(nodes, kind, [first], [last], weights)
    contents = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)]
    ).SerializeToString()
    times = []
    with mock.patch.dict(os.environ, EMERY_CACHE_MB="0"):  # A cached model would not be compiled.
        for _ in range(rounds):
            started = time.perf_counter()
            emery.load(contents)
            times.append(time.perf_counter() - started)
    return statistics.median(times)
