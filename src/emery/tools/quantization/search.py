"""Find the layers that must stay in float: for the error to be within its budget, or for speed."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from emery.api.model import Model
from emery.base import tuning
from emery.base.errors import LimitError
from emery.base.locks import cached_property
from emery.tools import timing
from emery.tools.quantization.evaluation import Evaluation
from emery.tools.quantization.nbits import BlockScheme
from emery.tools.quantization.qdq import QdqScheme
from emery.tools.quantization.sites import Site
from emery.tools.quantization.speed import Gain, site_gains

_SAMPLES_FOR_RANKING = 8
# The error tends to be a little larger on held-out samples than on those that set the ranges.
_MARGIN = 0.95


class Choice(NamedTuple):
    """The sites to quantize, with the error on the held-out samples and the speed-up."""

    sites: Sequence[Site]
    error: float
    speedup: float


class QuantizationSearch:
    """A search for the most sites that can be quantized within an error budget.

    Candidates are chosen on the calibration samples. The held-out samples can only reject the
    choice, and the search then repeats with a lower target. Only the best candidate so far is
    kept loaded, since each holds a copy of the weights.

    Attributes:
        slow: the sites that were found to gain nothing in int8.
    """

    def __init__(self, scheme: QdqScheme | BlockScheme, evaluation: Evaluation) -> None:
        self._scheme, self._evaluation = scheme, evaluation
        self.slow: set[Site] = set()
        self._rejected: set[Site] = set()
        self._errors: dict[tuple[frozenset[Site], int], float] = {}
        self._gains: dict[frozenset[Site], dict[Site, Gain]] = {}
        self._best: tuple[frozenset[Site], Model] | None = None

    def find(self, budget: float) -> Choice:
        """Return the most quantized model within the budget. If no site gains, it has none."""
        # A site must win by a margin at first, and later lose by one, so that noise does not wear
        # the choice down as it is timed again and again.
        self._drop_slow(self._eligible, tuning.INT8_MARGIN)
        self._without_slow(self._eligible)
        target = budget * _MARGIN
        while self._eligible:
            sites = self._without_slow(self._choose_sites(target) or self._ranked_sites[:1])
            if not sites:
                continue
            error = self._evaluation.held_out_error(self._load_candidate(sites))
            if error <= budget:
                speed = self._measure_speed(sites)
                if not self._drop_least_gainful(sites, speed):
                    return Choice(sites, error, speed.speedup)
            elif self._reject_if_misjudged(sites, budget):
                target = budget * _MARGIN
            elif len(sites) == 1 or not target:
                raise LimitError(
                    f"the error cannot be kept within {budget:g}: with the fewest layers quantized "
                    f"it is {error:.3g} on the held-out samples. Nothing was written"
                )
            else:  # Aim below this choice's calibration error, so that the next choice differs.
                target = self._error(sites, self._sample_count) * budget / error * _MARGIN
        return Choice((), 0.0, 1.0)

    @property
    def _eligible(self) -> list[Site]:
        excluded = self.slow | self._rejected
        return [site for site in self._scheme.savings if site not in excluded]

    @property
    def _sample_count(self) -> int:
        return len(self._evaluation.calibration)

    def _reject_if_misjudged(self, sites: Sequence[Site], budget: float) -> bool:
        """Give up a lone site that fails only on the held-out samples, if there are others to try.

        Those samples exceed its range. It ranks first, so no lower target would leave it out.
        """
        is_one_of_several = len(sites) == 1 < len(self._eligible)
        if is_misjudged := is_one_of_several and self._error(sites, self._sample_count) <= budget:
            self._rejected.update(sites)
        return is_misjudged

    def _drop_slow(self, sites: Sequence[Site], fraction: float) -> bool:
        """Give up the sites that do not save this fraction of their time. Say if there are any."""
        found = {site for site, gain in self._time(sites).items() if gain.falls_short_of(fraction)}
        self.slow |= found
        return bool(found)

    def _without_slow(self, sites: list[Site]) -> list[Site]:
        """Time until none loses: beside one that goes back to float, a site may need a new step."""
        while sites and self._drop_slow(sites, -tuning.INT8_MARGIN):
            sites = [site for site in sites if site not in self.slow]
        return sites

    def _drop_least_gainful(self, sites: Sequence[Site], speed: timing.Speed) -> bool:
        """If the whole model is slower, whatever its steps' times say, give up half its sites."""
        gains, lost = self._time(sites), speed.seconds * (1 - speed.speedup)
        if not gains or lost <= tuning.UNMEASURABLE_SECONDS * len(sites):
            return False
        self.slow.update(sorted(gains, key=lambda site: gains[site].saved)[: (len(gains) + 1) // 2])
        return True

    def _time(self, sites: Sequence[Site]) -> dict[Site, Gain]:
        """Return each site's gain. Weights in blocks are for size, so they are not timed."""
        if not isinstance(scheme := self._scheme, QdqScheme):
            return {}
        if (key := frozenset(sites)) not in self._gains:
            self._best = key, self._load_candidate(sites)
            steps = self._evaluation.time_steps(self._best[1])
            graph = scheme.model.proto.graph
            self._gains[key] = site_gains(graph, sites, scheme.conversions, *steps)
        return self._gains[key]

    def _measure_speed(self, sites: Sequence[Site]) -> timing.Speed:
        """Time the model as it will be written, which is not the one measured if that is cut."""
        evaluation = self._evaluation
        if evaluation.is_cut:
            return evaluation.speed(evaluation.load_whole(self._scheme.apply(sites)))
        return evaluation.speed(self._load_candidate(sites))

    def _choose_sites(self, target: float) -> list[Site]:
        """Return all sites if they meet the target, or else bisect for a prefix of the ranking."""

        def error(sites: Sequence[Site]) -> float:
            return self._error(sites, self._sample_count, keep_below=target)

        if target == math.inf or error(self._eligible) <= target:
            return self._eligible
        ranked = self._ranked_sites
        lengths = range(1, len(ranked))
        return ranked[: bisect.bisect(lengths, target, key=lambda n: error(ranked[:n]))]

    @property
    def _ranked_sites(self) -> list[Site]:
        """The eligible sites, least sensitive first."""
        return sorted(self._eligible, key=lambda site: self._costs[site])

    @cached_property
    def _costs(self) -> dict[Site, float]:
        """Squared errors add up, so a site's cost is its own squared error per unit saved."""
        costs: dict[Site, float] = {}
        lowest = math.inf
        for site in self._eligible:
            # Keep the least sensitive site's model, which is the fallback in `find`.
            saving = self._scheme.savings[site]
            error = self._error([site], _SAMPLES_FOR_RANKING, math.sqrt(lowest * saving))
            costs[site] = error**2 / saving
            lowest = min(lowest, costs[site])
        return costs

    def _error(self, sites: Sequence[Site], count: int, keep_below: float = 0) -> float:
        """Return the error on the first `count` calibration samples with these sites quantized.

        A candidate whose error is at most `keep_below` becomes the best so far.
        """
        if (key := (frozenset(sites), count)) not in self._errors:
            candidate = self._load_candidate(sites)
            self._errors[key] = self._evaluation.calibration_error(candidate, count)
            if self._errors[key] <= keep_below:
                self._best = key[0], candidate
        return self._errors[key]

    def _load_candidate(self, sites: Sequence[Site]) -> Model:
        """Build and compile the model with these sites quantized, unless it is the one kept."""
        if self._best is not None and self._best[0] == frozenset(sites):
            return self._best[1]
        candidate = self._evaluation.load(self._scheme.apply(sites))
        self._best = self._best or (frozenset(sites), candidate)
        return candidate
