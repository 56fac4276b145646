"""Choose each tensor's levels from what the samples make of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emery.api.model import Model
from emery.base.dtypes import F32
from emery.tools.quantization.samples import Feeds
from emery.tools.quantization.sites import Site

_LEVELS, _WEIGHT_LEVELS = 255, 127
# How far a channel's range moves into the weights. All of it would leave new samples no room.
_STRENGTHS = (0.25, 0.5, 0.75)
_ROOM = 1.5  # The fewer values were seen, the further new ones will pass them.
_LEAST_SHARE, _LEAST_SPAN = 1e-4, 1e-20


class Steps(NamedTuple):
    """The tensor is divided by `smoothing`, along its last axis, and the weights are multiplied."""

    scale: np.float32
    zero: np.uint8
    smoothing: np.ndarray | None
    work: float  # Its multiplications, as a guide to what quantizing it saves.


class _Statistics:
    """For each channel. An image's are all taken as one."""

    def __init__(self) -> None:
        self.low = self.high = self.squares = np.zeros(())
        self.rows = 0

    def add(self, rows: np.ndarray) -> None:
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        self.squares = self.squares + np.einsum("rc,rc->c", rows, rows, dtype=float)
        self.rows += len(rows)


def calibrate(model: Model, sites: Sequence[Site], samples: Sequence[Feeds]) -> dict[Site, Steps]:
    """A site whose tensor is not finite is left out."""
    seen = {site: _Statistics() for site in sites}
    for feeds in samples if sites else ():
        results = model.run(feeds, [site.tensor for site in sites])
        for site in sites:
            x = results[site.tensor]
            seen[site].add(x.reshape(-1, 1 if site.is_image else x.shape[-1]))
    usable = {site: s for site, s in seen.items() if s.rows and np.isfinite(s.squares).all()}
    return {site: _steps(site, found) for site, found in usable.items()}


def _steps(site: Site, seen: _Statistics) -> Steps:
    """Nothing that was seen is clipped: in a transformer the rare large values matter most."""
    smoothing = None if site.is_image else _smoothing(site, seen)
    low, high = _range(seen, 1 if smoothing is None else smoothing)
    scale = (high - low) / _LEVELS
    room = 1 + _ROOM / math.sqrt(seen.rows)
    return Steps(
        np.float32(scale * room), np.uint8(round(-low / scale)), smoothing, _work(site, seen)
    )


def _work(site: Site, seen: _Statistics) -> float:
    sizes = (
        layer.weights.size / (layer.weights.shape[1] if site.is_image else 1)
        for layer in site.layers
    )
    return seen.rows * sum(sizes)


def _range(seen: _Statistics, divisors: np.ndarray | float) -> tuple[float, float]:
    low, high = float((seen.low / divisors).min()), float((seen.high / divisors).max())
    return low, max(high, low + _LEAST_SPAN)


def _smoothing(site: Site, seen: _Statistics) -> np.ndarray | None:
    """A few channels with wide ranges would leave the others few levels."""
    matrix = np.abs(
        np.hstack([layer.weights if layer.axis else layer.weights.T for layer in site.layers])
    )
    reach, peaks = (
        np.maximum(x, max(x.max() * _LEAST_SHARE, _LEAST_SPAN))
        for x in (np.maximum(seen.high, -seen.low), matrix.max(1))
    )

    def noise(divisors: np.ndarray | None) -> float:
        """What rounding adds to the squares of the results."""
        by = np.ones(len(matrix)) if divisors is None else divisors
        (low, high), weights = _range(seen, by), matrix * by[:, None]
        of_inputs = ((high - low) / _LEVELS) ** 2 * np.square(weights).sum() * seen.rows
        return (
            of_inputs
            + np.square(weights.max(0) / _WEIGHT_LEVELS).sum() * (seen.squares / by**2).sum()
        )

    choices = [(reach**strength / peaks ** (1 - strength)).astype(F32) for strength in _STRENGTHS]
    return min([None, *choices], key=noise)
