"""Read a classifier's labels, and find its top-scoring classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emery.base.dim import Shape, shape_text
from emery.base.dtypes import F64, FLOATS, NUMBERS
from emery.base.errors import DimensionMismatchError, Error
from emery.base.types import TensorType
from emery.formats.files import decode_text
from emery.tools.data.arrays import read_bytes, read_json

_CTC_EXTRA_CLASSES = 1, 2  # The blank, and perhaps a space.


def read_labels(path: str) -> list[str]:
    """Read class labels from a text file with one per line, or from JSON."""
    if path.lower().endswith(".json"):
        return _labels_from_json(path, read_json(path))
    try:
        text = decode_text(read_bytes(path))
    except UnicodeError as error:
        raise Error(f"{path!r} is not UTF-8 text: {error}") from None
    lines = text.rstrip("\n").split("\n") if text.strip() else []
    # Among an OCR dictionary's characters, a space is a label. Among names it is an empty line.
    is_dictionary = 2 * sum(len(line) == 1 for line in lines) > len(lines)
    while lines and not is_dictionary and lines[-1].isspace():
        lines.pop()
    return [line.strip() or line for line in lines]


def _labels_from_json(path: str, labels: Any) -> list[str]:
    """Take a list, an object from numbers to labels or the reverse, or a config that holds one."""
    for key in ("id2label", "label2id"):
        if isinstance(labels, dict) and isinstance(labels.get(key), dict):
            labels = labels[key]
    if isinstance(labels, dict):
        numbers = list(map(str, range(len(labels))))
        if {str(item) for item in labels.values() if type(item) is int} == set(numbers):
            labels = {str(number): label for label, number in labels.items()}
        labels = [labels.get(number) for number in numbers]
    if isinstance(labels, list):  # Keras gives each class of ImageNet as [WordNet id, name].
        labels = [item[-1] if isinstance(item, list) and item else item for item in labels]
    if not isinstance(labels, list) or not all(isinstance(item, str | int) for item in labels):
        raise Error(f"{path!r} must list the labels, or give each by its number from 0")
    # JSON can spell half of a surrogate pair, which no file or terminal can take.
    return [str(label).encode(errors="backslashreplace").decode() for label in labels]


def find_scores(types: Mapping[str, TensorType], labels: Sequence[str] | None) -> tuple[str, int]:
    """Return the name of the output that has a score for each class, and its axis of classes.

    It is the first whose last axis, those of length 1 aside, fits the labels. Without labels, it
    is the first of floats that has several classes, or else of integers.
    """
    axes = {
        name: _class_axis(type_.shape)
        for name, type_ in sorted(types.items(), key=lambda item: item[1].dtype not in FLOATS)
        if type_.dtype in NUMBERS and type_.shape
    }
    counts = {name: types[name].shape[axis] for name, axis in axes.items()}
    for name, count in counts.items():
        if count != 1 if labels is None else count == len(labels) > 0:
            return name, axes[name]
    if labels and (dynamic := [name for name in axes if not isinstance(counts[name], int)]):
        return dynamic[0], axes[dynamic[0]]
    shapes = ", ".join(f"{name!r} {shape_text(type_.shape)}" for name, type_ in types.items())
    if labels is None:
        raise DimensionMismatchError(f"no output has scores to rank: they are {shapes or 'none'}")
    may_be_ctc = any(len(labels) + extra in counts.values() for extra in _CTC_EXTRA_CLASSES)
    raise DimensionMismatchError(
        f"there are {len(labels)} labels, but the outputs are {shapes or 'no tensors'}"
        + "; a background class, or an OCR model's blank and space, needs a line too" * may_be_ctc
    )


def _class_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=len(shape) - 1)


def best_classes(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the top classes along the last axis. Of equal scores the first wins; NaN is last."""
    return np.argsort(-scores.astype(F64), -1, kind="stable")[..., :count]


def top_classes(
    results: Mapping[str, np.ndarray], labels: list[str] | None, count: int
) -> tuple[str, list[list[dict[str, Any]]]]:
    """Find the output that has the scores. Return its name and each row's top classes."""
    name, axis = find_scores({n: TensorType(x.dtype, x.shape) for n, x in results.items()}, labels)
    scores = results[name]
    rows = scores.reshape(-1, scores.shape[axis]).astype(float) if scores.size else np.empty((0, 1))
    return name, [
        [
            {"class": index, "label": labels[index] if labels else None}
            | {"score": _json_number(row[index])}
            for index in best
        ]
        for row, best in zip(rows, best_classes(rows, count).tolist(), strict=True)
    ]


def _json_number(score: float) -> float | str:
    """Return the score as a float, or as text if it is NaN or infinite, which JSON cannot hold."""
    return float(score) if np.isfinite(score) else str(score)
