"""Speed and error side by side, for quantized files, `precision` and `emery.quantize`."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import emery
from benchmarks.cases import Feeds
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES, PEERS, Runner
from benchmarks.samples import photographs, sentences
from benchmarks.timing import median_milliseconds

_SAMPLES, _TOKENS, _CONTEXT = 64, 128, 32
_TEST_SAMPLES = 8  # They come after the `_SAMPLES` that calibration may use.


def _text_feeds(count: int) -> Feeds:
    return sentences(count, _TOKENS)


def _decode_feeds(new_tokens: int, count: int) -> Feeds:
    """Return feeds with the float model's KV cache for a prompt, and the tokens that follow it."""
    model, total = emery.load(model_path("smollm")), _CONTEXT + new_tokens
    ids = sentences(count, total, "HuggingFaceTB/SmolLM2-135M-Instruct")["input_ids"]
    past = {
        i.name: np.zeros((count, i.shape[1], 0, i.shape[3]), i.dtype)
        for i in model.inputs
        if "past" in i.name
    }

    def step(first: int, last: int) -> Feeds:
        positions = np.tile(np.arange(first, last), (count, 1))
        return {
            "input_ids": ids[:, first:last],
            "attention_mask": np.ones((count, last), int),
            "position_ids": positions,
        }

    present = model.run(step(0, _CONTEXT) | past)
    return step(_CONTEXT, total) | {
        name: present[name.replace("past_key_values", "present")] for name in past
    }


class PrecisionCase(NamedTuple):
    """A float model, a function that builds samples for it, and its quantized file if any."""

    original: str
    feeds: Callable[[int], Feeds]  # It takes the number of samples.
    quantized: str = ""


QUANTIZED_FILES = {
    "minilm-int8": PrecisionCase("minilm", _text_feeds, "minilm-int8"),
    "resnet18-qdq": PrecisionCase("resnet18", photographs, "resnet18-qdq"),
    "resnet50-qdq": PrecisionCase("resnet50", photographs, "resnet50-qdq"),
    "mobilenetv2-qdq": PrecisionCase("mobilenetv2", photographs, "mobilenetv2-qdq"),
    "smollm-q4, 1 token": PrecisionCase("smollm", functools.partial(_decode_feeds, 1), "smollm-q4"),
    "smollm-q4, 64 tokens": PrecisionCase(
        "smollm", functools.partial(_decode_feeds, 64), "smollm-q4"
    ),
}
FLOAT_FILES = {
    "resnet50": PrecisionCase("resnet50", photographs),
    "minilm": PrecisionCase("minilm", _text_feeds),
    "bert": PrecisionCase("bert", _text_feeds),
}
# The error budgets for `emery.quantize`.
BUDGETS = {"resnet50": 0.05, "minilm": 0.1}


class SpeedAndError(NamedTuple):
    """Each engine's time and error."""

    milliseconds: dict[str, float]
    errors: dict[str, float]  # Of the first output, against Emery's f32 run of the original.


Engine = Callable[[Feeds, int], Runner]


def _relative_rms_error(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def _measure(
    case: PrecisionCase, engines: dict[str, Engine], threads: int, rounds: int
) -> SpeedAndError:
    """Time one sample, and measure the error on several that were not used for calibration."""
    stacks = case.feeds(_SAMPLES + _TEST_SAMPLES)
    feeds = {name: stack[:1].copy() for name, stack in stacks.items()}
    engines = {"f32": functools.partial(ENGINES["emery"], model_path(case.original)), **engines}
    runners = {name: engine(feeds, threads) for name, engine in engines.items()}
    results: dict[str, list[np.ndarray]] = {name: [] for name in runners}
    for number in range(_SAMPLES, _SAMPLES + _TEST_SAMPLES):
        for name, stack in stacks.items():
            feeds[name][:] = stack[number]
        for name, runner in runners.items():
            results[name].append(runner()[0])
    errors = {
        name: _relative_rms_error(np.array(found), np.array(results["f32"]))
        for name, found in results.items()
    }
    return SpeedAndError(median_milliseconds(runners, rounds), errors)


def _engines_for(path: Path) -> dict[str, Engine]:
    return {name: functools.partial(ENGINES[name], path) for name in ("emery", *PEERS)}


def measure_file(case: PrecisionCase, threads: int, rounds: int) -> SpeedAndError:
    """Measure a quantized file on every engine, beside its float original on Emery."""
    return _measure(case, _engines_for(model_path(case.quantized)), threads, rounds)


def measure_precisions(case: PrecisionCase, threads: int, rounds: int) -> SpeedAndError:
    """Measure a float model in Emery's bf16 and int8, and in OpenVINO's bf16."""

    def engine(name: str, precision: str) -> Engine:
        return functools.partial(ENGINES[name], model_path(case.original), precision=precision)

    engines = {
        "bf16": engine("emery", "bf16"),
        "openvino": engine("openvino", "bf16"),
        "int8": engine("emery", "int8"),
    }
    return _measure(case, engines, threads, rounds)


def measure_quantize(
    name: str, thread_counts: list[int], rounds: int
) -> tuple[emery.QuantizationReport, list[SpeedAndError]]:
    """Run `emery.quantize` on a model, and measure the result at each thread count."""
    case = FLOAT_FILES[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        report = emery.quantize(model_path(name), case.feeds(_SAMPLES), BUDGETS[name], path)
        return report, [
            _measure(case, _engines_for(path), threads, rounds) for threads in thread_counts
        ]
