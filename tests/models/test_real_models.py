"""The benchmark's models against onnxruntime. `make test-models` runs these."""

import numpy as np
import onnx
import onnxruntime
import pytest

import emery
from benchmarks.cases import (
    file_bytes,
    images,
    phonemes,
    random_input,
    speech_chunk,
    text_image,
    tokens,
)
from benchmarks.catalog import model_path
from benchmarks.exact import outputs_in_f64
from tests.support.net import Net, assert_close, assert_native, floats, onnxruntime_session
from tests.support.onednn import assert_gemms_offloaded, needs_onednn
from tests.support.process import ROOT, run_python

pytestmark = pytest.mark.real_models

IMAGES = [images(batch) for batch in (1, 2, 5)]
TOKENS = [tokens(*size) for size in [(1, 1), (16, 1), (7, 3), (128, 1), (77, 4), (512, 2)]]


def check_model(name, all_feeds, **options):
    """Compare a model with onnxruntime on each set of feeds, and return it."""
    model, session = emery.load(model_path(name), **options), onnxruntime_session(model_path(name))
    for feeds in all_feeds:
        for result, expected in zip(
            model.run(feeds).values(), session.run(None, feeds), strict=True
        ):
            assert_close(result, expected, 1e-4)
    return model


@pytest.mark.parametrize("name", ["resnet50", "resnet50-dynamo", "mobilenetv2"])
def test_image_classifiers(name):
    assert_native(check_model(name, IMAGES))


@pytest.mark.parametrize("name", ["minilm", "bert", "bert-dynamo"])
def test_encoders(name):
    model = check_model(name, TOKENS)
    assert_native(model)
    assert not any(part in step.name for step in model.steps for part in ("Erf", "ReduceMean"))
    with pytest.raises(emery.DimensionMismatchError, match=r"513.*512.*input_ids"):
        model.run(tokens(513))


OTHER_FEEDS = {
    "ocr-det": [text_image(), text_image(96, 64, 2)],
    "ocr-rec": [random_input("x", *shape) for shape in [(1, 3, 48, 320), (3, 3, 48, 77)]],
    "magika": [file_bytes(1), file_bytes(3)],
    "basic-pitch": [random_input("serving_default_input_2:0", batch, 43844, 1) for batch in (1, 2)],
    "silero": [speech_chunk(), speech_chunk(3), speech_chunk(2, 8000)],
}


@pytest.mark.parametrize("name", OTHER_FEEDS)
def test_other_models(name):
    check_model(name, OTHER_FEEDS[name])


@pytest.mark.parametrize("count", [30, 8])
def test_speech_synthesis(count):
    """The oracle is f64: this model amplifies rounding, and onnxruntime can be over 1e-4 off."""
    path, feeds = model_path("piper"), phonemes(count)
    (result,), (exact,) = emery.load(path).run(feeds).values(), outputs_in_f64(path, feeds)
    assert_close(result, exact.astype(np.float32), 1e-4)


def check_decoder(path):
    """Compare a prefill, then steps of two tokens and of one, on onnxruntime's KV cache."""
    model, session = emery.load(path), onnxruntime_session(path)
    assert_native(model)
    pasts = [item for item in model.inputs if item.name.startswith("past")]
    cache = [np.zeros((2, item.shape[1], 0, item.shape[3]), np.float32) for item in pasts]
    for start, end in [(0, 7), (7, 9), (9, 10)]:
        feeds = {item.name: past for item, past in zip(pasts, cache, strict=True)} | {
            "input_ids": tokens(10, 2)["input_ids"][:, start:end],
            "attention_mask": np.ones((2, end), np.int64),
            "position_ids": np.tile(np.arange(start, end), (2, 1)),
        }
        logits, *cache = session.run(None, feeds)
        assert_close(list(model.run(feeds).values()), [logits, *cache], 1e-4)


@pytest.mark.parametrize("name", ["smollm", "distilgpt2"])
def test_decoders(name):
    check_decoder(model_path(name))


def test_four_bit_weights_match_onnxruntime_when_both_multiply_in_f32():
    exact = onnx.load(model_path("smollm-q4"))
    for attribute in (attribute for node in exact.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    check_decoder(exact)


def test_int8_is_as_accurate_as_in_onnxruntime():
    """One activation that rounds the other way changes all after it, so no two engines agree."""
    model = emery.load(model_path("minilm-int8"))
    session = onnxruntime_session(model_path("minilm-int8"))
    original = onnxruntime_session(model_path("minilm"))
    for feeds in TOKENS[1:5]:
        (exact,), (theirs,) = original.run(None, feeds), session.run(None, feeds)
        ours = model.run(feeds)["last_hidden_state"]
        assert np.linalg.norm(ours - exact) < 1.1 * np.linalg.norm(theirs - exact)
        assert np.vdot(ours, theirs) > 0.99 * np.linalg.norm(ours) * np.linalg.norm(theirs)


@pytest.mark.parametrize("level", ["ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED"])
@pytest.mark.parametrize(("name", "feeds"), [("minilm", TOKENS[2]), ("mobilenetv2", IMAGES[1])])
def test_models_saved_by_onnxruntimes_optimizer(tmp_path, name, feeds, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    expected = onnxruntime.InferenceSession(model_path(name), options).run(None, feeds)
    model = emery.load(tmp_path / "optimized.onnx")
    assert_native(model)
    assert_close(list(model.run(feeds).values()), expected, 1e-4)


@pytest.mark.parametrize("in_memory", [False, True])
def test_weights_of_more_than_two_gigabytes(tmp_path, in_memory):
    net, side = Net(), 2**13
    x = net.input("x", ["n", side])
    with (tmp_path / "weights").open("wb") as file:
        for layer in range(9):
            net.initializers.append(
                onnx.TensorProto(name=f"w{layer}", data_type=1, dims=[side, side], data_location=1)
            )
            for key, value in {
                "location": "weights",
                "offset": file.tell(),
                "length": 4 * side**2,
            }.items():
                net.initializers[-1].external_data.add(key=key, value=str(value))
            np.roll(np.eye(side, dtype=np.float32), layer, 1).tofile(file)
            x = net.MatMul(x, f"w{layer}")
    path = tmp_path / "model.onnx"
    path.write_bytes(net.model(x).SerializeToString())
    result = emery.load(onnx.load(path) if in_memory else path)(floats(2, side))
    np.testing.assert_array_equal(result, np.roll(floats(2, side), sum(range(9)), 1))


@pytest.mark.parametrize(("name", "feeds"), [("resnet50", IMAGES[1]), ("minilm", TOKENS[4])])
def test_on_every_target(target, debug_arena, name, feeds):
    check_model(name, [feeds])


@needs_onednn
@pytest.mark.parametrize(
    ("name", "all_feeds"),
    [("resnet50", IMAGES), ("mobilenetv2", IMAGES), ("minilm", TOKENS), ("bert", TOKENS[:3])],
)
def test_on_onednn(name, all_feeds):
    assert_gemms_offloaded(check_model(name, all_feeds, backend="onednn"))


@pytest.mark.parametrize(("name", "feeds"), [("resnet50", IMAGES[1]), ("minilm", TOKENS[4])])
def test_bound_to_exact_sizes(name, feeds):
    model = emery.load(model_path(name))
    bound = model.bind({name: array.shape for name, array in feeds.items()})
    for variable, array in feeds.items():
        bound.get_variable_mut(variable)[...] = array
    bound.run()
    for variable, expected in model.run(feeds).items():
        assert_close(bound.get_variable(variable), expected)


def test_the_semantic_search_example():
    source = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    output = run_python(source, ROOT / "examples/semantic_search.py", "How is bread made?")
    assert "dough" in output.splitlines()[1]
