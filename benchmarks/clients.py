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
_REQUIREMENTS = (
    *("magika==1.0.3", "rapidocr==3.10.0", "silero-vad==6.3", "piper-tts==1.8.0"),
    *("fastembed==0.10.0", "onnxruntime==1.32.*", "torch==2.13.0"),
)
_TOKENIZER_FILES = ("config", "tokenizer", "tokenizer_config", "special_tokens_map")
_RUNS = 5


class ClientReport(NamedTuple):
    """A client program's report. The first of `seconds` includes imports and model loading."""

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


def run_client(name: str, on_emery: bool, runs: int = 0) -> ClientReport:
    """Run a client program in a new process: once, and then `runs` more times."""
    dependencies = (
        item for item in importlib.metadata.requires("emery") or () if "extra ==" not in item
    )
    python = environment_python("clients", *_REQUIREMENTS, *dependencies)
    launcher = ["-m", "emery.compat.onnxruntime"] * on_emery
    output = subprocess.check_output(
        [python, *launcher, client_programs.__file__, name, _input_folder(), str(runs)],
        env=os.environ | {"PYTHONPATH": str(Path(emery.__file__).parents[1])},
    )
    return ClientReport(**json.loads(output.splitlines()[-1]))


def measure_client(name: str, rounds: int) -> list[tuple[float, float]]:
    """Return, for Emery and then onnxruntime, the median seconds of the first and later runs."""
    run_client(name, True)  # Warm the code cache.
    timings = [[run_client(name, on, _RUNS).seconds for on in (True, False)] for _ in range(rounds)]
    return [
        (statistics.median(s[0] for s in runs), statistics.median(t for s in runs for t in s[1:]))
        for runs in zip(*timings, strict=True)
    ]
