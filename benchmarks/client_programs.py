"""client_programs.py NAME RUNS INPUTS [MODEL]: use a library that imports onnxruntime.

INPUTS and MODEL are folders. It never imports Emery. Its last line of output is JSON: the result,
the times and the engine.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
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
TEXTS = [" ".join(SENTENCES[: 1 + number % 3]) + f" ({number})" for number in range(64)]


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

    def work() -> tuple[Any, Any]:
        vectors = np.array(list(model.embed(TEXTS)))
        return vectors.shape, vectors

    return work


def sentence_embedder(folder: Path) -> Workload:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), backend="onnx")

    def work() -> tuple[Any, Any]:
        vectors = model.encode(TEXTS)
        return vectors.shape, vectors

    return work


def cross_encoder(_: Path, exported: Path) -> Workload:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(exported), backend="onnx")

    def work() -> tuple[Any, Any]:
        scores = model.predict([("Who counted the sacks?", text) for text in TEXTS])
        return int(scores.argmax()) % len(SENTENCES), scores

    return work


def optimum_pipeline(_: Path, exported: Path) -> Workload:
    from optimum.onnxruntime import pipeline

    classifier = pipeline("text-classification", str(exported))

    def work() -> tuple[Any, Any]:
        found = classifier(TEXTS[:16])
        return [item["label"] for item in found], [item["score"] for item in found]

    return work


def _generating(model: Any, inputs: Any, beams: int) -> Workload:
    """Generate tokens. The numbers are the first of every step's logits."""

    def work() -> tuple[Any, Any]:
        options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        found = model.generate(**inputs, **options, max_new_tokens=32, num_beams=beams)
        return found["sequences"].tolist(), [step[:, :1000].numpy() for step in found["logits"]]

    return work


def optimum_causal(_: Path, exported: Path) -> Workload:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(exported)(" ".join(SENTENCES), return_tensors="pt")
    return _generating(ORTModelForCausalLM.from_pretrained(exported), inputs, beams=1)


def optimum_t5(_: Path, exported: Path, beams: int) -> Workload:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    prompt = "Translate to German: " + " ".join(SENTENCES)
    inputs = AutoTokenizer.from_pretrained(exported)(prompt, return_tensors="pt")
    # optimum gives this model's merged decoder placeholders of a size that no engine accepts.
    model = ORTModelForSeq2SeqLM.from_pretrained(exported, use_merged=False)
    return _generating(model, inputs, beams)


def optimum_whisper(folder: Path, exported: Path, beams: int) -> Workload:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor

    sound = np.load(folder / "speech.npy")
    extract = AutoFeatureExtractor.from_pretrained(exported)
    inputs = extract(sound, sampling_rate=16000, return_tensors="pt")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(exported)
    return _generating(model, {**inputs, "language": "en"}, beams)


PROGRAMS: dict[str, Callable[..., Workload]] = {
    "magika": magika,
    "rapidocr": rapidocr,
    "silero-vad": silero_vad,
    "piper-tts": piper_tts,
    "fastembed": fastembed,
    "sentence-embedder": sentence_embedder,
    "cross-encoder": cross_encoder,
    "optimum-pipeline": optimum_pipeline,
    "optimum-causal": optimum_causal,
    "optimum-t5": partial(optimum_t5, beams=1),
    "optimum-t5-beams": partial(optimum_t5, beams=4),
    "optimum-whisper": partial(optimum_whisper, beams=1),
    "optimum-whisper-beams": partial(optimum_whisper, beams=4),
}


def measure(name: str, runs: int, folders: list[Path]) -> dict[str, Any]:
    """Set a program up and run it, and then run it `runs` more times."""
    timestamps = [time.perf_counter()]
    work = PROGRAMS[name](*folders)
    for _ in range(1 + runs):
        exact, numbers = work()
        timestamps.append(time.perf_counter())
    return {
        "exact": exact,
        "numbers": np.ravel(numbers).tolist(),
        "seconds": [*np.diff(timestamps)],
        "engine": sys.modules["onnxruntime"].__name__,
    }


if __name__ == "__main__":
    # With PyTorch and transformers, this takes seconds on either engine, and would hide them both.
    with contextlib.suppress(ModuleNotFoundError):
        import sentence_transformers  # noqa: F401
    assert "onnxruntime" not in sys.modules
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), [*map(Path, sys.argv[3:])])))
