"""Exports of random operators and of Fourier transforms."""

import numpy as np

import emery
from tests.support.exports import Export, assert_same_bits
from tests.support.net import Net, floats


def test_a_seeded_series_and_a_symbolic_dft_match_python(tmp_path):
    net = Net()
    x = net.input("x", [2, "n", 1])
    proto = net.model(net.DFT(net.Add(x, net.RandomNormalLike(x, seed=4.0))))
    model = emery.load(proto)
    with Export(proto, tmp_path, any_sizes=True).start() as driver:
        for length in (12, 67, 12):
            feeds = {"x": floats(2, length, 1)}
            assert_same_bits(driver.run(feeds), model.run(feeds))


def test_each_call_and_each_process_draws_new_numbers(tmp_path):
    net, drawn = Net(), []
    exported = Export(net.model(net.RandomUniformLike(net.input("x", [4], np.float64))), tmp_path)
    for _ in range(2):
        with exported.start() as driver:
            drawn += [
                *driver.run({"x": np.zeros(4)}).values(),
                *driver.run({"x": np.zeros(4)}).values(),
            ]
    assert len(np.unique(drawn)) == 16
