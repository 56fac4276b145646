"""The benchmark's cases: each is a model with seeded inputs of a fixed size."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks import pipeline_inputs
from benchmarks.pipeline_inputs import Feeds


class Case(NamedTuple):
    """A model's name in the catalog, and a function that builds its feeds.

    A transformer also has its `architecture`, as onnxruntime's transformer optimizer takes it: a
    model type, and the heads and hidden size where it cannot find them.
    """

    model: str
    feeds: Callable[[], Feeds]
    architecture: tuple[str | int, ...] = ()


def random_input(name: str, *shape: int) -> Feeds:
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def images(batch: int = 1) -> Feeds:
    return random_input("pixel_values", batch, 3, 224, 224)


def tokens(length: int, batch: int = 1) -> Feeds:
    """Return random tokens for an encoder. Every sequence after the first ends in padding."""
    random = np.random.default_rng(0)
    lengths = np.append(length, random.integers(1, length + 1, batch - 1))
    return {
        "input_ids": random.integers(1000, 30000, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def text_image(height: int = 320, width: int = 480, batch: int = 1) -> Feeds:
    """Return an image of text. On noise, a text detector's outputs would be almost zero."""
    from PIL import Image, ImageDraw  # Not at the top, where it would count toward start-up times.

    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text(
        (8, 8), "Pack my box with five dozen jugs\n" * 9, "black", font_size=24
    )
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1
    return {"x": np.stack([pixels] * batch)}


def file_bytes(batch: int = 1) -> Feeds:
    return {"bytes": np.random.default_rng(0).integers(0, 256, (batch, 2048), np.int32)}


def speech_chunk(batch: int = 1, rate: int = 16000) -> Feeds:
    """Return one chunk of noise for Silero VAD, with an initial state."""
    state = {"state": np.zeros((2, batch, 128), np.float32), "sr": np.array(rate)}
    return random_input("input", batch, 576 * rate // 16000) | state


# "The quick brown fox jumps", as the voice's phoneme IDs.
_SENTENCE = (41, 59, 3, 23, 35, 120, 74, 23, 3, 15, 88, 120, 14, 100, 26, 3)
_SENTENCE += (19, 120, 51, 122, 23, 31, 3, 17, 108, 120, 102, 25, 28, 31)


def phonemes(count: int = 30) -> Feeds:
    """Return Piper's feeds, framed as in training: a start, a pause after each phoneme, an end."""
    with_pauses = np.stack([np.resize(_SENTENCE, count), np.zeros(count, int)], 1)
    ids = np.array([[1, 0, *with_pauses.flat, 2]])
    return {
        "input": ids,
        "input_lengths": np.array([ids.size]),
        "scales": np.array([0, 1, 0], np.float32),  # No noise, so that outputs can be compared.
    }


CASES = {
    "resnet50": Case("resnet50", images),
    "mobilenetv2": Case("mobilenetv2", images),
    "minilm-16": Case("minilm", lambda: tokens(16), ("bert",)),
    "minilm-128": Case("minilm", lambda: tokens(128), ("bert",)),
    "bert-128": Case("bert", lambda: tokens(128), ("bert",)),
    "ocr-det": Case("ocr-det", text_image),
    "ocr-rec": Case("ocr-rec", lambda: random_input("x", 1, 3, 48, 320)),
    "magika": Case("magika", file_bytes),
    "silero": Case("silero", speech_chunk),
    "basic-pitch": Case(
        "basic-pitch", lambda: random_input("serving_default_input_2:0", 1, 43844, 1)
    ),
    "piper": Case("piper", phonemes),
}
# More transformers, which are timed only when they are named: an encoder of 1,500 positions, and a
# reranker that reads one token.
EXTRA_CASES = {
    "whisper-encoder": Case(
        "whisper-tiny-encoder",
        lambda: random_input("input_features", 1, 80, 3000),
        ("bart", 6, 384),
    ),
    "ms-marco-128": Case("ms-marco", lambda: tokens(128), ("bert",)),
}
# Start-up is also measured on a detector whose batch, height and width are all dynamic.
STARTUP_CASES = CASES | {"yolov8n": Case("yolov8n", lambda: random_input("images", 1, 3, 320, 320))}

# The second suite: models that are more than a backbone.
PIPELINE_CASES = {
    "ssdlite": Case("ssdlite", lambda: pipeline_inputs.image(320, 320)),
    "ssdlite-crowded": Case("ssdlite-crowded", lambda: pipeline_inputs.image(320, 320)),
    "faster-rcnn": Case("faster-rcnn", lambda: pipeline_inputs.image(320, 480)),
    "rt-detr": Case("rt-detr", lambda: pipeline_inputs.image(320, 320)),
    "deeplab": Case("deeplab", lambda: pipeline_inputs.image(384, 384)),
    "flow-warp": Case("flow-warp", pipeline_inputs.two_frames),
    "dlrm": Case("dlrm", pipeline_inputs.clicks),
    "dlrm-dynamo": Case("dlrm-dynamo", pipeline_inputs.clicks),
    "graph-net": Case("graph-net", pipeline_inputs.graph),
    "tfidf-1000": Case("tfidf", lambda: pipeline_inputs.passages(1000)),
    "one-hot-1": Case("one-hot", lambda: pipeline_inputs.customers(1)),
    "one-hot-10000": Case("one-hot", lambda: pipeline_inputs.customers(10_000)),
    "xgboost-1": Case("xgboost", lambda: pipeline_inputs.measurements(1)),
}
ALL_CASES = STARTUP_CASES | PIPELINE_CASES | EXTRA_CASES
