"""The time to push 10 ms of audio through a stream, against tract's pulsed model."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import tract

import emery
from benchmarks.agreement import relative_error
from benchmarks.engines import ENGINES
from benchmarks.timing import median_milliseconds
from benchmarks.wavenet import wavenet

CHUNK = 160  # Samples: 10 ms at 16 kHz.
_CHECKED_CHUNKS = 50
# The arguments of `wavenet` for each network: channels, stacks, and layers in a stack.
NETWORKS = {"small": (16, 1, 8), "medium": (32, 2, 10), "large": (128, 3, 10)}

Push = Callable[[np.ndarray], np.ndarray]


class PushMeasurement(NamedTuple):
    """Each engine's time per push, and its error."""

    milliseconds: dict[str, float]
    errors: dict[str, float]  # Against onnxruntime's run on the whole signal.


def _emery(path: Path, threads: int) -> Push:
    stream = emery.load(path, threads=threads).stream("T")
    return lambda chunk: next(iter(stream.push({"audio": chunk}).values()))


def _tract(path: Path) -> tuple[Push, int]:
    """Return tract's push function, and its delay: the number of leading frames to discard."""
    model = tract.onnx().load(str(path)).into_model()
    model.transform(tract.Pulse(CHUNK, symbol="T"))
    delay = model.property("pulse.delay").to_numpy().item()
    state = model.into_runnable().spawn_state()
    return (lambda chunk: state.run([chunk])[0].to_numpy()), delay


def measure_pushes(name: str, threads: int, rounds: int) -> PushMeasurement:
    audio = np.random.default_rng(0).standard_normal((1, 1, CHUNK * _CHECKED_CHUNKS), np.float32)
    chunks = [np.ascontiguousarray(chunk) for chunk in np.split(audio, _CHECKED_CHUNKS, 2)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(wavenet(*NETWORKS[name]), path := Path(folder, "wavenet.onnx"))
        (whole,) = ENGINES["onnxruntime"](path, {"audio": audio}, 1)()
        engines = {"emery": (_emery(path, threads), 0), "tract": _tract(path)}
    errors = {}
    for engine, (push, delay) in engines.items():
        streamed = np.concatenate([push(chunk).copy() for chunk in chunks], 2)[..., delay:]
        errors[engine] = relative_error([streamed], [whole[..., : streamed.shape[2]]])
    runners = {name: (lambda push=push: [push(chunks[0])]) for name, (push, _) in engines.items()}
    return PushMeasurement(median_milliseconds(runners, rounds), errors)
