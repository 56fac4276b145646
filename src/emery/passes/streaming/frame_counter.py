"""Count the frames of each tensor that a call computes, as sizes in four progress symbols."""

import math
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size

# The length of the signal so far, without and with this call's chunk.
BEFORE, AFTER = "_before", "_after"
# Each is 0 or 1: whether there was an earlier call, and whether this one is the flush.
STARTED, FINAL = "_started", "_final"

# Stands for the length of a signal so long that every min and max with a constant is decided.
_LONG = dim.symbol("_long", (2**40, math.inf))


class FrameSchedule(NamedTuple):
    """When a tensor's frames become available, as sizes in the symbol of the signal's length."""

    ready: Size  # The frames that are final once that much has arrived. Negative means none.
    total: Size  # All the frames, if the signal ends there.


class FrameCounter:
    """Turns frame schedules into the sizes of one call.

    The new graph sees only the per-call symbols that `sizes` defines. Unlike the progress symbols
    that they are computed from, their values soon repeat from call to call.
    """

    def __init__(self, symbol: str) -> None:
        self.symbol, self.length = symbol, dim.symbol(symbol)
        self.started, self.final = dim.symbol(STARTED, (0, 1)), dim.symbol(FINAL, (0, 1))
        self.sizes: dict[str, Size] = {}
        self._names: dict[Size, str] = {}
        self._ready_cache: dict[tuple[Size, str], Size] = {}

    def frames_before(self, schedule: FrameSchedule) -> Size:
        """The number of frames that earlier calls computed."""
        return self.started * self._ready_at(schedule, BEFORE)

    def frames_after(self, schedule: FrameSchedule) -> Size:
        """The number of frames that are computed once this call is over."""
        return self.on_flush(schedule.total) + (1 - self.final) * self._ready_at(schedule, AFTER)

    def count(self, schedule: FrameSchedule) -> Size:
        """The number of frames that this call computes, as a per-call symbol."""
        return self.as_symbol(self.frames_after(schedule) - self.frames_before(schedule))

    def on_flush(self, size: Size) -> Size:
        """A size that is `size` in the flush, and zero in other calls."""
        return self.final * self._at_progress(size, AFTER)

    def as_symbol(self, size: Size) -> Size:
        """Replace a size, which must never be negative, by a per-call symbol. An int stays."""
        return size if isinstance(size, int) else dim.symbol(self.name(size))

    def name(self, size: Size) -> str:
        """The name of the per-call symbol for a size, which is defined if it is new."""
        name = self._names.setdefault(size, f"_frames{len(self._names)}")
        self.sizes[name] = size
        return name

    def expand(self, size: Size) -> Size:
        """Replace the per-call symbols in a size by their definitions."""
        return dim.substitute(size, self.sizes)

    def is_per_call(self, size: Size) -> bool:
        """Whether the size uses a per-call symbol."""
        return not self.sizes.keys().isdisjoint(dim.symbols_of([size]))

    def uses_length(self, size: Size) -> bool:
        """Whether the size depends on the length of the whole signal."""
        return self.symbol in dim.symbols_of([size])

    def steady_state(self, size: Size) -> Size:
        """Simplify a size for long signals, dropping clamps that matter only for short ones."""
        return dim.substitute(dim.substitute(size, {self.symbol: _LONG}), {str(_LONG): self.length})

    def _ready_at(self, schedule: FrameSchedule, progress: str) -> Size:
        if (key := (schedule.ready, progress)) not in self._ready_cache:
            self._ready_cache[key] = dim.maximum(self._at_progress(*key), 0)
        return self._ready_cache[key]

    def _at_progress(self, size: Size, progress: str) -> Size:
        return dim.substitute(size, {self.symbol: dim.symbol(progress)})
