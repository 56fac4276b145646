"""python -m benchmarks.cores [CASE ...]: simulate many cores, and list the steps that lose most.

Each step is cut into units as for that many threads, but timed on one. Its units are taken to cost
the same, and its tasks are dealt and stolen by the thread pool's own rules. Memory bandwidth is
unlimited, moving data between cores is free, and no worker is asleep. Time outside the steps is
serial. A step that is split has the overhead that is measured on two threads; a second, cautious
figure lets that grow with its team.
"""

import argparse
import functools
import heapq
import math
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import emery
from benchmarks import decoding
from benchmarks.cases import ALL_CASES, CASES
from benchmarks.catalog import model_path
from emery.base import host
from emery.native import tasks
from emery.native.executor import StepRow, TableHeader
from emery.profiling.measure import timed_rounds
from emery.runtime.segment import NativeSegment

THREAD_COUNTS = (2, 16, 64)
DECODER = "smollm"
MIN_MILLISECONDS = 10
_MAX_RUNS = 200
# The chain by which dispatch is measured: short steps, but long enough to be split.
_CHAIN_STEPS, _CHAIN_SHAPE = 200, (64, 256)


class Step(NamedTuple):
    """A step's row in the step table, and its time on one thread."""

    name: str
    units: int
    unit_cycles: int
    seconds: float


class Overhead(NamedTuple):
    """The cost of splitting a step between two threads, and whether it grows with more."""

    seconds: float
    grows: bool = False  # With the logarithm of the team, as a worker's probes do.


class Recording(NamedTuple):
    """One call on one thread. The time outside its native steps is Python's, and NumPy's."""

    steps: list[Step]
    outside_seconds: float
    slowdown: float = 1  # The time of these units over that of the units for one thread.

    @property
    def seconds(self) -> float:
        return self.outside_seconds + sum(step.seconds for step in self.steps)

    def simulated_seconds(self, threads: int, overhead: Overhead) -> float:
        return self.outside_seconds + sum(simulate(s, threads, overhead) for s in self.steps)

    def efficiency(self, threads: int, overhead: Overhead) -> float:
        return self.seconds / self.slowdown / threads / self.simulated_seconds(threads, overhead)


def simulate(step: Step, threads: int, overhead: Overhead) -> float:
    """Return a step's seconds on `threads`."""
    team, count = _split(step, threads)
    if team == 1:
        return step.seconds
    fraction = longest_share(step.units, team, count) / step.units
    return step.seconds * fraction + overhead.seconds * (math.log2(team) if overhead.grows else 1)


def _split(step: Step, threads: int) -> tuple[int, int]:
    cycles = step.units * step.unit_cycles
    is_split = tasks.is_worth_splitting(step.units, cycles, threads)
    return tasks.split(step.units, cycles, threads) if is_split else (1, 1)


@functools.cache
def longest_share(units: int, team: int, count: int) -> int:
    """Return the most units that any member of a team runs, when they are in `count` tasks."""
    queues = [list(range(*tasks.part(count, member, team))) for member in range(team)]
    # For each member: the units that it has run, and then the arguments of `next_probe`.
    members, longest = [(0, member, member, 0, 0) for member in range(team)], 0
    while members:
        done, member, origin, distance, had_tasks = heapq.heappop(members)
        longest = max(longest, done)
        while distance < team and not (queue := queues[(origin + distance) % team]):
            (origin, distance), had_tasks = tasks.next_probe(member, origin, distance, had_tasks), 0
        if distance < team:
            begin, end = tasks.part(units, queue.pop(-1 if distance else 0), count)
            heapq.heappush(members, (done + end - begin, member, origin, distance, 1))
    return longest


def record(run: Callable[[], object], seconds: float) -> Recording:
    """Repeat a call on one thread for about `seconds`, and take the median of each time."""
    run()
    recordings = [_record_once(run) for _ in timed_rounds(seconds, _MAX_RUNS)]
    steps = [
        repeats[-1]._replace(seconds=statistics.median(step.seconds for step in repeats))
        for repeats in zip(*(each.steps for each in recordings), strict=True)
    ]
    return Recording(steps, statistics.median(each.outside_seconds for each in recordings))


def record_for_threads(case: str, threads: int, seconds: float) -> Recording:
    """Record a case's units for `threads`. They alternate with one thread's, to find their cost."""
    runners = [load_runner(case, count) for count in (threads, 1)]
    recording = record(runners[0], seconds)
    pairs = (
        [_record_once(run).seconds for run in runners] for _ in timed_rounds(seconds, _MAX_RUNS)
    )
    return recording._replace(slowdown=statistics.median(many / one for many, one in pairs))


def _record_once(run: Callable[[], object]) -> Recording:
    with _executions() as executions:
        started = time.perf_counter()
        run()
        outside = time.perf_counter() - started
    steps = []
    for segment, table, times, spent in executions:
        rows = table[TableHeader.WORDS :][: len(times) * StepRow.WORDS].reshape(len(times), -1)
        for (name, _), row, seconds in zip(segment.data.steps, rows.tolist(), times, strict=True):
            if seconds:  # It is 0 in a branch that was not taken.
                steps.append(Step(name, row[StepRow.UNITS], row[StepRow.UNIT_CYCLES], seconds))
        outside -= spent
    return Recording(steps, outside)


@contextmanager
def _executions() -> Iterator[list[tuple[NativeSegment, np.ndarray, list[float], float]]]:
    """Collect each segment that runs, its step table, its steps' times, and its whole time.

    `Model.profile` would not do: it has neither the tables, nor the calls of a `State`.
    """
    executions, execute = [], NativeSegment._execute

    def timed(segment: NativeSegment, binding: Any, _: object) -> None:
        started, times = time.perf_counter(), list[float]()
        with mock.patch.object(segment, "_threads", 1):  # The table stays as it was filled.
            execute(segment, binding, times)
        table = binding.results[segment.data.table_at :].copy()
        executions.append((segment, table, times, time.perf_counter() - started))

    with mock.patch.object(NativeSegment, "_execute", timed):
        yield executions


def load_runner(case: str, threads: int) -> Callable[[], object]:
    """Return a function that runs a case once. For a decoder, that is a token after the prompt."""
    if case not in decoding.MODELS:
        model = emery.load(model_path(ALL_CASES[case].model), threads=threads)
        # NumPy would copy any other feed on one thread, which says nothing of the model.
        feeds = {n: np.asarray(x, order="C") for n, x in ALL_CASES[case].feeds().items()}
        return functools.partial(model.run, feeds)
    decoder, prompt = decoding.EmeryDecoder(case, threads), [1] * decoding.PROMPT_TOKENS
    decoder.next_logits(prompt, 0)
    lengths = iter(range(len(prompt), 2**31))
    return lambda: decoder.next_logits(prompt[:1], next(lengths))


def measure_dispatch(rounds: int) -> float:
    """Return the seconds by which a short step on two threads exceeds half its time on one."""
    data, x = emery.ModelData(), np.ones(_CHAIN_SHAPE, np.float32)
    for index in range(_CHAIN_STEPS):
        data.add_node("Softmax", [f"x{index}"], [f"x{index + 1}"])
    models = {n: emery.load(data, inputs={"x0": "N,C,f32"}, threads=n) for n in (1, 2)}
    # The best of many short blocks: a small difference of medians would be lost in the noise.
    runs = [functools.partial(model, x) for model in models.values()]
    times = [
        [min(timeit.repeat(run, number=1, repeat=20)) for run in runs] for _ in range(20 * rounds)
    ]
    one, two = np.min(times, 0).tolist()
    return max(two - one / 2, 0) / _CHAIN_STEPS


def print_losses(recording: Recording, threads: int, overhead: Overhead, count: int) -> None:
    """Print the kinds of step whose simulated time most exceeds a perfect share of their time."""
    groups: dict[tuple[str, int, int], list[Step]] = defaultdict(list)
    for step in [*recording.steps, Step("outside the steps", 1, 0, recording.outside_seconds)]:
        groups[step[:3]].append(step)
    total = recording.simulated_seconds(threads, overhead)

    def loss(steps: list[Step]) -> float:
        return sum(simulate(s, threads, overhead) - s.seconds / threads for s in steps)

    efficiency, cautious = (
        recording.efficiency(threads, overhead._replace(grows=grows)) for grows in (False, True)
    )
    print(
        f"  {threads} threads, simulated: {1e3 * total:.3f} ms, {efficiency:.0%} efficient; "
        f"{cautious:.0%} if the overhead grows"
    )
    print("      lost  steps   units  cycles each  team  tasks  µs on one  name")
    for steps in sorted(groups.values(), key=loss, reverse=True)[:count]:
        first, microseconds = steps[0], 1e6 * statistics.mean(step.seconds for step in steps)
        team, task_count = _split(first, threads)
        print(
            f"{loss(steps) / total:10.1%}{len(steps):7}{first.units:8}{first.unit_cycles:13}"
            f"{team:6}{task_count:7}{microseconds:11.1f}  {first.name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cores", description=__doc__)
    known = [*ALL_CASES, *decoding.MODELS]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    parser.add_argument("--threads", type=int, nargs="+", default=THREAD_COUNTS[1:])
    parser.add_argument("--steps", type=int, default=10, help="how many kinds of step to list")
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each case")
    parser.add_argument(
        "--dispatch", type=float, metavar="µS", help="a step's overhead, instead of measuring it"
    )
    options = parser.parse_args()
    if unknown := set(options.cases).difference(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.dispatch is None and host.default_threads() < 2:
        parser.error("measuring a step's overhead takes two cores; give --dispatch")
    dispatch = measure_dispatch(5) if options.dispatch is None else options.dispatch / 1e6
    print(f"A step's overhead on two threads: {1e6 * dispatch:.2f} µs")
    for case in options.cases or (*CASES, DECODER):
        for threads in options.threads:
            recording = record_for_threads(case, threads, options.seconds)
            print(
                f"{case}: {1e3 * recording.seconds:.2f} ms, {recording.slowdown:.2f} of the usual"
            )
            print_losses(recording, threads, Overhead(dispatch), options.steps)


if __name__ == "__main__":
    main()
