"""The random kernels, which must draw what the interpreter draws from the same seed."""

import numpy as np
import pytest
from onnx import TensorProto

import emery
from tests.support.net import Net, assert_close, assert_native, floats


def check_series(proto, *calls, tolerance=0):
    """Assert that a series of calls gives the interpreter's results, on one thread and on three."""
    reference = emery.load(proto, backend="reference", seed=5)
    first, other = (emery.load(proto, threads=threads, seed=5) for threads in (1, 3))
    assert_native(first)
    for feeds in calls:
        results = list(first.run(feeds).values())
        assert_close(results, list(reference.run(feeds).values()), tolerance)
        assert_close(list(other.run(feeds).values()), results, 0)
    return results


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_successive_draws_of_any_size(target, dtype):
    net = Net()
    x = net.input("x", ["n"], dtype)
    proto = net.model(
        net.RandomNormalLike(x, mean=1.0, scale=0.5),
        net.RandomUniformLike(x, low=-2.0, high=3.0, seed=1.5),
        net.Bernoulli(x, dtype=TensorProto.INT32),
        net.Bernoulli(x),
    )
    sizes = (0, 1, 2 * target.lanes - 1, 2 * target.lanes, 2 * target.lanes + 1, 70_001)
    calls = [{"x": floats(size).astype(dtype)} for size in sizes]
    check_series(proto, *calls, tolerance=1e-14 if dtype == np.float64 else 0)


def test_dropout_follows_its_ratio_and_its_mode():
    net = Net()
    inputs = net.input("x", ["n", 3]), net.input("ratio", []), net.input("trains", [], bool)
    proto = net.model(*net.Dropout(*inputs, outputs=2))
    calls = [
        {"x": floats(rows, 3), "ratio": np.float32(ratio), "trains": np.array(trains)}
        for rows, ratio, trains in [(0, 0.5, True), (7, 0, True), (5, 2, False), (999, 0.3, True)]
    ]
    _, mask = check_series(proto, *calls, tolerance=2e-7)
    assert mask.mean() == pytest.approx(0.7, abs=0.03)
    for ratio in (1, -0.1, np.nan):
        with pytest.raises(emery.ExecutionError, match="from 0 up to 1"):
            emery.load(proto)(floats(1, 3), ratio, True)


def test_multinomial_never_chooses_an_impossible_class():
    net = Net()
    proto = net.model(net.Multinomial(net.input("x", ["n", "classes"]), sample_size=50))
    special = np.float32(
        [[-np.inf, 0, -np.inf], [np.nan, -1e30, np.nan], [3e38, np.inf, 0], [-np.inf] * 3]
    )
    calls = [floats(0, 3), floats(2, 1), floats(70, 17), floats(1, 1000), special]
    (classes,) = check_series(proto, *({"x": x} for x in calls))
    assert [set(row) for row in classes.tolist()] == [{1}, {1}, {1}, {0, 1, 2}]


def test_each_iteration_of_a_loop_draws_new_numbers():
    net, body = Net(), Net(label="body")
    body.input("step", [], np.int64)
    condition, state = body.input("condition", [], bool), body.input("state", [4])
    shifted = body.Concat(body.Slice(state, [1], [4]), body.RandomUniform(shape=[1]), axis=0)
    y = net.Loop(np.int64(4), None, net.input("x", [4]), body=body.graph(condition, shifted))
    (numbers,) = check_series(net.model(y), *[{"x": np.zeros(4, np.float32)}] * 2)
    assert len(set(numbers.tolist())) == 4
