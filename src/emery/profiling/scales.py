"""From quantities to positions along the axes of a plot."""

import math
from collections.abc import Collection


class LogScale:
    """It spans the whole powers of ten around `values`."""

    def __init__(self, values: Collection[float], start: float, end: float) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = math.floor(math.log10(max(values))) + 1
        self._start, self._end = start, end
        self.ticks = [10.0**power for power in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 2)


class LinearScale:
    """From zero, with a few ticks at round numbers."""

    def __init__(self, most: int, start: float, end: float) -> None:
        self._most, self._start, self._end = max(most, 1), start, end
        unit = 10 ** max(math.floor(math.log10(self._most / 6)), 0)
        gap = next(unit * n for n in (1, 2, 5, 10) if self._most / (unit * n) <= 6)
        self.ticks = list(range(0, self._most + 1, gap))

    def __call__(self, value: float) -> float:
        return round(self._start + value / self._most * (self._end - self._start), 2)
