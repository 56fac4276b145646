"""Measure a model's time and memory, step by step."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import short_name
from emery.loading.supplier import Supplier
from emery.plan.steps import NativeStep, NumpyStep, Plan, Segment
from emery.profiling.peak import measure_peak
from emery.profiling.profile import Profile
from emery.profiling.timings import Block, Peak, StepProfile
from emery.runtime.driver import Driver
from emery.runtime.program import Program
from emery.runtime.segment import NativeSegment

_MIN_RUNS = 5
_MAX_RUNS = 10_000


def timed_rounds(seconds: float, max_rounds: int) -> Iterator[int]:
    """Yield a number for each round to time: `_MIN_RUNS` in any case, then until time is up."""
    deadline = time.perf_counter() + seconds
    for number in range(max_rounds):
        if number >= _MIN_RUNS and time.perf_counter() >= deadline:
            return
        yield number


def profile(
    driver: Driver, supplier: Supplier, feeds: Mapping[str, Any], seconds: float
) -> Profile:
    """Run the model repeatedly on the feeds, and report each step's median time."""
    arrays, options = driver.convert_feeds(feeds), supplier.options
    specialization, sizes = driver.dispatch(arrays, driver.interface.default_key)
    plan = supplier.graph(specialization.key).plan
    runs: list[np.ndarray] = []
    specialization.run(arrays, sizes)  # The first run maps memory and warms the caches.
    for _ in timed_rounds(seconds, _MAX_RUNS):
        all_sizes = dict(sizes)  # The run adds the data-dependent sizes.
        specialization.run(arrays, all_sizes, step_seconds := list[float]())
        runs.append(np.array(step_seconds))
    peak = measure_peak(options.target, options.threads)
    medians = np.median(runs, 0).tolist()
    steps = zip(plan.steps, medians, strict=True)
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
        tuple(_arena_blocks(plan, specialization.program, all_sizes)),
        conditions,
    )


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


def _arena_blocks(plan: Plan, program: Program, sizes: Mapping[str, int]) -> Iterator[Block]:
    """Yield the position in the arena, and the lifetime, of each temporary buffer."""
    uses = [(buffer, number) for number, step in enumerate(plan.steps) for buffer in step.buffers]
    first, last = dict(reversed(uses)), dict(uses)  # In a dict, the later entry for a key wins.
    planned = (stage for stage in plan.stages if isinstance(stage, Segment))
    linked = (stage for stage in program.stages if isinstance(stage, NativeSegment))
    for segment, native in zip(planned, linked, strict=True):
        _, offsets = native.arena_layout(sizes)
        for offset, slot in zip(offsets, segment.slots, strict=True):
            for buffer in slot:
                if (size := dim.evaluate(buffer.nbytes, sizes)) > 0:
                    yield Block(offset, size, first[buffer], last[buffer])
