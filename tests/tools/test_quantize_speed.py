"""`emery quantize` keeps a layer in float where int8 is slower."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import emery
from emery.tools import timing
from tests.support.net import Net, floats
from tests.support.timing import invent_times, is_int8, is_layer

SAMPLES = {"x": floats(8, 32)}


def chain():
    """Three layers. The first one's input needs a step of its own to be quantized."""
    net = Net()
    x = net.input("x", ["n", 32])
    for seed, name in enumerate(("a", "[red]b", "c")):
        x = net.Relu(net.MatMul(x, floats(32, 32, seed=seed), name=name))
    return net.model(x)


def times(int8_ms, quantizing_ms=0.0):
    """Each layer takes 1 ms in float."""

    def seconds(step):
        if not is_layer(step):
            return 1e-3 * quantizing_ms * any("_QuantizeLinear" in name for name in step.nodes)
        (name,) = int8_ms.keys() & step.nodes
        return 1e-3 * (int8_ms[name] if is_int8(step) else 1)

    return seconds


@pytest.mark.parametrize(
    ("a", "b", "quantizing", "slow"),
    [
        (0.5, 0.5, 0.4, ()),
        (0.5, 1.2, 0.0, ("[red]b",)),
        (0.5, 0.98, 0.0, ("[red]b",)),  # Its gain is within the margin.
        (0.5, 0.5, 0.6, ("a",)),  # The step that quantizes its input costs more than it saves.
    ],
)
def test_slow_layers_stay_in_float(a, b, quantizing, slow, tmp_path, monkeypatch):
    invent_times(monkeypatch, times({"a": a, "[red]b": b, "c": 0.5}, quantizing))
    report = emery.quantize(chain(), SAMPLES, 1.0, tmp_path / "q.onnx")
    assert (report.slow_layers, report.float_layers, report.sensitive_layers) == (slow, slow, ())
    steps = filter(is_layer, emery.load(tmp_path / "q.onnx").steps)
    assert list(map(is_int8, steps)) == [name not in slow for name in ("a", "[red]b", "c")]


def test_what_remains_is_timed_again(tmp_path, monkeypatch):
    """Here it is slow for a float layer to quantize its result, as `c` needs once `b` is float."""
    base = times({"a": 0.5, "[red]b": 1.2, "c": 0.5})

    def seconds(step):
        quantizes = any("_QuantizeLinear" in name for name in step.nodes)
        return base(step) + 1e-3 * (quantizes and "[red]b" in step.nodes and not is_int8(step))

    invent_times(monkeypatch, seconds)
    assert emery.quantize(chain(), SAMPLES, 1.0, tmp_path / "q.onnx").slow_layers == ("[red]b", "c")


def test_a_loss_too_small_to_measure_decides_nothing(tmp_path, monkeypatch):
    invent_times(monkeypatch, lambda step: 2e-7 if is_int8(step) else 1e-7)
    assert emery.quantize(chain(), SAMPLES, 1.0, tmp_path / "q.onnx").float_layers == ()


def test_a_slower_whole_gives_up_the_layers_that_gain_least(tmp_path, monkeypatch):
    invent_times(monkeypatch, times({"a": 0.9, "[red]b": 0.5, "c": 0.8}), speedups=(0.9, 1.1))
    report = emery.quantize(chain(), SAMPLES, 1.0, tmp_path / "q.onnx")
    assert (report.quantized_layers, report.slow_layers) == (("[red]b",), ("a", "c"))
    assert report.speedup == 1.1


@pytest.mark.parametrize(("int8_ms", "speedup"), [(1.5, 2.0), (0.5, 0.9)])
def test_if_nothing_gains_the_model_is_written_in_float(int8_ms, speedup, tmp_path, monkeypatch):
    invent_times(monkeypatch, times(dict.fromkeys(("a", "[red]b", "c"), int8_ms)), [speedup])
    with pytest.warns(UserWarning, match="int8 does not make this model faster"):
        report = emery.quantize(chain(), SAMPLES, 1.0, tmp_path / "q.onnx")
    assert (report.quantized_layers, report.error, report.speedup) == ((), 0, 1)
    assert report.slow_layers == ("a", "[red]b", "c")
    assert onnx.load(tmp_path / "q.onnx") == chain()


def test_the_command_says_why_layers_stay_in_float(emery, monkeypatch):
    onnx.save(chain(), "chain.onnx")
    np.savez("samples.npz", **SAMPLES)
    line = "quantize chain.onnx --samples samples.npz --max-error 1 -o q.onnx"
    invent_times(monkeypatch, times({"a": 0.5, "[red]b": 2, "c": 0.5}))
    text = emery(line)
    assert ["[red]b", "speed"] in map(str.split, text.splitlines())
    assert "Quantized 2 of 3 layers, on 6 samples, and kept 1 for speed." in text
    invent_times(monkeypatch, times({"a": 2, "[red]b": 2, "c": 2}))
    assert "Nothing was quantized: int8 does not make this model faster" in emery(line)
    assert Path("q.onnx").stat().st_size == Path("chain.onnx").stat().st_size


def test_every_step_is_timed_under_its_own_name():
    net = Net()
    product = net.MatMul(net.input("x", ["n", 32]), floats(32, 9), name="product")
    model = net.load(net.Abs(net.Det(net.Reshape(product, [-1, 3, 3]), name="in NumPy")))
    (steps,) = timing.time_steps([model], SAMPLES)
    assert [step[:2] for step in steps] == [(step.name, step.nodes) for step in model.steps]
