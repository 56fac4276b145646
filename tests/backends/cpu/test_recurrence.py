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


def layer(kind, hidden_size, attributes):
    net, rows = Net(), GATES[kind] * hidden_size
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    x, lengths = net.input("x", ["time", "n", 6]), net.input("lengths", ["n"], np.int32)
    start = net.input("start", [directions, "n", hidden_size])
    weights = (
        floats(directions, rows, 6) / 3,
        floats(directions, rows, hidden_size) / hidden_size,
        floats(directions, 2 * rows),
    )
    more = [net.Neg(start), floats(directions, 3 * hidden_size)] if kind == "LSTM" else []
    options = attributes | {"hidden_size": hidden_size, "outputs": 2 + bool(more)}
    return net.model(*getattr(net, kind)(x, *weights, lengths, start, *more, **options)), directions


@pytest.mark.parametrize("min_bytes", [0, 2**40], ids=["stepwise", "whole"])
@pytest.mark.parametrize(("kind", "hidden_size", "attributes"), LAYERS)
def test_sequences_of_different_lengths(monkeypatch, kind, hidden_size, attributes, min_bytes):
    monkeypatch.setattr("emery.base.tuning.MIN_STEPWISE_RNN_BYTES", min_bytes)
    proto, directions = layer(kind, hidden_size, attributes)
    check, peer = checker(proto), onnxruntime_session(proto)
    for time, batch in [(1, 1), (7, 3), (4, 11)]:
        lengths = np.int32(time - np.arange(batch) % time)
        feeds = {"x": floats(time, batch, 6), "lengths": lengths}
        feeds["start"] = floats(directions, batch, hidden_size)
        assert_close(check(*feeds.values()), peer.run(None, feeds)[0])


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_input_is_refused(length):
    model = emery.load(layer("GRU", 4, {})[0])
    with pytest.raises(emery.ExecutionError, match=f"length.*{length}"):
        model(floats(3, 1, 6), np.int32([length]), floats(1, 1, 4))
