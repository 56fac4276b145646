"""Measure a model's time and memory, step by step."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import short_name
from emery.compiler import Driver
from emery.plan.steps import NativeStep, NumpyStep, Plan, Segment
from emery.profiling.peak import measure_peak
from emery.profiling.profile import Profile
from emery.profiling.timings import Block, Peak, StepProfile
from emery.profiling.trace import Trace
from emery.runtime.segment import SegmentLayout

_MIN_RUNS = 5
_MAX_RUNS = 10_000


def timed_rounds(seconds: float, max_rounds: int) -> Iterator[int]:
    """Yield a number for each round to time: `_MIN_RUNS` in any case, then until time is up."""
    deadline = time.perf_counter() + seconds
    for number in range(max_rounds):
        if number >= _MIN_RUNS and time.perf_counter() >= deadline:
            return
        yield number


def profile(driver: Driver, feeds: Mapping[str, Any], seconds: float) -> Profile:
    """Run the model repeatedly on the feeds, and report each step's median time."""
    arrays, options = driver.convert_feeds(feeds), driver.options
    specialization, sizes = driver.dispatch(arrays, driver.outputs)
    program = specialization.program
    runs: list[np.ndarray] = []
    program.run(arrays, dict(sizes))  # The first run maps memory and warms the caches.
    for _ in timed_rounds(seconds, _MAX_RUNS):
        all_sizes = dict(sizes)  # The run adds the data-dependent sizes.
        program.run(arrays, all_sizes, step_seconds := list[float]())
        runs.append(np.array(step_seconds))
    peak = measure_peak(options.target, options.threads)
    medians = np.median(runs, 0).tolist()
    steps = zip(program.plan.steps, medians, strict=True)
    shapes = (
        f"{name} {short_name(x.dtype)}{list(x.shape)}" if isinstance(x, np.ndarray) else name
        for name, x in arrays.items()
    )
    conditions = {
        "engine": f"{options.engine}, {options.precision}, threads: {options.threads}",
        "inputs": ", ".join(shapes),
    }
    return Profile(
        tuple(_step_profile(step, median, all_sizes, peak) for step, median in steps),
        peak,
        tuple(_arena_blocks(program.plan, all_sizes, options.threads)),
        conditions,
    )


def run_traced(driver: Driver, feeds: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    """Run the model once, add the run to `trace`, and return the outputs."""
    arrays = driver.convert_feeds(feeds)
    specialization, sizes = driver.dispatch(arrays, driver.outputs)
    program, start = specialization.program, time.perf_counter()
    results = program.run(arrays, sizes, step_seconds := list[float]())
    trace.add_run(start, program.plan.steps, step_seconds)
    return results


def _step_profile(
    step: NativeStep | NumpyStep, seconds: float, sizes: Mapping[str, int], peak: Peak
) -> StepProfile:
    """Compare a step's time with the roofline. A step that did not run counts as no work."""

    def count(size: Size) -> int:
        return max(dim.evaluate(size, sizes), 0) if seconds else 0

    flops, traffic = count(step.flops), sum(map(count, step.traffic))
    roofline_seconds = max(flops / peak.flops_per_second, traffic / peak.bytes_per_second)
    share = roofline_seconds / seconds if seconds else 0.0
    return StepProfile(step.name, step.executor, step.nodes, seconds, flops, traffic, share)


def _arena_blocks(plan: Plan, sizes: Mapping[str, int], threads: int) -> Iterator[Block]:
    """Yield the position in the arena, and the lifetime, of each temporary buffer."""
    uses = [(buffer, number) for number, step in enumerate(plan.steps) for buffer in step.buffers]
    first, last = dict(reversed(uses)), dict(uses)  # In a dict, the later entry for a key wins.
    for segment in (stage for stage in plan.stages if isinstance(stage, Segment)):
        offsets = SegmentLayout(segment, [], threads).bind(sizes).slot_offsets.tolist()
        for offset, slot in zip(offsets, segment.slots, strict=True):
            for buffer in slot:
                if (size := dim.evaluate(buffer.nbytes, sizes)) > 0:
                    yield Block(offset, size, first[buffer], last[buffer])
