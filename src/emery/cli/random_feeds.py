"""Sizes and feeds for a model that was given none."""

import math
from collections.abc import Mapping

import numpy as np

import emery
from emery.api.dims import to_shape
from emery.base import dim
from emery.base.dtypes import COMPLEX, FLOATS, MINIFLOATS, U8
from emery.base.errors import Error, LimitError, unknown_name
from emery.base.memory import check_memory_fits
from emery.cli.options import given_sizes

# What a symbol is taken to be when nothing says: 1 on a first axis, which is usually the batch.
_DEFAULT_SIZE = 32


def choose_sizes(model: emery.Model, given: list[str] | None) -> dict[str, int]:
    shapes = [to_shape(item.shape or ()) for item in model.inputs]
    symbols = sorted(dim.symbols_of(size for shape in shapes for size in shape))
    leading = dim.symbols_of(shape[0] for shape in shapes if shape)
    sizes = {name: 1 if name in leading else _DEFAULT_SIZE for name in symbols}
    for name, size in given_sizes(given).items():
        if name not in sizes:
            raise unknown_name("symbol", name, sizes)
        sizes[name] = size
    return sizes


def random_feeds(model: emery.Model, sizes: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
    """Normal floats. Integers are 0 or 1, which suits masks and indices alike."""
    random, feeds = np.random.default_rng(seed), {}
    for item in model.inputs:
        if item.kind == "optional":
            continue
        if item.shape is None:
            hint = (
                "its shape with --input"
                if item.kind == "tensor"
                else f"such a {item.kind} from Python"
            )
            raise Error(f"input {item.name!r} cannot be made at random; give {hint}")
        shape = [dim.evaluate(size, sizes) for size in to_shape(item.shape)]
        check_memory_fits(math.prod(shape) * item.dtype.itemsize)
        try:
            if item.dtype in FLOATS | MINIFLOATS | COMPLEX:
                feeds[item.name] = random.standard_normal(shape, np.float32).astype(item.dtype)
            elif item.dtype.hasobject:
                feeds[item.name] = random.integers(0, 2, shape).astype(str)
            else:
                feeds[item.name] = random.integers(0, 2, shape, U8).astype(item.dtype)
        except (MemoryError, ValueError):
            raise LimitError(
                f"input {item.name!r} of shape {shape} does not fit in memory"
            ) from None
    return feeds
