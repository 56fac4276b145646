"""Inputs of the detectors, recommenders and tabular pipelines, for exporting and for running them.

Libraries are imported inside the functions, where they do not count toward start-up times.
"""

import numpy as np

Feeds = dict[str, np.ndarray]

EMBEDDING_TABLES, EMBEDDING_ROWS, DENSE_FEATURES = 8, 20_000, 13
NODE_FEATURES, TREE_FEATURES = 64, 30
_CATEGORIES = {"country": 40, "device": 5, "channel": 12, "product": 100}
_MEASURES = ("age", "income", "visits", "balance")


def photograph(height: int, width: int, box: tuple[int, ...] | None = None) -> np.ndarray:
    """Return a photograph, or the part of it in `box`, as three planes of values from 0 to 1."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    picture = Image.fromarray(load_sample_image("china.jpg")).resize((width, height), box=box)
    return np.asarray(picture).transpose(2, 0, 1).astype(np.float32, order="C") / 255


def image(height: int, width: int) -> Feeds:
    return {"images": photograph(height, width)[None]}


def blank_image(height: int, width: int) -> Feeds:
    """Return a gray image, in which the detectors find nothing."""
    return {"images": np.full((1, 3, height, width), 0.5, np.float32)}


def two_frames(height: int = 256, width: int = 256) -> Feeds:
    """Return two views of a photograph, a few pixels apart."""
    boxes = {"first": (0, 0, 400, 400), "second": (9, 5, 409, 405)}
    return {name: photograph(height, width, box)[None] for name, box in boxes.items()}


def clicks(batch: int = 128, shortest: int = 1, longest: int = 20) -> Feeds:
    """Return dense features, and for each table a bag of rows for each sample, as offsets."""
    random = np.random.default_rng(0)
    feeds = {"dense": random.standard_normal((batch, DENSE_FEATURES), np.float32)}
    for table in range(EMBEDDING_TABLES):
        lengths = random.integers(shortest, longest + 1, batch)
        feeds[f"indices{table}"] = random.integers(0, EMBEDDING_ROWS, lengths.sum())
        feeds[f"offsets{table}"] = np.cumsum(lengths) - lengths
    return feeds


def graph(nodes: int = 2000, edges: int = 16_000) -> Feeds:
    random = np.random.default_rng(0)
    return {
        "nodes": random.standard_normal((nodes, NODE_FEATURES), np.float32),
        "edges": random.integers(0, nodes, (2, edges)),
    }


def labeled_passages(count: int, seed: int = 0) -> tuple[list[str], list[int]]:
    """Return passages of Python's manual, each with one of four labels that follow its topic."""
    from pydoc_data.topics import topics

    pages = [words for text in topics.values() if len(words := text.split()) > 200]
    random, passages = np.random.default_rng(seed), []
    chosen = random.integers(0, len(pages), count)
    for page in chosen:
        length = random.integers(10, 60)
        start = random.integers(len(pages[page]) - length)
        passages.append(" ".join(pages[page][start : start + length]))
    return passages, (chosen % 4).tolist()


def passages(count: int) -> Feeds:
    return {"text": np.array(labeled_passages(count)[0], object).reshape(count, 1)}


def customers(count: int, seed: int = 0) -> Feeds:
    """Return a table of string and number columns, with one feed for each column."""
    random, feeds = np.random.default_rng(seed), {}
    for name, size in _CATEGORIES.items():
        values = np.array([f"{name}-{number}" for number in range(size)], object)
        feeds[name] = random.choice(values, (count, 1))
    return feeds | {name: random.normal(50, 15, (count, 1)).astype("f") for name in _MEASURES}


def measurements(count: int, seed: int = 0) -> Feeds:
    return {"rows": np.random.default_rng(seed).standard_normal((count, TREE_FEATURES), np.float32)}
