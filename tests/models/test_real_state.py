"""Published models through `Model.state`. `make test-models` runs these."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import emery
from benchmarks import decoding
from benchmarks.cases import phonemes
from benchmarks.catalog import model_path
from tests.support.net import floats
from tests.support.process import ROOT

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize("name", ["smollm", "distilgpt2"])
def test_greedy_tokens_are_onnxruntimes(name):
    own, peer = decoding.EmeryDecoder(name, 2), decoding.PeerDecoder(name, 2)
    for length in (1, 25, 120):
        prompt = decoding.prompt(name, length)
        assert decoding.greedy(own, prompt, 48)[0] == decoding.greedy(peer, prompt, 48)[0]
    line = [
        "generate",
        model_path(name).parent,
        "--prompt",
        "Bread is made of",
        "-n",
        "40",
        "--json",
    ]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "emery", *line]))
    expected = decoding.greedy(peer, report["prompt_tokens"], len(report["tokens"]))[0]
    assert report["tokens"] == expected


@pytest.mark.parametrize(("batch", "rate"), [(1, 16000), (3, 8000)])
def test_silero_equals_passing_the_state_by_hand(batch, rate):
    model = emery.load(model_path("silero"))
    state, memory = model.state({"stateN": "state"}), np.zeros((2, batch, 128), np.float32)
    for seed in range(30):
        feeds = {"input": floats(batch, 576 * rate // 16000, seed=seed) / 9, "sr": rate}
        output, memory = model.run(feeds | {"state": memory}).values()
        np.testing.assert_equal(state.run(feeds), {"output": output})


def test_the_speech_detection_example(tmp_path):
    rate, (speech,) = 22050, emery.load(model_path("piper")).run(phonemes(30)).values()
    pause, spoken = np.zeros(2 * rate), speech.size / rate
    sound = np.concatenate([pause, speech.ravel(), pause, speech.ravel()])
    soundfile.write(tmp_path / "речь.wav", np.stack([sound, sound / 2], 1), rate)
    example = [ROOT / "examples/detect_speech.py", model_path("silero"), tmp_path / "речь.wav"]
    output = subprocess.check_output([sys.executable, *example], text=True)
    times = list(map(float, re.findall(r"[\d.]+", output)))
    assert times == pytest.approx([2, 2 + spoken, 4 + spoken, 4 + 2 * spoken], abs=0.3)
