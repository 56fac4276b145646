"""The benchmark's models against onnxruntime. `make test-models` runs these."""

import pytest

import emery
from benchmarks.cases import CASES, images, tokens
from benchmarks.catalog import model_path
from tests.interface.test_docs import blocks
from tests.support.net import assert_close, assert_native, onnxruntime_session
from tests.support.onednn import assert_products_offloaded, needs_onednn
from tests.support.process import ROOT, run_python

pytestmark = pytest.mark.real_models

IMAGES = [images(batch) for batch in (1, 2, 5)]
TOKENS = [tokens(*size) for size in [(1, 1), (16, 1), (7, 3), (128, 1), (77, 4), (512, 2)]]


def compare(name, all_feeds, **options):
    model, peer = emery.load(model_path(name), **options), onnxruntime_session(model_path(name))
    for feeds in all_feeds:
        for result, expected in zip(model.run(feeds).values(), peer.run(None, feeds), strict=True):
            assert_close(result, expected, 1e-4)
    return model


@pytest.mark.parametrize("name", ["resnet50", "resnet50-dynamo", "mobilenetv2"])
def test_image_classifiers(name):
    assert_native(compare(name, IMAGES))


@pytest.mark.parametrize("name", ["minilm", "bert", "bert-dynamo"])
def test_encoders(name):
    model = compare(name, TOKENS)
    assert_native(model)
    assert not any(part in step.name for step in model.steps for part in ("Erf", "ReduceMean"))
    with pytest.raises(emery.DimensionMismatchError, match=r"513.*512.*input_ids"):
        model.run(tokens(513))


@pytest.mark.parametrize("name", ["ocr-rec", "magika", "basic-pitch"])
def test_other_models(name):
    compare(name, [CASES[name].feeds()])


@pytest.mark.parametrize(("name", "feeds"), [("resnet50", IMAGES[1]), ("minilm", TOKENS[4])])
def test_on_every_target(target, debug_arena, name, feeds):
    compare(name, [feeds])


@needs_onednn
@pytest.mark.parametrize(
    ("name", "all_feeds"),
    [("resnet50", IMAGES), ("mobilenetv2", IMAGES), ("minilm", TOKENS), ("bert", TOKENS[:3])],
)
def test_on_onednn(name, all_feeds):
    assert_products_offloaded(compare(name, all_feeds, backend="onednn"))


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


def test_the_readme_example():
    assert run_python(blocks(ROOT / "README.md", "python")[0]) == "(1, 4, 384)"
