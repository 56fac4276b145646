"""A node that is decomposed into NumPy steps is refused before the first, if they cannot fit."""

import tracemalloc

import pytest

import emery
from tests.support.net import Net, floats


@pytest.mark.parametrize("channels", [1, 3000])
def test_a_huge_resize_of_symbolic_sizes_makes_no_tables(monkeypatch, channels):
    # With one channel, each of its steps alone would fit.
    monkeypatch.setattr("emery.base.memory._MEMORY_LIMIT_AT_IMPORT", 0)
    monkeypatch.setattr("emery.base.memory.memory_limit", lambda: 2**30)
    net = Net()
    y = net.Resize(net.input("x", [1, "c", "h", "w"]), None, [1, 1, 1, 1e7], mode="cubic")
    model = net.load(y, backend="reference")
    tracemalloc.start()
    try:
        with pytest.raises(emery.LimitError, match=r"Resize.*memory"):
            model(floats(1, channels, 1, 4))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert model(floats(1, channels, 1, 0)).shape == (1, channels, 1, 0)
