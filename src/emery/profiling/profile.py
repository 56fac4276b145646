"""The result of `Model.profile`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from emery.profiling.timings import Block, Peak, StepProfile
from emery.profiling.trace import Trace


@dataclass(frozen=True)
class Profile:
    """The time that each step of a run takes. `Model.profile` makes one.

    Attributes:
        steps: in running order, with `.name`, `.executor`, `.nodes` (names in the file),
            `.seconds`, `.flops`, `.bytes`, `.flops_per_second`, `.bytes_per_second` and
            `.share_of_peak`.
        peak: this machine's peak `.flops_per_second` and `.bytes_per_second`.
    """

    steps: tuple[StepProfile, ...]
    peak: Peak
    _blocks: tuple[Block, ...] = field(repr=False)
    _conditions: dict[str, str] = field(repr=False)

    @property
    def seconds(self) -> float:
        """The time of one run: the sum over its steps."""
        return sum(step.seconds for step in self.steps)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing."""
        trace = Trace()
        steps = [(step.name, step.executor, step.nodes) for step in self.steps]
        trace.add_run(0.0, steps, [step.seconds for step in self.steps])
        trace.save(Path(path))

    def save_html(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Write a self-contained HTML page with the steps, a roofline plot and the memory plan."""
        from emery.profiling.page import save_page  # Its template engine is slow to import.

        save_page(Path(path), title, self._conditions, self.steps, self.peak, self._blocks)
