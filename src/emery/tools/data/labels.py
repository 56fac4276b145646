"""Read a classifier's labels, and find its top-scoring classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emery.base.dtypes import NUMBERS
from emery.base.errors import DimensionMismatchError, Error
from emery.formats.files import decode_text
from emery.tools.data.arrays import read_bytes, read_json


def read_labels(path: str) -> list[str]:
    """Read class labels from a text file with one per line, or from JSON.

    The JSON is a list, an object keyed by class number, or a config with `id2label`.
    """
    if path.lower().endswith(".json"):
        return _labels_from_json(path, read_json(path))
    try:
        text = decode_text(read_bytes(path))
    except UnicodeError as error:
        raise Error(f"{path!r} is not UTF-8 text: {error}") from None
    return [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []


def _labels_from_json(path: str, labels: Any) -> list[str]:
    if isinstance(labels, dict):
        labels = labels.get("id2label", labels)
    if isinstance(labels, dict):
        labels = [labels.get(str(number)) for number in range(len(labels))]
    if not isinstance(labels, list) or not all(isinstance(item, str | int) for item in labels):
        raise Error(f"{path!r} must list the labels, or give each by its number from 0")
    return list(map(str, labels))


def top_classes(
    results: Mapping[str, np.ndarray], labels: list[str], count: int
) -> tuple[str, list[list[dict[str, Any]]]]:
    """Find the first output with a score per label. Return its name and each row's top classes."""
    for name, array in results.items():
        sizes = [size for size in array.shape if size != 1] or [1]
        if array.dtype in NUMBERS and sizes[-1] == len(labels) > 0:
            rows = array.reshape(-1, len(labels)).astype(float)
            return name, [
                [
                    {"class": index, "label": labels[index], "score": _json_number(row[index])}
                    for index in np.argsort(-row, kind="stable")[:count].tolist()
                ]
                for row in rows
            ]
    shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in results.items())
    raise DimensionMismatchError(f"there are {len(labels)} labels, but the outputs are {shapes}")


def _json_number(score: float) -> float | str:
    """Return the score as a float, or as text if it is NaN or infinite, which JSON cannot hold."""
    return float(score) if np.isfinite(score) else str(score)
