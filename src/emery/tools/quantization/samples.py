"""Split the user's samples, and measure a model's error on them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emery.api.arguments import validate_array
from emery.api.model import Model
from emery.base.dtypes import FLOATS
from emery.base.errors import (
    DimensionMismatchError,
    DtypeMismatchError,
    ExecutionError,
    unknown_name_error,
)
from emery.tools.comparison.distance import rms_error

Feeds = Mapping[str, Any]
Samples = Feeds | Sequence[Feeds]
Results = list[dict[str, Any]]

MIN_SAMPLES = 4


def split_samples(model: Model, samples: Samples) -> tuple[list[Feeds], list[Feeds]]:
    """Shuffle the samples. Return those to calibrate on, and a quarter to hold out."""
    if isinstance(samples, Mapping):
        samples = _unstack(model, samples)
    elif not isinstance(samples, Sequence) or not all(
        isinstance(item, Mapping) for item in samples
    ):
        raise DtypeMismatchError(
            "samples must map input names to arrays, or be a list of such feeds"
        )
    if len(samples) < MIN_SAMPLES:
        raise DimensionMismatchError(
            f"there are {len(samples)} samples, but at least {MIN_SAMPLES} are needed"
        )
    shuffled = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
    return shuffled[len(samples) // 4 :], shuffled[: len(samples) // 4]


def _unstack(model: Model, stacks: Feeds) -> list[Feeds]:
    """Split stacked arrays into one feed per sample.

    The first axis counts the samples. It is either the input's own batch axis or an extra one.
    """
    shapes, columns = {item.name: item.shape for item in model.inputs}, {}
    for name, stack in stacks.items():
        if name not in shapes:
            raise unknown_name_error("input", name, shapes)
        array = np.atleast_1d(validate_array(name, stack))
        shape = shapes[name]
        if shape and len(shape) == array.ndim:
            batch = shape[0] if isinstance(shape[0], int) and shape[0] else 1
            count = len(array) // batch
            array = array[: count * batch].reshape(count, batch, *array.shape[1:])
        columns[name] = array
    if len({len(array) for array in columns.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(array)}" for name, array in columns.items())
        raise DimensionMismatchError(f"the inputs must have equally many samples, but {counts}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def run_samples(
    model: Model, samples: Sequence[Feeds], outputs: Sequence[str] | None = None
) -> Results:
    """Run each sample, and keep the outputs that are tensors."""
    runs = (model.run(feeds, outputs).items() for feeds in samples)
    return [{name: x for name, x in run if isinstance(x, np.ndarray)} for run in runs]


def check_comparable(results: Results, needs_tensors: bool) -> None:
    """Raise unless the float model's results can serve as a reference for the error."""
    if needs_tensors and not results[0]:
        raise DtypeMismatchError(
            "no output of the model is a tensor, so its error cannot be measured"
        )
    for name, x in (item for run in results for item in run.items()):
        if x.dtype in FLOATS and not np.isfinite(x).all():
            raise ExecutionError(f"on these samples the model's own output {name!r} is not finite")


def error_between(results: Results, expected: Results, groups: Sequence[Sequence[str]]) -> float:
    """Return the RMS error of the worst group of tensors, over all the samples."""
    errors = [0.0]
    for group in groups:
        runs = zip(results, expected, strict=True)
        pairs = [(run[n], wanted[n]) for run, wanted in runs for n in group if n in wanted]
        if any(a.shape != b.shape for a, b in pairs):
            return math.inf
        if pairs:
            sides = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
            errors.append(rms_error(*sides))
    return max(errors)
