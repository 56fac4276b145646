"""What every report opens with: the costliest steps, the totals by operator and NumPy's share."""

from collections import defaultdict
from collections.abc import Sequence

from emery.base.display import printable
from emery.profiling.timings import OperatorTotal, StepProfile

ROWS = 10  # Of each list in a summary.


def numpy_share(steps: Sequence[StepProfile]) -> float:
    in_numpy = sum(step.seconds for step in steps if step.executor == "numpy")
    return in_numpy / (sum(step.seconds for step in steps) or 1)


def headline(steps: Sequence[StepProfile]) -> str:
    """The time of a run, and how much of it is spent in NumPy."""
    count = sum(step.executor == "numpy" for step in steps)
    in_numpy = f"{count} in NumPy, for {numpy_share(steps):.1%} of the time"
    total = f"{1e3 * sum(step.seconds for step in steps):.4g} ms in {len(steps)} steps"
    return f"{total}; {in_numpy if count else 'none in NumPy'}"


def costliest(steps: Sequence[StepProfile], count: int = ROWS) -> list[tuple[int, StepProfile]]:
    """The slowest steps, each with its number. Steps count from 1."""
    return sorted(enumerate(steps, 1), key=lambda item: -item[1].seconds)[:count]


def total_by_operator(steps: Sequence[StepProfile]) -> tuple[OperatorTotal, ...]:
    """Add up the steps of each operator, and put the costliest first."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for step in steps:
        times[step.operator or step.name, step.executor].append(step.seconds)
    totals = (OperatorTotal(*key, len(seconds), sum(seconds)) for key, seconds in times.items())
    return tuple(sorted(totals, key=lambda total: -total.seconds))


def label(item: StepProfile | OperatorTotal) -> str:
    """Its name, followed by its executor unless that is the native one."""
    return item.name if item.executor == "native" else f"{item.name} [{item.executor}]"


def as_text(steps: Sequence[StepProfile]) -> str:
    total = sum(step.seconds for step in steps) or 1

    def line(item: StepProfile | OperatorTotal) -> str:
        return f"{1e3 * item.seconds:10.3f} ms {item.seconds / total:6.1%}  {label(item)}"

    slowest = (f"{line(step)}, step {number}" for number, step in costliest(steps))
    operators = map(line, total_by_operator(steps)[:ROWS])
    lines = [headline(steps), "Costliest steps", *slowest, "By operator", *operators]
    return "\n".join(map(printable, lines))
