"""The result of `Model.profile`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from emery.profiling import summary
from emery.profiling.timings import Block, OperatorTotal, Peak, StepProfile
from emery.profiling.trace import Trace


@dataclass(frozen=True)
class Profile:
    """The time that each step of a run takes. `Model.profile` makes one.

    Attributes:
        steps: in running order, with `.name`, `.executor`, `.nodes` (names in the file),
            `.seconds`, `.flops`, `.bytes`, `.flops_per_second`, `.bytes_per_second`,
            `.share_of_peak`, `.operator` and `.depth`. The steps inside an If or a Loop follow it.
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

    @property
    def numpy_share(self) -> float:
        """The fraction of a run's time that is spent in NumPy steps."""
        return summary.numpy_share(self.steps)

    @property
    def operators(self) -> tuple[OperatorTotal, ...]:
        """The totals by operator, costliest first: `.name`, `.executor`, `.steps`, `.seconds`."""
        return summary.total_by_operator(self.steps)

    def __str__(self) -> str:
        """The time of a run, its costliest steps, and the totals by operator."""
        return summary.as_text(self.steps)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing."""
        trace = Trace()
        steps = [(step.name, step.executor, step.nodes) for step in self.steps]
        trace.add_run(0.0, steps, [step.seconds for step in self.steps])
        trace.save(Path(path))

    def save_html(self, path: str | os.PathLike[str], title: str = "Profile") -> None:
        """Write a self-contained HTML page: a summary, the roofline, memory plan and steps."""
        from emery.profiling.page import save_page  # Its template engine is slow to import.

        save_page(Path(path), title, self._conditions, self.steps, self.peak, self._blocks)
