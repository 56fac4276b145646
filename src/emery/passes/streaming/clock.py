"""How many frames of each tensor a call computes, as sizes that follow from four counters."""

import math
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size

# The stream's symbol as it stood before this call, and as it stands with this call's chunk.
BEFORE, AFTER = "_before", "_after"
# Each is 0 or 1: whether there was an earlier call, and whether this one is the flush.
STARTED, FINAL = "_started", "_final"

_LONG = dim.symbol("_long", (2**40, math.inf))


class Pace(NamedTuple):
    """Both are written in the stream's symbol.

    So many frames, if it is positive, are the `lead`: those that are final when that much of the
    signal has arrived. If no more arrives, there are `whole` in all.
    """

    lead: Size
    whole: Size


class Clock:
    """The graph sees only the names of `sizes` within a call, whose values soon repeat."""

    def __init__(self, symbol: str) -> None:
        self.symbol, self.time = symbol, dim.symbol(symbol)
        self.started, self.final = dim.symbol(STARTED, (0, 1)), dim.symbol(FINAL, (0, 1))
        self.sizes: dict[str, Size] = {}
        self._names: dict[Size, str] = {}
        self._leads: dict[tuple[Size, str], Size] = {}

    def done(self, pace: Pace) -> Size:
        """The count of frames that earlier calls computed."""
        return self.started * self._lead(pace, BEFORE)

    def reached(self, pace: Pace) -> Size:
        """The same, with this call's."""
        return self.at_end(pace.whole) + (1 - self.final) * self._lead(pace, AFTER)

    def count(self, pace: Pace) -> Size:
        return self.named(self.reached(pace) - self.done(pace))

    def at_end(self, size: Size) -> Size:
        """`size` in the last call, and zero in the others."""
        return self.final * self._at(size, AFTER)

    def named(self, size: Size) -> Size:
        """For a size that is never negative."""
        return size if isinstance(size, int) else dim.symbol(self.name(size))

    def name(self, size: Size) -> str:
        name = self._names.setdefault(size, f"_frames{len(self._names)}")
        self.sizes[name] = size
        return name

    def spelled(self, size: Size) -> Size:
        """In the counters, without names."""
        return dim.substitute(size, self.sizes)

    def is_counted(self, size: Size) -> bool:
        return not self.sizes.keys().isdisjoint(dim.symbols_of([size]))

    def is_timed(self, size: Size) -> bool:
        return self.symbol in dim.symbols_of([size])

    def eventually(self, size: Size) -> Size:
        """`size` without the limits that matter only while the signal is short."""
        return dim.substitute(dim.substitute(size, {self.symbol: _LONG}), {str(_LONG): self.time})

    def _lead(self, pace: Pace, counter: str) -> Size:
        if (key := (pace.lead, counter)) not in self._leads:
            self._leads[key] = dim.maximum(self._at(*key), 0)
        return self._leads[key]

    def _at(self, size: Size, counter: str) -> Size:
        return dim.substitute(size, {self.symbol: dim.symbol(counter)})
