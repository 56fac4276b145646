"""Find the layers that must stay in float for the error to be within its budget."""

import bisect
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from emery.api.load import load, open_model
from emery.api.model import Model
from emery.base.errors import LimitError, UnsupportedOperatorError
from emery.base.locks import cached_property
from emery.formats.opening import ModelSource
from emery.tools.quantization.calibration import calibrate
from emery.tools.quantization.qdq import quantized_model
from emery.tools.quantization.samples import (
    Feeds,
    Samples,
    check_comparable,
    error_between,
    split_samples,
    tensor_results,
)
from emery.tools.quantization.sites import Site, find_sites, whole_model

_SAMPLES_FOR_RANKING = 8
# The samples that are held out tend to fare a little worse than those that set the ranges.
_MARGIN = 0.95
_TIMED_SECONDS, _LEAST_TIMED_RUNS = 1.0, 5


class Found(NamedTuple):
    sites: list[Site]
    contents: bytes
    model: Model
    error: float


class Search:
    """The samples that are held out only turn a choice down, and so make the search aim lower."""

    def __init__(self, source: ModelSource, samples: Samples, threads: int | None) -> None:
        self._proto, self._threads = whole_model(source), threads
        self._original = load(source, threads=threads)
        self.calibration, self.held_out = split_samples(self._original, samples)
        self._expected = tensor_results(self._original, [*self.calibration, *self.held_out])
        check_comparable(self._expected)
        self.sites = find_sites(self._proto.graph)
        self._steps = calibrate(
            open_model(self._proto, threads=threads), self.sites, self.calibration
        )
        if not self._steps:
            raise UnsupportedOperatorError(
                "the model has no Conv, Gemm or MatMul with stored f32 weights to quantize"
            )
        self._errors: dict[tuple[frozenset[Site], int], float] = {}

    def within(self, budget: float) -> Found:
        aim = budget * _MARGIN
        while True:
            sites = self._most_within(aim) or self._hardiest_first[:1]
            contents = self._with_only(sites)
            model = load(contents, threads=self._threads)
            results = tensor_results(model, self.held_out)
            error = error_between(results, self._expected[len(self.calibration) :])
            if error <= budget:
                return Found(sites, contents, model, error)
            if len(sites) == 1 or not aim:
                raise LimitError(
                    f"the error cannot be kept within {budget:g}: with the least quantized it is "
                    f"{error:.3g} on the samples held out. Nothing was written"
                )
            # Below this choice's own error, so that the next is another.
            aim = self._error(sites, len(self.calibration)) * budget / error * _MARGIN

    def speedup(self, quantized: Model) -> float:
        """The two take turns, so that a change in the machine's pace falls on both."""
        ratios: list[float] = []
        deadline, feeds = time.perf_counter() + _TIMED_SECONDS, self.held_out[0]
        while len(ratios) < _LEAST_TIMED_RUNS or time.perf_counter() < deadline:
            ratios.append(_seconds(self._original, feeds) / _seconds(quantized, feeds))
        return statistics.median(ratios)

    def _most_within(self, budget: float) -> list[Site]:
        if self._error(every := list(self._steps), len(self.calibration)) <= budget:
            return every
        order, count = self._hardiest_first, len(self.calibration)
        lengths = range(1, len(order))
        return order[: bisect.bisect(lengths, budget, key=lambda n: self._error(order[:n], count))]

    @cached_property
    def _hardiest_first(self) -> list[Site]:
        """Squared errors add up, so each site is ranked by its own, for the work that it saves."""
        harm = {site: self._error([site], _SAMPLES_FOR_RANKING) ** 2 for site in self._steps}
        return sorted(harm, key=lambda site: harm[site] / self._steps[site].work)

    def _error(self, sites: Sequence[Site], count: int) -> float:
        if (key := (frozenset(sites), count)) not in self._errors:
            results = tensor_results(
                load(self._with_only(sites), threads=self._threads), self.calibration[:count]
            )
            self._errors[key] = error_between(results, self._expected[: len(results)])
        return self._errors[key]

    def _with_only(self, sites: Sequence[Site]) -> bytes:
        return quantized_model(
            self._proto, {site: self._steps[site] for site in sites}
        ).SerializeToString()


def _seconds(model: Model, feeds: Feeds) -> float:
    model.run(feeds)  # Its weights come back into the caches.
    started = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - started
