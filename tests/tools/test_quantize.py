"""`emery.quantize`, its command, and the option `precision`."""

import gc
import shutil
import warnings
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import emery
from emery.formats.in_memory import InMemoryOnnx
from emery.runtime.options import _warn_once
from emery.tools.quantization import evaluation
from emery.tools.quantization.samples import split_samples
from tests.support.net import Net, assert_native, floats, onnxruntime_session
from tests.support.process import ROOT
from tests.support.quantized import relative_error
from tests.support.timing import invent_times

DEMO = ROOT / "src/emery/cli/demo_data"
SAMPLES = {"x": floats(40, 32)}


@pytest.fixture(autouse=True)
def _every_layer_gains(monkeypatch):
    invent_times(monkeypatch)


def sensitive_model(opset=21):
    """Build a model whose layer `sensitive` takes the small difference of two large numbers."""
    net = Net(opset)
    x = net.Relu(
        net.Gemm(net.input("x", ["n", 32]), floats(32, 32), floats(32), transB=1, name="first")
    )
    large = net.Mul(net.MatMul(x, floats(32, 32), name="second"), 50.0)
    both = net.Concat(net.Add(large, x), large, axis=1)
    difference = np.vstack([floats(32, 32), -floats(32, 32)])
    return net.model(net.MatMul(both, difference, name="sensitive", out="y"))


@pytest.mark.parametrize("opset", [11, 21])
def test_sensitive_layers_stay_in_float(opset, tmp_path):
    proto, path = sensitive_model(opset), tmp_path / "q.onnx"
    report = emery.quantize(proto, SAMPLES, 0.05, path)
    assert (report.quantized_layers, report.float_layers) == (("first", "second"), ("sensitive",))
    assert (report.sensitive_layers, report.slow_layers) == (("sensitive",), ())
    assert report.measured_tensors == ("y",)
    assert (report.calibration_samples, report.held_out_samples) == (30, 10)
    assert 0 < report.error <= 0.05 < report.speedup
    model, fresh = emery.load(path), floats(50, 32, seed=9)
    assert_native(model)
    assert sum("LowPrecisionMatMul" in step.name for step in model.steps) == 2
    assert relative_error(model(fresh), emery.load(proto)(fresh)) < 0.05
    assert relative_error(onnxruntime_session(path).run(None, {"x": fresh})[0], model(fresh)) < 0.01
    assert emery.quantize(proto, SAMPLES, 1e3, path).float_layers == ()


@pytest.mark.parametrize(
    ("opset", "budget", "float_loads", "candidates"),
    [
        (21, 1e3, 1, 1),  # All three layers fit the budget.
        (21, 0.05, 1, 5),  # All three, each one alone, and then the best two.
        (11, 0.05, 2, 5),  # Calibration needs the graph that was upgraded to opset 13.
    ],
)
def test_no_model_is_loaded_twice(opset, budget, float_loads, candidates, tmp_path, monkeypatch):
    sources, models, live_counts = [], weakref.WeakSet(), []

    def is_candidate(source):
        return isinstance(source, InMemoryOnnx) and b"QuantizeLinear" in source.contents

    def counting(load):
        def counted(source, **options):
            sources.append(source)
            model = load(source, **options)
            if is_candidate(source):
                models.add(model)
                gc.collect()
                live_counts.append(len(models))
            return model

        return counted

    for name in ("load", "open_model"):
        monkeypatch.setattr(evaluation, name, counting(getattr(evaluation, name)))
    emery.quantize(sensitive_model(opset), SAMPLES, budget, tmp_path / "q.onnx")
    quantized = [source.contents for source in sources if is_candidate(source)]
    assert len(sources) - len(quantized) == float_loads
    assert len(quantized) == len(set(quantized)) == candidates
    graphs = [onnx.load_from_string(contents).graph for contents in quantized]
    assert onnx.load(tmp_path / "q.onnx").graph.node in [graph.node for graph in graphs]
    assert max(live_counts) <= 2  # The best so far, and the one being tried.


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["n", 32]), floats(32, 32)))
    (tmp_path / "q.onnx").write_text("old")
    with pytest.raises(emery.LimitError, match=r"within 1e-05: .* it is 0\.0\d+"):
        emery.quantize(proto, SAMPLES, 1e-5, tmp_path / "q.onnx")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("q.onnx", "old")]


def test_a_layer_whose_range_only_held_out_samples_exceed_stays_in_float(tmp_path):
    net = Net()
    wide = net.MatMul(net.input("x", ["n", 32]), floats(32, 256), name="clipped")
    proto = net.model(wide, net.MatMul(net.input("z", ["n", 32]), floats(32, 16), name="safe"))
    samples = [{"x": floats(9, 32, seed=seed), "z": floats(9, 32)} for seed in range(8)]
    _, held_out = split_samples(emery.load(proto), samples)
    held_out[0]["x"] *= 10
    report = emery.quantize(proto, samples, 0.05, tmp_path / "q.onnx")
    assert (report.quantized_layers, report.sensitive_layers) == (("safe",), ("clipped",))


def test_samples_of_several_sizes_and_weights_in_constants_and_external_data(tmp_path):
    net = Net()
    weights = net.Constant(value=onnx.numpy_helper.from_array(floats(32, 16)))
    x = net.input("x", [1, "t", 32])
    proto = net.model(net.Add(net.MatMul(x, weights), net.MatMul(x, floats(32, 16, seed=1))))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    samples = [{"x": floats(1, length, 32)} for length in range(8, 20)]
    assert (
        len(emery.quantize(tmp_path / "m.onnx", samples, 0.1, tmp_path / "q.onnx").quantized_layers)
        == 2
    )
    assert (tmp_path / "q.onnx").stat().st_size < 0.75 * 2 * floats(32, 16).nbytes


@pytest.mark.parametrize(
    ("samples", "budget", "error", "message"),
    [
        ({"x": floats(3, 32)}, 0.1, emery.DimensionMismatchError, "at least 4"),
        ({"y": floats(9, 32)}, 0.1, emery.VariableNotFoundError, "'y'"),
        ({"x": floats(9, 31)}, 0.1, emery.DimensionMismatchError, "must have shape"),
        ({"x": floats(9, 32) * np.nan}, 0.1, emery.ExecutionError, "not finite"),
        (floats(9, 32), 0.1, emery.DtypeMismatchError, "input names"),
        (SAMPLES, float("nan"), emery.Error, "positive number"),
    ],
)
def test_bad_requests(samples, budget, error, message, tmp_path):
    with pytest.raises(error, match=message):
        emery.quantize(sensitive_model(), samples, budget, tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())


def test_a_model_with_nothing_to_quantize(tmp_path):
    net = Net()
    with pytest.raises(emery.UnsupportedOperatorError, match="no Conv, Gemm or MatMul"):
        emery.quantize(net.model(net.Relu(net.input("x", ["n", 32]))), SAMPLES, 0.1, tmp_path / "q")


def test_the_command_on_real_digits(tmp_path, request):
    original = emery.load(DEMO / "digits.onnx")
    images = np.load(DEMO / "held_out.npz")["pixels"].astype(np.float32).reshape(-1, 1, 8, 8)
    np.savez(tmp_path / "s.npz", pixels=images)
    shutil.copy(DEMO / "digits.onnx", tmp_path)
    command = request.getfixturevalue("emery")
    report = command("quantize digits.onnx --samples s.npz --max-error 0.03 -o q.onnx --json")
    assert report["error"] <= 0.03 and report["quantized_layers"]
    onnx.checker.check_model(tmp_path / "q.onnx")
    answers = emery.load(tmp_path / "q.onnx")(images).argmax(1)
    assert (answers == original(images).argmax(1)).mean() > 0.98


def test_without_bf16_it_warns_once_and_runs_f32(monkeypatch):
    monkeypatch.setenv("EMERY_TARGET", "portable")
    _warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [emery.load(sensitive_model(), precision=p) for p in ("bf16", "bf16", "f32")]
    assert ["no bf16" in str(item.message) for item in caught] == [True]
    np.testing.assert_array_equal(models[0](SAMPLES["x"]), models[2](SAMPLES["x"]))


def test_a_low_precision_needs_the_native_backend():
    with pytest.raises(emery.BackendError, match="'native'"):
        emery.load(sensitive_model(), precision="int8", backend="reference")


def test_the_command_takes_samples_from_a_table_or_a_folder_of_photos(emery):
    net = Net()
    rows = net.Flatten(net.input("x", [1, 3, 4, 4]))
    onnx.save(net.model(net.MatMul(rows, floats(48, 16))), "dense.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)
    Path("photos").mkdir()
    for number, photo in enumerate(pixels):
        Image.fromarray(photo).save(f"photos/{number:02}.png")
    Path("photos/broken.png").touch()
    np.savez("samples.npz", x=(x := pixels.transpose(0, 3, 1, 2).astype(np.float32)))
    np.savetxt("samples.csv", x.reshape(20, -1), delimiter=",")
    line = "quantize dense.onnx --max-error 0.1 --json -o"
    emery(f"{line} arrays.onnx --samples samples.npz")
    emery(f"{line} table.onnx --samples samples.csv --no-header --column x=*")
    emery(f"{line} photos.onnx --samples photos --scale 1")
    assert "file 'broken.png': it is not an image" in emery.errors
    assert len({Path(f"{name}.onnx").read_bytes() for name in ("arrays", "table", "photos")}) == 1
    report = emery(
        f"{line} few.onnx --samples samples.csv --no-header --column x=* --max-samples 8"
    )
    assert (report["calibration_samples"], report["held_out_samples"]) == (6, 2)
