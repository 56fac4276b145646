"""Reading a prompt and decoding after it, against onnxruntime on the same file."""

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
from benchmarks.speed import PAUSE_SECONDS
from emery.tools import inspection

MODELS = ("smollm", "smollm-q4", "distilgpt2")
PROMPT_TOKENS, DECODED_TOKENS = 512, 32
_PROSE = (
    "The river rose for three days, and on the fourth the miller moved his sacks upstairs. "
    "His daughter counted them twice, because the first count had come out wrong. "
)
_READ_SHAPE = (2**11, 2**16)  # 512 MiB of f32.


def _feeds(tokens: Sequence[int], seen: int) -> dict[str, np.ndarray]:
    end = seen + len(tokens)
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(seen, end)[None],
    }


class EmeryDecoder:
    """Through `Model.state`, which gives all the logits, as the peer does."""

    def __init__(self, name: str, threads: int) -> None:
        self.model = emery.load(model_path(name), threads=threads)
        self._state = self.model.state()

    def read(self, tokens: Sequence[int], seen: int) -> np.ndarray:
        if not seen:
            self._state.reset()
        return self._state.run(_feeds(tokens, seen))["logits"][0, -1]


class PeerDecoder:
    """Each call's keys and values go to the next as OrtValues, so that Python copies none."""

    def __init__(self, name: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session = onnxruntime.InferenceSession(
            model_path(name), options, ["CPUExecutionProvider"]
        )
        pasts = (item for item in self._session.get_inputs() if item.name.startswith("past"))
        self._empty = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in pasts}
        self._cache: dict[str, onnxruntime.OrtValue] = {}

    def read(self, tokens: Sequence[int], seen: int) -> np.ndarray:
        arrays = _feeds(tokens, seen) | ({} if seen else self._empty)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
        logits, *presents = self._session.run_with_ort_values(None, self._cache | values)
        self._cache = dict(zip(self._empty, presents, strict=True))
        return logits.numpy()[0, -1]


def prompt(name: str, length: int) -> list[int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(model_path(name.partition("-")[0]).with_name("tokenizer.json"))
    return tokenizer.compile().encode(_PROSE * length).ids[:length]


def greedy(
    decoder: EmeryDecoder | PeerDecoder, tokens: list[int], count: int
) -> tuple[list[int], list[float]]:
    """The tokens that follow, and the seconds that each took: the first is the prompt's."""
    made, seconds, seen = [], [], 0
    for _ in range(count):
        started = time.perf_counter()
        made.append(int(decoder.read(tokens, seen).argmax()))
        seconds.append(time.perf_counter() - started)
        seen, tokens = seen + len(tokens), made[-1:]
    return made, seconds


class Decoding(NamedTuple):
    """Times are Emery's and onnxruntime's."""

    prompt_seconds: list[float]
    token_seconds: list[float]
    same_tokens: int
    bytes_per_token: int


def measure_decoding(name: str, threads: int, rounds: int) -> Decoding:
    own, tokens = EmeryDecoder(name, threads), prompt(name, PROMPT_TOKENS)
    runs: dict[EmeryDecoder | PeerDecoder, list] = {own: [], PeerDecoder(name, threads): []}
    for _ in range(rounds):
        for decoder, results in runs.items():
            time.sleep(PAUSE_SECONDS)
            results.append(greedy(decoder, tokens, 1 + DECODED_TOKENS))
    ours, theirs = (results[0][0][1:] for results in runs.values())
    return Decoding(
        [statistics.median(seconds[0] for _, seconds in results) for results in runs.values()],
        [
            statistics.median(s for _, seconds in results for s in seconds[1:])
            for results in runs.values()
        ],
        sum(a == b for a, b in zip(ours, theirs, strict=True)),
        _bytes_per_token(own.model),
    )


def _bytes_per_token(model: emery.Model) -> int:
    """The weights of the products, and the caches at their mean length."""
    pasts = (item.shape for item in model.inputs if item.name.startswith("past"))
    cached = sum(4 * heads * size for _, heads, _, size in pasts) * (
        PROMPT_TOKENS + DECODED_TOKENS // 2
    )
    return cached + inspection.product_weight_bytes(model)


def reading_rate(threads: int, rounds: int) -> float:
    """Bytes per second, at best, at which these threads search an array that no cache holds."""
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", _READ_SHAPE), ("y", None))
    ]
    node = helper.make_node("ReduceMax", ["x"], ["y"], axes=[1])
    proto: onnx.ModelProto = helper.make_model(
        helper.make_graph([node], "reading", *ends), opset_imports=[helper.make_opsetid("", 17)]
    )
    model, x = emery.load(proto, threads=threads), np.ones(_READ_SHAPE, np.float32)
    return x.nbytes / min(timeit.repeat(lambda: model(x), number=1, repeat=5 * rounds))
