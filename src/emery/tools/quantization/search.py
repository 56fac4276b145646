"""Find the layers that must stay in float for the error to be within its budget."""

import bisect
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from emery.api.load import load, open_model
from emery.api.model import Model
from emery.base.errors import LimitError, UnsupportedOperatorError
from emery.base.locks import cached_property
from emery.formats.locating import ModelSource
from emery.tools.quantization.calibration import calibrate
from emery.tools.quantization.qdq import build_qdq_model
from emery.tools.quantization.samples import (
    Feeds,
    Samples,
    check_comparable,
    error_between,
    run_samples,
    split_samples,
)
from emery.tools.quantization.sites import Site, find_sites, read_for_quantization

_SAMPLES_FOR_RANKING = 8
# The error tends to be a little larger on held-out samples than on those that set the ranges.
_MARGIN = 0.95
_TIMED_SECONDS, _MIN_TIMED_RUNS = 1.0, 5


class QuantizedModel(NamedTuple):
    """The model with some of its sites quantized, both serialized and compiled."""

    sites: frozenset[Site]
    contents: bytes
    model: Model


class QuantizationSearch:
    """A search for the most sites that can be quantized within an error budget.

    Candidates are chosen on the calibration samples. The held-out samples can only reject the
    choice, and the search then repeats with a lower target. Only the best candidate so far is
    kept loaded, since each holds a copy of the weights.
    """

    def __init__(self, source: ModelSource, samples: Samples, threads: int | None) -> None:
        self._proto, is_upgraded = read_for_quantization(source)
        self._threads = threads
        self._original = load(source, threads=threads)
        self.calibration, self.held_out = split_samples(self._original, samples)
        self._expected = run_samples(self._original, [*self.calibration, *self.held_out])
        check_comparable(self._expected)
        self.sites = find_sites(self._proto.graph)
        # Upgrading can rename tensors, so calibration must run the upgraded graph. Errors are still
        # measured against the user's own model.
        model = open_model(self._proto, threads=threads) if is_upgraded else self._original
        self._qparams = calibrate(model, self.sites, self.calibration)
        if not self._qparams:
            raise UnsupportedOperatorError(
                "the model has no Conv, Gemm or MatMul with constant f32 weights to quantize"
            )
        self._errors: dict[tuple[frozenset[Site], int], float] = {}
        self._best: QuantizedModel | None = None

    def find(self, budget: float) -> tuple[QuantizedModel, float]:
        """Return the most quantized model within the budget, and its held-out error."""
        target = budget * _MARGIN
        while True:
            sites = self._choose_sites(target) or self._ranked_sites[:1]
            candidate = self._load_candidate(sites)
            results = run_samples(candidate.model, self.held_out)
            error = error_between(results, self._expected[len(self.calibration) :])
            if error <= budget:
                return candidate, error
            if len(sites) == 1 or not target:
                raise LimitError(
                    f"the error cannot be kept within {budget:g}: with the fewest layers quantized "
                    f"it is {error:.3g} on the held-out samples. Nothing was written"
                )
            # Aim below this choice's calibration error, so that the next choice differs.
            target = self._error(sites, len(self.calibration)) * budget / error * _MARGIN

    def measure_speedup(self, quantized: Model) -> float:
        """Time both models alternately, so that drift in the machine's speed affects both."""
        ratios: list[float] = []
        deadline, feeds = time.perf_counter() + _TIMED_SECONDS, self.held_out[0]
        while len(ratios) < _MIN_TIMED_RUNS or time.perf_counter() < deadline:
            ratios.append(_time_run(self._original, feeds) / _time_run(quantized, feeds))
        return statistics.median(ratios)

    def _choose_sites(self, target: float) -> list[Site]:
        """Return all sites if they meet the target, or else bisect for a prefix of the ranking."""

        def error(sites: Sequence[Site]) -> float:
            return self._error(sites, len(self.calibration), keep_below=target)

        if error(all_sites := list(self._qparams)) <= target:
            return all_sites
        ranked = self._ranked_sites
        lengths = range(1, len(ranked))
        return ranked[: bisect.bisect(lengths, target, key=lambda n: error(ranked[:n]))]

    @cached_property
    def _ranked_sites(self) -> list[Site]:
        """The sites, least sensitive first.

        Squared errors add up, so a site's cost is its own squared error per unit of work saved.
        """
        costs: dict[Site, float] = {}
        lowest = math.inf
        for site, qparams in self._qparams.items():
            # Keep the least sensitive site's model, which is the fallback in `find`.
            error_to_beat = math.sqrt(lowest * qparams.work)
            error = self._error([site], _SAMPLES_FOR_RANKING, keep_below=error_to_beat)
            costs[site] = error**2 / qparams.work
            lowest = min(lowest, costs[site])
        return sorted(costs, key=costs.__getitem__)

    def _error(self, sites: Sequence[Site], count: int, keep_below: float = 0) -> float:
        """Return the error on the first `count` calibration samples with these sites quantized.

        A candidate whose error is at most `keep_below` becomes the best so far, as does the first.
        """
        if (key := (frozenset(sites), count)) not in self._errors:
            candidate = self._load_candidate(sites)
            results = run_samples(candidate.model, self.calibration[:count])
            self._errors[key] = error_between(results, self._expected[: len(results)])
            if self._best is None or self._errors[key] <= keep_below:
                self._best = candidate
        return self._errors[key]

    def _load_candidate(self, sites: Sequence[Site]) -> QuantizedModel:
        """Build and compile the model with these sites quantized, unless it is the one kept."""
        if self._best is not None and self._best.sites == frozenset(sites):
            return self._best
        chosen = {site: self._qparams[site] for site in sites}
        contents = build_qdq_model(self._proto, chosen).SerializeToString()
        return QuantizedModel(frozenset(sites), contents, load(contents, threads=self._threads))


def _time_run(model: Model, feeds: Feeds) -> float:
    model.run(feeds)  # Bring its weights back into the caches.
    started = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - started
