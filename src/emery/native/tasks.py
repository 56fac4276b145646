"""How a step's units are grouped into tasks, and dealt to threads.

The functions take ints or `Expr`s, so the thread pool and its simulation follow the same rules.
"""

from typing import Any

from emery.base import tuning
from emery.codegen.expr import maximum, minimum


def is_worth_splitting(units: Any, cycles: Any, threads: Any) -> Any:
    """Whether a step with this estimated cost should be shared among threads."""
    return (units > 1) & (cycles * (threads - 1) >= tuning.MIN_SAVED_CYCLES * threads)


def split(units: Any, cycles: Any, threads: Any) -> tuple[Any, Any]:
    """The size of a step's team, which is at most `threads`, and the number of its tasks."""
    team = maximum(minimum(minimum(cycles // tuning.MIN_MEMBER_CYCLES, units), threads), 1)
    # Where there are units enough, each member gets the same number of tasks.
    each = minimum(maximum(cycles // (team * tuning.MIN_TASK_CYCLES), 1), tuning.TASKS_PER_THREAD)
    return team, minimum(each * team, units)


def part(total: Any, index: Any, parts: Any) -> tuple[Any, Any]:
    """The start and the end of one of `parts` nearly equal ranges that make up `total`."""
    return total * index // parts, total * (index + 1) // parts


def next_probe(member: Any, origin: Any, distance: Any, had_tasks: Any) -> tuple[Any, Any]:
    """Where a member looks for tasks once the queue at `origin + distance` is empty.

    It starts at its own queue, and stops when the distance reaches the team's size. `had_tasks` is
    1 if it got any from this queue, or else 0. The caller, which is member 0, visits every queue,
    so no task is left behind. A worker doubles the distance from the last queue that had tasks for
    it, so that a step's fruitless probes are not quadratic in the threads.
    """
    is_worker = minimum(member, 1)
    moved = distance * is_worker * had_tasks
    origin, distance = origin + moved, distance - moved
    return origin, distance + maximum(distance * is_worker, 1)
