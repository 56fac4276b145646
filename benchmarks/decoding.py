"""Prefill and decode speed, against onnxruntime on the same file."""

import statistics
import time
import timeit
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

import emery
from benchmarks.catalog import model_path
from benchmarks.timing import PAUSE_SECONDS
from emery.tools import inspection

MODELS = ("smollm", "smollm-q4", "distilgpt2")
PROMPT_TOKENS, DECODED_TOKENS = 512, 32
_PROSE = (
    "The river rose for three days, and on the fourth the miller moved his sacks upstairs. "
    "His daughter counted them twice, because the first count had come out wrong. "
)
_BANDWIDTH_SHAPE = (2**11, 2**16)  # 512 MiB of f32.


def _feeds(tokens: Sequence[int], past_length: int) -> dict[str, np.ndarray]:
    end = past_length + len(tokens)
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(past_length, end)[None],
    }


class EmeryDecoder:
    """A decoder on `Model.state`, which computes all the logits, as onnxruntime does."""

    def __init__(self, name: str, threads: int) -> None:
        self.model = emery.load(model_path(name), threads=threads)
        self._state = self.model.state()

    def next_logits(self, tokens: Sequence[int], past_length: int) -> np.ndarray:
        if not past_length:
            self._state.reset()
        return self._state.run(_feeds(tokens, past_length))["logits"][0, -1]


class OnnxruntimeDecoder:
    """A decoder on onnxruntime. Its KV cache stays in OrtValues, so Python never copies it."""

    def __init__(self, name: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session = onnxruntime.InferenceSession(
            model_path(name), options, ["CPUExecutionProvider"]
        )
        pasts = (item for item in self._session.get_inputs() if item.name.startswith("past"))
        self._empty = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in pasts}
        self._cache: dict[str, onnxruntime.OrtValue] = {}

    def next_logits(self, tokens: Sequence[int], past_length: int) -> np.ndarray:
        arrays = _feeds(tokens, past_length) | ({} if past_length else self._empty)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
        logits, *presents = self._session.run_with_ort_values(None, self._cache | values)
        self._cache = dict(zip(self._empty, presents, strict=True))
        return logits.numpy()[0, -1]


def prompt_tokens(name: str, length: int) -> list[int]:
    """Return `length` tokens of prose in the model's vocabulary."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(model_path(name.partition("-")[0]).with_name("tokenizer.json"))
    return tokenizer.compile().encode(_PROSE * length).ids[:length]


def decode_greedily(
    decoder: EmeryDecoder | OnnxruntimeDecoder, tokens: list[int], count: int
) -> tuple[list[int], list[float]]:
    """Decode greedily. Return the new tokens, and each one's seconds; the first is the prefill."""
    generated, seconds, past_length = [], [], 0
    for _ in range(count):
        started = time.perf_counter()
        generated.append(int(decoder.next_logits(tokens, past_length).argmax()))
        seconds.append(time.perf_counter() - started)
        past_length, tokens = past_length + len(tokens), generated[-1:]
    return generated, seconds


class Decoding(NamedTuple):
    """One model's results. Each list holds Emery's median and then onnxruntime's."""

    prefill_seconds: list[float]
    decode_seconds: list[float]
    same_tokens: int
    bytes_per_token: int


def measure_decoding(name: str, threads: int, rounds: int) -> Decoding:
    emery_decoder, tokens = EmeryDecoder(name, threads), prompt_tokens(name, PROMPT_TOKENS)
    runs: dict[EmeryDecoder | OnnxruntimeDecoder, list] = {
        emery_decoder: [],
        OnnxruntimeDecoder(name, threads): [],
    }
    for _ in range(rounds):
        for decoder, results in runs.items():
            time.sleep(PAUSE_SECONDS)
            results.append(decode_greedily(decoder, tokens, 1 + DECODED_TOKENS))
    ours, theirs = (results[0][0][1:] for results in runs.values())
    return Decoding(
        [statistics.median(seconds[0] for _, seconds in results) for results in runs.values()],
        [
            statistics.median(s for _, seconds in results for s in seconds[1:])
            for results in runs.values()
        ],
        sum(a == b for a, b in zip(ours, theirs, strict=True)),
        _bytes_per_token(emery_decoder.model),
    )


def _bytes_per_token(model: emery.Model) -> int:
    """Return what one decode step reads: the GEMM weights, and the KV cache at its mean length."""
    pasts = (item.shape for item in model.inputs if item.name.startswith("past"))
    bytes_per_position = sum(4 * heads * size for _, heads, _, size in pasts)  # In f32.
    mean_length = PROMPT_TOKENS + DECODED_TOKENS // 2
    return bytes_per_position * mean_length + inspection.gemm_weight_bytes(model)


def measure_bandwidth(threads: int, rounds: int) -> float:
    """Return the memory bandwidth in bytes per second: the best of ReduceMax on a 512 MiB array."""
    inputs_and_outputs = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", _BANDWIDTH_SHAPE), ("y", None))
    ]
    node = helper.make_node("ReduceMax", ["x"], ["y"], axes=[1])
    proto: onnx.ModelProto = helper.make_model(
        helper.make_graph([node], "bandwidth", *inputs_and_outputs),
        opset_imports=[helper.make_opsetid("", 17)],
    )
    model, x = emery.load(proto, threads=threads), np.ones(_BANDWIDTH_SHAPE, np.float32)
    return x.nbytes / min(timeit.repeat(lambda: model(x), number=1, repeat=5 * rounds))
