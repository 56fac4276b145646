"""Run unmodified libraries that use onnxruntime, both on it and on Emery."""

import importlib.metadata
import json
import os
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import emery
from benchmarks import client_programs
from benchmarks.cases import phonemes
from benchmarks.catalog import MINILM, PIPER, cache_folder, environment_python, model_path

CLIENTS = tuple(client_programs.PROGRAMS)
# transformers needs an older huggingface_hub than the others, and so has its own environment.
_REQUIREMENTS = {
    "clients": (
        *("magika==1.0.3", "rapidocr==3.10.0", "silero-vad==6.3", "piper-tts==1.8.0"),
        "fastembed==0.10.0",
    ),
    "optimum": ("optimum-onnx==0.1.0", "sentence-transformers==5.7.0"),
}
# The catalog's model for each client that runs on optimum. The embedder's is among the inputs.
_OPTIMUM_MODELS = {
    "sentence-embedder": None,
    "cross-encoder": "ms-marco",
    "optimum-pipeline": "distilbert-sst2",
    "optimum-causal": "smollm",
    **dict.fromkeys(("optimum-t5", "optimum-t5-beams"), "flan-t5-small"),
    **dict.fromkeys(("optimum-whisper", "optimum-whisper-beams"), "whisper-tiny"),
}
_TOKENIZER_FILES = ("config", "tokenizer", "tokenizer_config", "special_tokens_map")
_RUNS = 5


class ClientReport(NamedTuple):
    """A client program's report. The first of `seconds` includes the model's loading."""

    exact: Any
    numbers: list[float]
    seconds: list[float]
    engine: str


def _input_folder() -> Path:
    """Return the cached folder of the client programs' input files, creating it once."""
    from huggingface_hub import hf_hub_download

    folder = cache_folder() / "client-inputs"
    if folder.exists():
        return folder
    (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
    copies = {f"{n}.json": hf_hub_download(MINILM, f"{n}.json") for n in _TOKENIZER_FILES}
    copies["voice.onnx.json"] = hf_hub_download("rhasspy/piper-voices", f"{PIPER}.json")
    copies |= {"model.onnx": model_path("minilm"), "voice.onnx": model_path("piper")}
    for name, path in (copies | {"program.py": __file__}).items():
        shutil.copyfile(path, partial / name)
    page, lines = Image.new("RGB", (1100, 240), "white"), "\n".join(client_programs.SENTENCES)
    ImageDraw.Draw(page).text((30, 30), lines, "black", ImageFont.load_default(28), spacing=30)
    page.save(partial / "page.png")
    (speech,) = emery.load(model_path("piper")).run(phonemes(60)).values()
    resampled = np.interp(
        np.arange(0, speech.size, 22050 / 16000), np.arange(speech.size), speech.flat
    )
    np.save(partial / "speech.npy", np.tile(np.pad(resampled, 16000), 3).astype(np.float32))
    return partial.replace(folder)


def client_python(environment: str) -> Path:
    """Return the Python of an environment with clients, onnxruntime and Emery's dependencies."""
    dependencies = (
        item for item in importlib.metadata.requires("emery") or () if "extra ==" not in item
    )
    engines = "onnxruntime==1.32.*", "torch==2.13.0"
    return environment_python(environment, *_REQUIREMENTS[environment], *engines, *dependencies)


def run_program(python: Path, on_emery: bool, *arguments: str | Path) -> Any:
    """Run a program in a new process, and return the JSON in its last line of output."""
    launcher = ["-m", "emery.compat.onnxruntime"] * on_emery
    output = subprocess.check_output(
        [python, *launcher, *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(emery.__file__).parents[1])},
    )
    return json.loads(output.splitlines()[-1])


def run_client(name: str, on_emery: bool, runs: int = 0) -> ClientReport:
    """Run a client program in a new process: once, and then `runs` more times."""
    python = client_python("optimum" if name in _OPTIMUM_MODELS else "clients")
    folders = [_input_folder()]
    if model := _OPTIMUM_MODELS.get(name):
        folders.append(model_path(model).parent)
    report = run_program(python, on_emery, client_programs.__file__, name, str(runs), *folders)
    return ClientReport(**report)


def measure_client(name: str, rounds: int) -> list[tuple[float, float]]:
    """Return, for Emery and then onnxruntime, the median seconds of the first and later runs."""
    run_client(name, True)  # Warm the code cache.
    timings = [[run_client(name, on, _RUNS).seconds for on in (True, False)] for _ in range(rounds)]
    return [
        (statistics.median(s[0] for s in runs), statistics.median(t for s in runs for t in s[1:]))
        for runs in zip(*timings, strict=True)
    ]
