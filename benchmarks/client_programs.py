"""client_programs.py NAME FOLDER RUNS: use a library that imports onnxruntime, as its users do.

It never imports Emery. Its last line of output is JSON: the result, the times and the engine.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# A workload returns results that must be equal on any engine, and numbers that must be close.
Workload = Callable[[], tuple[Any, Any]]

SENTENCES = [
    "The river rose for three days.",
    "On the fourth, the miller moved his sacks upstairs.",
    "His daughter counted them twice, because the first count had come out wrong.",
]


def magika(folder: Path) -> Workload:
    from magika import Magika

    classifier = Magika()
    files = [folder / name for name in ("page.png", "config.json", "speech.npy", "program.py")]

    def work() -> tuple[Any, Any]:
        found = classifier.identify_paths(files * 8)
        return [str(item.output.label) for item in found], [item.score for item in found]

    return work


def rapidocr(folder: Path) -> Workload:
    from rapidocr import RapidOCR

    reader = RapidOCR()

    def work() -> tuple[Any, Any]:
        found = reader(folder / "page.png")
        return [found.txts, found.boxes.tolist()], found.scores

    return work


def silero_vad(folder: Path) -> Workload:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(np.load(folder / "speech.npy"))
    return lambda: (get_speech_timestamps(sound, model), model.audio_forward(sound, 16000).numpy())


def piper_tts(folder: Path) -> Workload:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "voice.onnx")
    noiseless = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def work() -> tuple[Any, Any]:
        chunks = list(voice.synthesize(" ".join(SENTENCES), noiseless))
        parts = [chunk.audio_float_array for chunk in chunks]
        return [[c.phoneme_ids for c in chunks], list(map(len, parts))], np.concatenate(parts)

    return work


def fastembed(folder: Path) -> Workload:
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=str(folder), local_files_only=True)
    texts = [" ".join(SENTENCES[: 1 + number % 3]) + f" ({number})" for number in range(64)]

    def work() -> tuple[Any, Any]:
        vectors = np.array(list(model.embed(texts)))
        return vectors.shape, vectors

    return work


PROGRAMS = {
    "magika": magika,
    "rapidocr": rapidocr,
    "silero-vad": silero_vad,
    "piper-tts": piper_tts,
    "fastembed": fastembed,
}

if __name__ == "__main__":
    timestamps = [time.perf_counter()]
    work = PROGRAMS[sys.argv[1]](Path(sys.argv[2]))
    for _ in range(1 + int(sys.argv[3])):
        exact, numbers = work()
        timestamps.append(time.perf_counter())
    report = {
        "exact": exact,
        "numbers": np.ravel(numbers).tolist(),
        "seconds": [*np.diff(timestamps)],
    }
    print(json.dumps(report | {"engine": sys.modules["onnxruntime"].__name__}))
