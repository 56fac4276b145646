"""Scales, which map values to coordinates along the axes of a plot."""

import math
from collections.abc import Collection


class LogScale:
    """A logarithmic axis that spans the powers of ten around `values`, with a tick at each."""

    def __init__(self, values: Collection[float], start: float, end: float) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = math.floor(math.log10(max(values))) + 1
        self._start, self._end = start, end
        self.ticks = [10.0**power for power in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        fraction = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._start + fraction * (self._end - self._start), 2)


class LinearScale:
    """A linear axis from zero to `maximum`, with a few ticks at round numbers."""

    def __init__(self, maximum: int, start: float, end: float) -> None:
        self._maximum, self._start, self._end = max(maximum, 1), start, end
        unit = 10 ** max(math.floor(math.log10(self._maximum / 6)), 0)
        spacing = next(unit * n for n in (1, 2, 5, 10) if self._maximum / (unit * n) <= 6)
        self.ticks = list(range(0, self._maximum + 1, spacing))

    def __call__(self, value: float) -> float:
        return round(self._start + value / self._maximum * (self._end - self._start), 2)
