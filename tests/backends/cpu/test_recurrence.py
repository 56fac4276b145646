"""The time loop of recurrent layers."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_close, checker, floats, onnxruntime_session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LAYERS = [
    ("RNN", 5, {"direction": "reverse", "activations": ["Relu"]}),
    ("GRU", 19, {}),
    ("GRU", 70, {"linear_before_reset": 1, "direction": "bidirectional"}),
    ("LSTM", 33, {"clip": 0.8, "input_forget": 1}),
    ("LSTM", 130, {"direction": "bidirectional"}),
]


def layer(kind, width, attributes):
    net, rows = Net(), GATES[kind] * width
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    x, lengths = net.input("x", ["time", "n", 6]), net.input("lengths", ["n"], np.int32)
    start = net.input("start", [ways, "n", width])
    weights = floats(ways, rows, 6) / 3, floats(ways, rows, width) / width, floats(ways, 2 * rows)
    more = [net.Neg(start), floats(ways, 3 * width)] if kind == "LSTM" else []
    options = attributes | {"hidden_size": width, "outputs": 2 + bool(more)}
    return net.model(*getattr(net, kind)(x, *weights, lengths, start, *more, **options)), ways


@pytest.mark.parametrize("least_shared", [0, 2**40], ids=["stepwise", "whole"])
@pytest.mark.parametrize(("kind", "width", "attributes"), LAYERS)
def test_sequences_of_different_lengths(monkeypatch, kind, width, attributes, least_shared):
    monkeypatch.setattr("emery.backends.cpu.lowering.recurrence._LEAST_SHARED_BYTES", least_shared)
    proto, ways = layer(kind, width, attributes)
    check, peer = checker(proto), onnxruntime_session(proto)
    for time, batch in [(1, 1), (7, 3), (4, 11)]:
        lengths = np.int32(time - np.arange(batch) % time)
        feeds = {"x": floats(time, batch, 6), "lengths": lengths}
        feeds["start"] = floats(ways, batch, width)
        assert_close(check(*feeds.values()), peer.run(None, feeds)[0])


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_input_is_refused(length):
    model = emery.load(layer("GRU", 4, {})[0])
    with pytest.raises(emery.ExecutionError, match=f"length.*{length}"):
        model(floats(3, 1, 6), np.int32([length]), floats(1, 1, 4))
