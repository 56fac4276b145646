"""Models that onnxruntime's converters wrote, with the search for tokens in their graphs."""

import numpy as np

from benchmarks.cases import Feeds, random_input
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES
from benchmarks.speed import median_milliseconds

LENGTH = 64
# A model's name, and its number of beams.
CASES = (
    *(("distilgpt2-greedy", 1), ("distilgpt2-beams", 4)),
    *(("t5-small-beams", 1), ("t5-small-beams", 4)),
    *(("whisper-tiny-beams", 1), ("whisper-tiny-beams", 4)),
)
# Two prompts for each model, of which the second is padded.
_PROMPTS = {
    "distilgpt2": [
        [464, 1266, 835, 284, 2193, 257, 649, 3303, 318],
        [50256, 50256, 3198, 1110, 11, 257, 1310, 2576, 3706],
    ],
    "t5": [
        [13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 11, 8, 2004, 19, 182, 508, 5, 1],
        [0, 0, 0, 0, 0, 0, 0, 0, 13959, 1566, 12, 2379, 10, 1804, 1379, 5, 1],
    ],
}
_WHISPER_PROMPT = [50258, 50259, 50359]  # To transcribe English, with timestamps.


def search_feeds(name: str, beams: int, batch: int = 1, min_length: int = LENGTH) -> Feeds:
    """Return the feeds for sequences of at most `LENGTH` tokens."""
    integers: dict[str, list] = {"max_length": [LENGTH], "min_length": [min_length]}
    feeds = {"repetition_penalty": np.array([1.1], np.float32)}
    if "beams" in name:
        integers |= {"num_beams": [beams], "num_return_sequences": [beams]}
        feeds["length_penalty"] = np.array([1], np.float32)
    if "whisper" in name:
        integers |= {"decoder_input_ids": [_WHISPER_PROMPT] * batch, "logits_processor": [1]}
        feeds |= random_input("input_features", batch, 80, 3000)
    else:
        integers["input_ids"] = _PROMPTS[name.partition("-")[0]][:batch]
    return feeds | {key: np.array(each, np.int32) for key, each in integers.items()}


def measure_search(name: str, beams: int, threads: int, rounds: int) -> tuple[float, float, bool]:
    """Return Emery's milliseconds, onnxruntime's, and whether their tokens are the same."""
    path, feeds = model_path(name), search_feeds(name, beams)
    runners = {engine: ENGINES[engine](path, feeds, threads) for engine in ("emery", "onnxruntime")}
    ours, theirs = (runner()[0] for runner in runners.values())
    times = median_milliseconds(runners, rounds)
    return times["emery"], times["onnxruntime"], np.array_equal(ours, theirs)
