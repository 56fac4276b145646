"""Real photographs and sentences, for calibrating and evaluating quantized models."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
from matplotlib.cbook import get_sample_data
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.cases import Feeds

_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIDE = 224
_SENTENCE = re.compile(r"(?<=\. )[A-Z][a-z ,’-]{60,200}\.")


def photograph_paths() -> list[Path]:
    """Return the photos in scikit-image, scikit-learn and Matplotlib."""
    paths = [Path(skimage.data.__file__).with_name(name) for name in _PHOTOGRAPHS]
    return [*paths, *load_sample_images().filenames, get_sample_data("grace_hopper.jpg", False)]


def photographs(count: int) -> Feeds:
    """Return seeded crops of those photos."""
    paths, random, crops = photograph_paths(), np.random.default_rng(0), []
    for number in range(count):
        with Image.open(paths[number % len(paths)]) as picture:
            side = int(min(picture.size) * random.uniform(0.5, 1))
            left, top = (random.integers(size - side + 1) for size in picture.size)
            box = (left, top, left + side, top + side)
            crops.append(np.asarray(picture.convert("RGB").resize((_SIDE, _SIDE), box=box)))
    pixels = (np.stack(crops) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
    return {"pixel_values": pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def sentences(count: int, length: int, vocabulary: str = "Xenova/all-MiniLM-L6-v2") -> Feeds:
    """Return passages of Python's manual, each truncated or padded to `length` tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(vocabulary).compile()
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(_SENTENCE.findall(text)))
    random = np.random.default_rng(0)
    passages = [" ".join(random.choice(found, length // 12 + 1)) for _ in range(count)]
    ids = np.zeros((count, length), np.int64)
    for row, encoded in zip(ids, tokenizer.encode_batch(passages), strict=True):
        *words, end = filter(None, encoded.ids)
        truncated = [*words[: length - 1], end]
        row[: len(truncated)] = truncated
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
