"""Real TFLite models against LiteRT. `make test-models` runs these."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import emery
from benchmarks.tflite_models import FLOAT_MODELS, WAKE_WORDS, tflite_path
from benchmarks.tflite_speed import allowed_error, tflite_errors
from tests.support.net import assert_native
from tests.support.tflite import litert, serialize_model

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_models(name):
    model = emery.load(tflite_path(name))
    assert_native(model)
    error, spread = tflite_errors(model, tflite_path(name))
    assert error <= allowed_error(spread)
    assert spread < 1e-3


@pytest.mark.parametrize("name", WAKE_WORDS)
def test_wake_words_over_a_hundred_calls(name):
    """On noise the answer is nearly always zero, so the score before it is compared too."""
    contents, rng = tflite_path(name).read_bytes(), np.random.default_rng(0)
    score, contents = expose_last_dense_output(contents)
    model, run_litert = emery.load(tflite_path(name)), litert(contents)
    (item,), scores = model.inputs, set()
    for _ in range(100):
        features = rng.integers(-128, 128, item.shape).astype(np.int8)
        expected = run_litert(features)
        for key, result in model.run({item.name: features}, expected).items():
            assert result.dtype == expected[key].dtype
            assert np.abs(result.astype(int) - expected[key]).max() <= 1
        scores.add(expected[score].item())
    assert len(scores) > 5


def expose_last_dense_output(contents):
    """Make the last FullyConnected's result an output. Returns its name and the new file."""
    model = schema.ModelT.InitFromPackedBuf(contents, 0)
    main, dense = model.subgraphs[0], schema.BuiltinOptions.FullyConnectedOptions
    (index,) = [op for op in main.operators if op.builtinOptionsType == dense][-1].outputs
    main.outputs = [*main.outputs, index]
    return main.tensors[index].name.decode(), serialize_model(model)
