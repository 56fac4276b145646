"""Libraries that use onnxruntime, unmodified, on it and on Emery."""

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
from benchmarks.catalog import MINILM, PIPER, cache_folder, environment, model_path

CLIENTS = tuple(client_programs.PROGRAMS)
_REQUIREMENTS = (
    *("magika==1.0.3", "rapidocr==3.10.0", "silero-vad==6.3", "piper-tts==1.8.0"),
    *("fastembed==0.10.0", "onnxruntime==1.32.*", "torch==2.13.0"),
)
_TOKENIZER_FILES = ("config", "tokenizer", "tokenizer_config", "special_tokens_map")
_RUNS = 5


class Outcome(NamedTuple):
    """The first of the `seconds` includes importing the library and loading its models."""

    exact: Any
    numbers: list[float]
    seconds: list[float]
    engine: str


def _inputs() -> Path:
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
    (spoken,) = emery.load(model_path("piper")).run(phonemes(60)).values()
    slower = np.interp(
        np.arange(0, spoken.size, 22050 / 16000), np.arange(spoken.size), spoken.flat
    )
    np.save(partial / "speech.npy", np.tile(np.pad(slower, 16000), 3).astype(np.float32))
    return partial.replace(folder)


def run_client(name: str, on_emery: bool, runs: int = 0) -> Outcome:
    needs = (item for item in importlib.metadata.requires("emery") or () if "extra ==" not in item)
    python = environment("clients", *_REQUIREMENTS, *needs)
    switch = ["-m", "emery.compat.onnxruntime"] * on_emery
    output = subprocess.check_output(
        [python, *switch, client_programs.__file__, name, _inputs(), str(runs)],
        env=os.environ | {"PYTHONPATH": str(Path(emery.__file__).parents[1])},
    )
    return Outcome(**json.loads(output.splitlines()[-1]))


def measure_client(name: str, rounds: int) -> list[tuple[float, float]]:
    """For Emery and onnxruntime: the seconds to the first result, and those of each later one."""
    run_client(name, True)  # It fills the code cache.
    taken = [[run_client(name, on, _RUNS).seconds for on in (True, False)] for _ in range(rounds)]
    return [
        (statistics.median(s[0] for s in runs), statistics.median(t for s in runs for t in s[1:]))
        for runs in zip(*taken, strict=True)
    ]
