"""Published models exported as native libraries. `make test-models` runs these."""

import numpy as np
import pytest

import emery
from benchmarks import cases
from benchmarks.catalog import model_path
from tests.support.exports import Export, assert_same_bits
from tests.support.net import floats

pytestmark = pytest.mark.real_models

FEEDS = {
    "resnet50": lambda: [cases.images(), cases.images(3)],
    "minilm": lambda: [cases.tokens(16), cases.tokens(128, batch=2)],
    "ocr-det": lambda: [cases.text_image(), cases.text_image(96, 160, batch=2)],
    "magika": lambda: [cases.file_bytes(), cases.file_bytes(5)],
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_c_program_matches_python_bit_for_bit(tmp_path, name):
    model = emery.load(model_path(name))
    with Export(model_path(name), tmp_path).start() as program:
        for feeds in FEEDS[name]():
            assert_same_bits(program.run(feeds), model.run(feeds))
    assert (tmp_path / "libnet.so").stat().st_size < 10**6


def test_silero_with_its_state(tmp_path):
    carry, inputs = {"stateN": "state"}, {"input": "N,576", "state": "2,N,128"}
    state = emery.load(model_path("silero"), inputs=inputs).state(carry)
    with Export(model_path("silero"), tmp_path, carry=carry, inputs=inputs).start() as program:
        for seed in range(20):
            feeds = {"input": floats(2, 576, seed=seed), "sr": np.array(16000)}
            assert_same_bits(program.run(feeds), state.run(feeds))


def test_a_decoder_with_its_kv_caches(tmp_path):
    state, ids = emery.load(model_path("distilgpt2")).state(), np.arange(1000, 1060)[None]
    with Export(model_path("distilgpt2"), tmp_path, carry={}).start() as program:
        for end in range(60, 70):
            positions = np.arange(end)[None]
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(positions)}
            feeds["position_ids"] = positions[:, -ids.size :]
            assert_same_bits(results := program.run(feeds), state.run(feeds))
            ids = results["logits"][:, -1:].argmax(-1)
