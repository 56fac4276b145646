"""Real models through NNEF, in both directions. `make test-models` runs these."""

import pytest

import emery
from benchmarks.cases import CASES
from benchmarks.catalog import model_path
from benchmarks.tflite_models import feeds_for, tflite_path
from tests.support.net import assert_close, assert_native, onnxruntime_session
from tests.support.nnef import run_in_tract, shapes_by_khronos, written_by_emery, written_by_tract

pytestmark = pytest.mark.real_models


def load_case(name):
    """Return a benchmark case's model path, its inputs, and onnxruntime's outputs."""
    case = CASES[name]
    path, feeds = model_path(case.model), case.feeds()
    return path, list(feeds.values()), onnxruntime_session(path).run(None, feeds)


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2"])
def test_emery_runs_what_tract_writes(name, tmp_path):
    path, arrays, expected = load_case(name)
    model = emery.load(written_by_tract(path, tmp_path / "m.nnef.tar"))
    assert_native(model)
    assert_close([model(*arrays)], expected, 1e-4)


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "ocr-det", "ocr-rec", "basic-pitch"])
def test_tract_runs_what_emery_writes(name, tmp_path):
    path, arrays, expected = load_case(name)
    axes = zip(emery.load(path, backend="reference").inputs[0].shape, arrays[0].shape, strict=True)
    sizes = {str(symbol): size for symbol, size in axes if not isinstance(symbol, int)}
    folder, archive = (
        written_by_emery(path, tmp_path / n, **sizes) for n in ("m.nnef", "m.nnef.tar")
    )
    assert shapes_by_khronos(folder) == [x.shape for x in expected]
    assert_close(run_in_tract(archive, *arrays), expected, 1e-4)
    model = emery.load(archive)
    assert_close(list(model.run({model.inputs[0].name: arrays[0]}).values()), expected, 1e-4)


def test_from_tflite(tmp_path):
    model = emery.load(path := tflite_path("selfie_segmentation"))
    (image,) = feeds_for(model).values()
    assert_close(
        run_in_tract(written_by_emery(path, tmp_path / "m.tar"), image), [model(image)], 1e-4
    )
