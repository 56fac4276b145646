"""Calibration: choose each activation's qparams from the ranges that the samples give it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emery.api.model import Model
from emery.base.dtypes import F32, U8
from emery.tools.quantization.samples import Feeds
from emery.tools.quantization.sites import Site

_U8_MAX, _I8_MAX = 255, 127
# SmoothQuant's alpha: how much of a channel's range moves into the weights. At 1, new samples
# would have no headroom.
_SMOOTHING_STRENGTHS = (0.25, 0.5, 0.75)
# A range is widened by this fraction over sqrt(rows): the fewer values were seen, the further new
# ones exceed them.
_HEADROOM = 1.5
# Floors that keep scales and smoothing divisors away from zero.
_MIN_RELATIVE_ABSMAX, _MIN_RANGE = 1e-4, 1e-20


class ActivationQParams(NamedTuple):
    """The qparams of a site's activation, as u8.

    If `smoothing` is given, the activation is first divided by it along its last axis, and the
    weights are multiplied by it.
    """

    scale: np.float32
    zero_point: np.uint8
    smoothing: np.ndarray | None
    work: float  # The site's multiplications, as an estimate of what quantizing it saves.


class _Statistics:
    """Per-channel minimum, maximum and sum of squares. A Conv's input counts as one channel."""

    def __init__(self) -> None:
        self.low = self.high = self.squares = np.zeros(())
        self.rows = 0

    def add(self, rows: np.ndarray) -> None:
        self.low = np.minimum(self.low, rows.min(0, initial=0))
        self.high = np.maximum(self.high, rows.max(0, initial=0))
        self.squares = self.squares + np.einsum("rc,rc->c", rows, rows, dtype=float)
        self.rows += len(rows)


def calibrate(
    model: Model, sites: Sequence[Site], samples: Sequence[Feeds]
) -> dict[Site, ActivationQParams]:
    """Run the samples, and return each site's qparams. Sites with non-finite values are omitted."""
    observed = {site: _Statistics() for site in sites}
    for feeds in samples if sites else ():
        results = model.run(feeds, [site.tensor for site in sites])
        for site in sites:
            x = results[site.tensor]
            observed[site].add(x.reshape(-1, 1 if site.is_conv else x.shape[-1]))
    usable = {site: s for site, s in observed.items() if s.rows and np.isfinite(s.squares).all()}
    return {site: _choose_qparams(site, statistics) for site, statistics in usable.items()}


def _choose_qparams(site: Site, stats: _Statistics) -> ActivationQParams:
    """Cover the whole observed range: in a transformer the rare outliers matter most."""
    smoothing = None if site.is_conv else _choose_smoothing(site, stats)
    low, high = _range(stats, 1 if smoothing is None else smoothing)
    scale = (high - low) / _U8_MAX
    headroom = 1 + _HEADROOM / math.sqrt(stats.rows)
    return ActivationQParams(
        F32.type(scale * headroom),
        U8.type(round(-low / scale)),
        smoothing,
        _estimate_work(site, stats),
    )


def _estimate_work(site: Site, stats: _Statistics) -> float:
    """Estimate the multiplications that the site's layers did over all samples."""
    sizes = (
        layer.weights.size / (layer.weights.shape[1] if site.is_conv else 1)
        for layer in site.layers
    )
    return stats.rows * sum(sizes)


def _range(stats: _Statistics, divisors: np.ndarray | float) -> tuple[float, float]:
    """Return the tensor's minimum and maximum after dividing each channel by its divisor."""
    low, high = float((stats.low / divisors).min()), float((stats.high / divisors).max())
    return low, max(high, low + _MIN_RANGE)


def _choose_smoothing(site: Site, stats: _Statistics) -> np.ndarray | None:
    """Choose the per-channel divisors that minimize rounding noise, or None if none help.

    Without them, a few channels with wide ranges would leave the others few quantized values.
    """
    # The magnitudes of all the layers' weights side by side, as [K, N].
    matrix = np.abs(
        np.hstack([layer.weights if layer.axis else layer.weights.T for layer in site.layers])
    )
    input_absmax, weight_absmax = (
        np.maximum(x, max(x.max() * _MIN_RELATIVE_ABSMAX, _MIN_RANGE))
        for x in (np.maximum(stats.high, -stats.low), matrix.max(1))
    )

    def noise(divisors: np.ndarray | None) -> float:
        """Estimate the squared error that rounding adds to the results."""
        divisor = np.ones(len(matrix)) if divisors is None else divisors
        low, high = _range(stats, divisor)
        weights = matrix * divisor[:, None]
        input_noise = ((high - low) / _U8_MAX) ** 2 * np.square(weights).sum() * stats.rows
        input_energy = (stats.squares / divisor**2).sum()
        weight_noise = np.square(weights.max(0) / _I8_MAX).sum() * input_energy
        return input_noise + weight_noise

    choices = [
        (input_absmax**strength / weight_absmax ** (1 - strength)).astype(F32)
        for strength in _SMOOTHING_STRENGTHS
    ]
    return min([None, *choices], key=noise)
