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
def test_greedy_tokens_match_onnxruntime(name):
    ours, theirs = decoding.EmeryDecoder(name, 2), decoding.OnnxruntimeDecoder(name, 2)
    for length in (1, 25, 120):
        prompt = decoding.prompt_tokens(name, length)
        assert (
            decoding.decode_greedily(ours, prompt, 48)[0]
            == decoding.decode_greedily(theirs, prompt, 48)[0]
        )
    arguments = [
        "generate",
        model_path(name).parent,
        "--prompt",
        "Bread is made of",
        "-n",
        "40",
        "--json",
    ]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "emery", *arguments]))
    expected = decoding.decode_greedily(theirs, report["prompt_tokens"], len(report["tokens"]))[0]
    assert report["tokens"] == expected


@pytest.mark.parametrize(("batch", "rate"), [(1, 16000), (3, 8000)])
def test_silero_equals_passing_the_state_by_hand(batch, rate):
    model = emery.load(model_path("silero"))
    state, lstm_state = model.state({"stateN": "state"}), np.zeros((2, batch, 128), np.float32)
    for seed in range(30):
        feeds = {"input": floats(batch, 576 * rate // 16000, seed=seed) / 9, "sr": rate}
        output, lstm_state = model.run(feeds | {"state": lstm_state}).values()
        np.testing.assert_equal(state.run(feeds), {"output": output})


def test_the_speech_detection_example(tmp_path):
    rate, (speech,) = 22050, emery.load(model_path("piper")).run(phonemes(30)).values()
    pause, duration = np.zeros(2 * rate), speech.size / rate
    sound = np.concatenate([pause, speech.ravel(), pause, speech.ravel()])
    soundfile.write(tmp_path / "речь.wav", np.stack([sound, sound / 2], 1), rate)
    example = [ROOT / "examples/detect_speech.py", model_path("silero"), tmp_path / "речь.wav"]
    output = subprocess.check_output([sys.executable, *example], text=True)
    times = list(map(float, re.findall(r"[\d.]+", output)))
    assert times == pytest.approx([2, 2 + duration, 4 + duration, 4 + 2 * duration], abs=0.3)
