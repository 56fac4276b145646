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
from benchmarks.speed import median_milliseconds

_SAMPLES, _TOKENS, _CONTEXT = 64, 128, 32
_JUDGED_SAMPLES = 8


def _text(count: int) -> Feeds:
    return sentences(count, _TOKENS)


def _continuation(new_tokens: int, count: int) -> Feeds:
    """The float model's own keys and values for a prompt, and the tokens that come next."""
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


class Case(NamedTuple):
    original: str
    feeds: Callable[[int], Feeds]  # For a count of samples.
    quantized: str = ""


QUANTIZED_FILES = {
    "minilm-int8": Case("minilm", _text, "minilm-int8"),
    "resnet18-qdq": Case("resnet18", photographs, "resnet18-qdq"),
    "resnet50-qdq": Case("resnet50", photographs, "resnet50-qdq"),
    "mobilenetv2-qdq": Case("mobilenetv2", photographs, "mobilenetv2-qdq"),
    "smollm-q4, 1 token": Case("smollm", functools.partial(_continuation, 1), "smollm-q4"),
    "smollm-q4, 64 tokens": Case("smollm", functools.partial(_continuation, 64), "smollm-q4"),
}
FLOAT_FILES = {
    "resnet50": Case("resnet50", photographs),
    "minilm": Case("minilm", _text),
    "bert": Case("bert", _text),
}
BUDGETS = {"resnet50": 0.05, "minilm": 0.1}


class Measured(NamedTuple):
    milliseconds: dict[str, float]
    errors: dict[str, float]  # Of the first output, from Emery's for the original in f32.


Engine = Callable[[Feeds, int], Runner]


def error_of(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def _measure(case: Case, engines: dict[str, Engine], threads: int, rounds: int) -> Measured:
    """The error is of several samples, none of them calibrated on. One of them is timed."""
    stacks = case.feeds(_SAMPLES + _JUDGED_SAMPLES)
    feeds = {name: stack[:1].copy() for name, stack in stacks.items()}
    engines = {"f32": functools.partial(ENGINES["emery"], model_path(case.original)), **engines}
    runners = {name: engine(feeds, threads) for name, engine in engines.items()}
    results: dict[str, list[np.ndarray]] = {name: [] for name in runners}
    for number in range(_SAMPLES, _SAMPLES + _JUDGED_SAMPLES):
        for name, stack in stacks.items():
            feeds[name][:] = stack[number]
        for name, runner in runners.items():
            results[name].append(runner()[0])
    errors = {
        name: error_of(np.array(found), np.array(results["f32"])) for name, found in results.items()
    }
    return Measured(median_milliseconds(runners, rounds), errors)


def _all_on(path: Path) -> dict[str, Engine]:
    return {name: functools.partial(ENGINES[name], path) for name in ("emery", *PEERS)}


def measure_file(case: Case, threads: int, rounds: int) -> Measured:
    return _measure(case, _all_on(model_path(case.quantized)), threads, rounds)


def measure_precisions(case: Case, threads: int, rounds: int) -> Measured:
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
) -> tuple[emery.QuantizationReport, list[Measured]]:
    case = FLOAT_FILES[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        report = emery.quantize(model_path(name), case.feeds(_SAMPLES), BUDGETS[name], path)
        return report, [_measure(case, _all_on(path), threads, rounds) for threads in thread_counts]
