"""How a step's units are grouped into tasks, and dealt to threads.

The functions take ints or `Expr`s, so the thread pool and its simulation follow the same rules.
"""

from typing import Any

from emery.base import tuning
from emery.codegen.expr import maximum, minimum


def is_worth_splitting(units: Any, cycles: Any) -> Any:
    """Whether a step with this estimated cost should be shared among threads."""
    return (units > 1) & (cycles >= tuning.MIN_PARALLEL_CYCLES)


def split(units: Any, cycles: Any, threads: Any) -> tuple[Any, Any]:
    """The size of a step's team, which is at most `threads`, and the number of its tasks."""
    team = maximum(minimum(minimum(cycles // tuning.MIN_MEMBER_CYCLES, units), threads), 1)
    # Where there are units enough, each member gets the same number of tasks.
    each = minimum(maximum(cycles // (team * tuning.MIN_TASK_CYCLES), 1), tuning.TASKS_PER_THREAD)
    return team, minimum(each * team, units)


def part(total: Any, index: Any, parts: Any) -> tuple[Any, Any]:
    """The start and the end of one of `parts` nearly equal ranges that make up `total`."""
    return total * index // parts, total * (index + 1) // parts


def next_distance(member: Any, distance: Any) -> Any:
    """How far past its own is the next queue that a member of a team takes tasks from.

    The caller, which is member 0, visits every queue, so no task is left behind. A worker visits
    only those at powers of two, so that a step's probes are not quadratic in the threads.
    """
    return distance + maximum(distance * minimum(member, 1), 1)
