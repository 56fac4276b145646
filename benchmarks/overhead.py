"""The cost of one call, on a network that takes next to no time."""

import statistics
import timeit
from collections.abc import Callable

import numpy as np
import onnxruntime

import emery
from benchmarks.mlp import INPUT, menoh_mlp

_CALLS_IN_BLOCK = 20_000


def measure_overhead(rounds: int) -> dict[str, float]:
    """Return the microseconds per call for each API, with each engine's default threads."""
    proto, feeds = menoh_mlp(wrong_shapes=False), {"input": INPUT}
    session, model = onnxruntime.InferenceSession(proto.SerializeToString()), emery.load(proto)
    bound = model.bind()
    bound.get_variable_mut("input")[...] = INPUT
    bound.run()
    np.testing.assert_array_equal(bound.get_variable("fc2"), session.run(["fc2"], feeds)[0])
    calls: dict[str, Callable[[], object]] = {
        "onnxruntime's `run`": lambda: session.run(None, feeds),
        "`Model.run`": lambda: model.run(feeds),
        "`BoundModel.run`": lambda: bound.run(),
    }
    blocks = [
        [timeit.timeit(c, number=_CALLS_IN_BLOCK) for c in calls.values()] for _ in range(rounds)
    ]
    medians = map(statistics.median, zip(*blocks, strict=True))
    return {name: 1e6 * took / _CALLS_IN_BLOCK for name, took in zip(calls, medians, strict=True)}
