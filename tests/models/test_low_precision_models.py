"""Quantized real models, on photographs and sentences. `make test-models` runs these."""

import numpy as np
import onnx
import pytest

import emery
from benchmarks import pipeline_inputs
from benchmarks.catalog import model_path
from benchmarks.precision import BUDGETS, FLOAT_FILES, QUANTIZED_FILES
from emery.base.target import current_target, has_bf16, host_targets
from emery.tools.inspection import weight_bytes
from tests.support.net import assert_native, onnxruntime_session
from tests.support.quantized import relative_error
from tests.support.timing import invent_times

pytestmark = pytest.mark.real_models


def first_output(model, feeds):
    return next(iter(model.run(feeds).values()))


@pytest.mark.parametrize("name", QUANTIZED_FILES)
def test_quantized_files_are_as_accurate_as_in_onnxruntime(name):
    case = QUANTIZED_FILES[name]
    path, feeds = model_path(case.quantized), case.feeds(8)
    model, original = emery.load(path), first_output(emery.load(model_path(case.original)), feeds)
    assert_native(model)
    # Winograd's filters are larger, and only "strict" has none.
    assert weight_bytes(emery.load(path, precision="strict")) < 1.15 * path.stat().st_size
    theirs = onnxruntime_session(path).run(None, feeds)[0]
    assert relative_error(first_output(model, feeds), original) < 1.1 * relative_error(
        theirs, original
    )


@pytest.mark.parametrize("name", ["resnet50-qdq", "mobilenetv2-qdq"])
def test_every_instruction_set_gives_identical_results(name, monkeypatch):
    feeds, results = QUANTIZED_FILES[name].feeds(2), []
    for target in host_targets():
        monkeypatch.setenv("EMERY_TARGET", target)
        results.append(first_output(emery.load(model_path(name)), feeds))
    np.testing.assert_array_equal(results, [results[0]] * len(results))


@pytest.mark.parametrize("name", FLOAT_FILES)
@pytest.mark.parametrize(("precision", "max_error"), [("bf16", 0.015), ("int8", 0.12)])
def test_precisions(name, precision, max_error):
    if precision == "bf16" and not has_bf16(current_target()):
        pytest.skip("this CPU lacks bf16")
    feeds = FLOAT_FILES[name].feeds(3)
    model, exact = (emery.load(model_path(name), precision=p) for p in (precision, "f32"))
    assert_native(model)
    assert 1e-3 < relative_error(first_output(model, feeds), first_output(exact, feeds)) < max_error


@pytest.mark.parametrize("name", BUDGETS)
def test_quantize_meets_its_budget_and_onnxruntime_agrees(name, tmp_path, monkeypatch):
    invent_times(monkeypatch)
    feeds, path = FLOAT_FILES[name].feeds(40), tmp_path / "q.onnx"
    samples, held_out = ({k: x[part] for k, x in feeds.items()} for part in np.s_[:32, 32:])
    report = emery.quantize(model_path(name), samples, BUDGETS[name], path)
    assert report.error <= BUDGETS[name]
    onnx.checker.check_model(path)
    ours = first_output(emery.load(path), held_out)
    theirs = onnxruntime_session(path).run(None, held_out)[0]
    error = relative_error(ours, first_output(emery.load(model_path(name)), held_out))
    assert relative_error(ours, theirs) < error < 1.25 * BUDGETS[name]


def test_weights_in_4_bits_are_as_accurate_as_onnxruntimes_and_it_runs_them(tmp_path):
    feeds, path = QUANTIZED_FILES["smollm-q4, 64 tokens"].feeds(8), tmp_path / "q.onnx"
    emery.quantize(model_path("smollm"), output=path, weights="q4")
    original, theirs, ours = (
        first_output(emery.load(file), feeds)
        for file in (model_path("smollm"), model_path("smollm-q4"), path)
    )
    assert relative_error(ours, original) < relative_error(theirs, original)
    assert relative_error(onnxruntime_session(path).run(None, feeds)[0], ours) < 0.04


def test_a_quantized_detector_finds_the_same_objects(tmp_path, monkeypatch):
    invent_times(monkeypatch)
    *samples, feeds = (
        {"images": pipeline_inputs.photograph(320, 320, (left, 0, left + 400, 400))[None]}
        for left in range(0, 240, 20)
    )
    report = emery.quantize(model_path("ssdlite"), samples, 0.1, tmp_path / "q.onnx")
    assert len(report.quantized_layers) > len(report.float_layers) / 2
    wanted, found = (emery.load(p).run(feeds) for p in (model_path("ssdlite"), tmp_path / "q.onnx"))
    distances = np.abs(wanted["boxes"][:10, None] - found["boxes"]).max(2)
    is_match = (distances < 8) & (wanted["labels"][:10, None] == found["labels"])
    assert is_match.any(1).mean() >= 0.9
