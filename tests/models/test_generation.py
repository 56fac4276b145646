"""Models with a search in their graphs, as onnxruntime's converters write them."""

import numpy as np
import pytest

import emery
from benchmarks.catalog import SEARCH_MODELS, model_path
from benchmarks.generation import LENGTH, search_feeds
from tests.support.net import assert_close, onnxruntime_session

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize("name", SEARCH_MODELS)
def test_the_tokens_are_those_of_onnxruntime(name):
    model, session = emery.load(model_path(name)), onnxruntime_session(model_path(name))
    assert [step.name for step in model.steps if step.executor != "native"] == ["SearchLoop"]
    # onnxruntime's greedy search leaves the rest uninitialized if all the sequences end early.
    shortest = 0 if "beams" in name else LENGTH
    for beams, batch, min_length in ((1, 1, LENGTH), (3, 2, shortest)):
        feeds = search_feeds(name, beams, batch, min_length)
        (sequences, *scores), expected = model.run(feeds).values(), session.run(None, feeds)
        np.testing.assert_array_equal(sequences, expected[0])
        assert_close(scores, expected[1:], 1e-4)
