"""Measure a model's time and memory, step by step."""

import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import short_name
from emery.loading.supplier import Supplier
from emery.plan.kernel import THREADS_SYMBOL
from emery.plan.steps import NativeStep, Plan, Segment
from emery.profiling.outline import PlacedStep, outline
from emery.profiling.peak import measure_peak
from emery.profiling.profile import Profile
from emery.profiling.timings import Block, Peak, StepProfile
from emery.runtime.bodies import body_observer
from emery.runtime.driver import Driver
from emery.runtime.program import Program
from emery.runtime.segment import NativeSegment
from emery.runtime.specialization import Specialization

_MIN_RUNS = 5
_MAX_RUNS = 10_000


def timed_rounds(seconds: float, max_rounds: int) -> Iterator[int]:
    """Yield a number for each round to time: `_MIN_RUNS` in any case, then until time is up."""
    deadline = time.perf_counter() + seconds
    for number in range(max_rounds):
        if number >= _MIN_RUNS and time.perf_counter() >= deadline:
            return
        yield number


class _Run:
    """One run's record, for its program and each body that ran: steps' times and the last sizes."""

    def __init__(self) -> None:
        self.seconds: dict[Program, list[float]] = {}
        self.sizes: dict[Program, dict[str, int]] = {}

    def add(self, program: Program, sizes: dict[str, int], seconds: list[float]) -> None:
        if earlier := self.seconds.get(program):
            seconds = list(map(operator.add, earlier, seconds))
        self.seconds[program], self.sizes[program] = seconds, sizes

    def own_seconds(self, placed: PlacedStep) -> float:
        """A step's time without that of its bodies' steps, or 0 if it did not run."""
        if placed.program not in self.seconds:
            return 0.0
        inner = sum(sum(self.seconds.get(body, ())) for body in placed.bodies)
        return max(self.seconds[placed.program][placed.position] - inner, 0.0)


def _timed_run(
    specialization: Specialization, arrays: Mapping[str, Any], sizes: Mapping[str, int]
) -> _Run:
    run, all_sizes = _Run(), dict(sizes)  # The run adds the data-dependent sizes.
    token = body_observer.set(run.add)
    try:
        specialization.run(arrays, all_sizes, seconds := list[float]())
    finally:
        body_observer.reset(token)
    run.add(specialization.program, all_sizes, seconds)
    return run


def profile(
    driver: Driver, supplier: Supplier, feeds: Mapping[str, Any], seconds: float
) -> Profile:
    """Run the model repeatedly on the feeds, and report each step's median time."""
    arrays, options = driver.convert_feeds(feeds), supplier.options
    specialization, sizes = driver.dispatch(arrays, driver.interface.default_key)
    plan, program = supplier.graph(specialization.key).plan, specialization.program
    steps, runs = list(outline(plan, program)), []
    run = _timed_run(specialization, arrays, sizes)  # It maps memory and warms the caches.
    for _ in timed_rounds(seconds, _MAX_RUNS):
        run = _timed_run(specialization, arrays, sizes)
        runs.append(np.array(list(map(run.own_seconds, steps))))
    peak = measure_peak(options.target, options.threads)
    medians = zip(steps, np.median(runs, 0).tolist(), strict=True)
    shapes = (
        f"{name} {short_name(x.dtype)}{list(x.shape)}" if isinstance(x, np.ndarray) else name
        for name, x in arrays.items()
    )
    conditions = {
        "engine": f"{options.engine}, {options.precision}, threads: {options.threads}",
        "inputs": ", ".join(shapes),
    }
    return Profile(
        tuple(_step_profile(step, median, run, peak, options.threads) for step, median in medians),
        peak,
        tuple(_arena_blocks(plan, program, run.sizes[program])),
        conditions,
    )


def _step_profile(
    placed: PlacedStep, seconds: float, run: _Run, peak: Peak, threads: int
) -> StepProfile:
    """Compare a step's time with the roofline.

    No work is counted for a step that did not run, nor for one in a loop, whose iterations may
    differ in their sizes and their branches.
    """
    step, sizes = placed.step, {**run.sizes.get(placed.program, {}), THREADS_SYMBOL: threads}

    def count(size: Size) -> int:
        is_known = seconds and not placed.is_in_loop and dim.symbols_of([size]) <= sizes.keys()
        return max(dim.evaluate(size, sizes), 0) if is_known else 0

    flops, traffic = count(step.flops), sum(map(count, step.traffic))
    if isinstance(step, NativeStep) and not count(step.kernel.units):  # Another step did its work.
        flops = traffic = 0
    roofline_seconds = max(flops / peak.flops_per_second, traffic / peak.bytes_per_second)
    share = roofline_seconds / seconds if seconds else 0.0
    measured = seconds, flops, traffic, share
    depth = len(placed.enclosing)
    return StepProfile(step.name, step.executor, step.nodes, *measured, depth, placed.operator)


def _arena_blocks(plan: Plan, program: Program, sizes: Mapping[str, int]) -> Iterator[Block]:
    """Yield the position in the arena, and the lifetime, of each temporary buffer."""
    numbered = enumerate(plan.all_steps())
    uses = [(buffer, number) for number, step in numbered for buffer in step.buffers]
    first, last = dict(reversed(uses)), dict(uses)  # In a dict, the later entry for a key wins.
    planned = (stage for stage in plan.stages if isinstance(stage, Segment))
    linked = (stage for stage in program.stages if isinstance(stage, NativeSegment))
    for segment, native in zip(planned, linked, strict=True):
        _, offsets = native.arena_layout(sizes)
        for offset, slot in zip(offsets, segment.slots, strict=True):
            for buffer in slot:
                if (size := dim.evaluate(buffer.nbytes, sizes)) > 0:
                    yield Block(offset, size, first[buffer], last[buffer])
