"""Published models through `Model.state`. `make test-models` runs these."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from huggingface_hub import hf_hub_download

import emery
from benchmarks import decoding
from benchmarks.cases import phonemes
from benchmarks.catalog import PIPER, model_path
from tests.support.net import assert_close, floats, onnxruntime_session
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


@pytest.mark.parametrize("name", ["whisper-tiny", "flan-t5-small"])
def test_a_merged_decoder_equals_passing_its_caches_by_hand(name):
    path = model_path(name)
    state, session = emery.load(path).state(), onnxruntime_session(path)
    shapes = {item.name: item.shape for item in session.get_inputs()}
    # They have the magnitude of T5's own, since its attention scores are not scaled.
    feeds = {"encoder_hidden_states": floats(2, 9, shapes["encoder_hidden_states"][2]) / 8}
    if "encoder_attention_mask" in shapes:
        feeds["encoder_attention_mask"] = (np.arange(9) < [[9], [6]]).astype(np.int64)
    pasts = {n: floats(2, shape[1], 0, shape[3]) for n, shape in shapes.items() if "past" in n}
    for call in range(5):
        feeds["input_ids"] = np.array([[call], [call + 7]])
        flag = {"use_cache_branch": np.array([call > 0])}
        logits, *presents = session.run(None, feeds | pasts | flag)
        assert_close(state.run(feeds)["logits"], logits, 1e-4)
        pasts |= {n: x for n, x in zip(pasts, presents, strict=True) if x.size}


def test_the_transcription_example(tmp_path):
    voice = Path(hf_hub_download("rhasspy/piper-voices", f"{PIPER}.json")).read_text()
    sounds = "^ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ.$"
    ids = [n for sound in sounds for n in (*json.loads(voice)["phoneme_id_map"][sound], 0)]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": [0, 1, 0]}
    (speech,) = emery.load(model_path("piper")).run(feeds).values()
    first_chunk = np.pad(speech.ravel(), (0, 30 * 22050 - speech.size))
    soundfile.write(tmp_path / "speech.flac", np.append(first_chunk, speech), 22050)
    example = [ROOT / "examples/transcribe.py", tmp_path / "speech.flac"]
    output = subprocess.check_output([sys.executable, *example], text=True)
    assert output.lower().splitlines() == ["the weather is very nice today."] * 2
