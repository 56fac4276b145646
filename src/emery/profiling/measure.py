"""Where a model's time and memory go, step by step."""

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

_LEAST_RUNS = 5
_MOST_RUNS = 10_000


def rounds_within(seconds: float, most: int) -> Iterator[int]:
    """A few rounds however long they take, and then as many as there is time for."""
    deadline = time.perf_counter() + seconds
    for number in range(most):
        if number >= _LEAST_RUNS and time.perf_counter() >= deadline:
            return
        yield number


def profile(variants: Driver, feeds: Mapping[str, Any], seconds: float) -> Profile:
    arrays, settings = variants.convert_feeds(feeds), variants.options
    variant, sizes = variants.for_feeds(arrays, variants.default_key.outputs)
    program = variant.program
    runs: list[np.ndarray] = []
    program.run(arrays, dict(sizes))  # The first run maps memory and warms the caches.
    for _ in rounds_within(seconds, _MOST_RUNS):
        found = dict(sizes)  # The run adds the sizes that depend on data.
        program.run(arrays, found, took := list[float]())
        runs.append(np.array(took))
    peak, medians = measure_peak(settings.target, settings.threads), np.median(runs, 0).tolist()
    steps = zip(program.plan.steps, medians, strict=True)
    shapes = (
        f"{name} {short_name(x.dtype)}{list(x.shape)}" if isinstance(x, np.ndarray) else name
        for name, x in arrays.items()
    )
    conditions = {
        "engine": f"{settings.engine}, {settings.precision}, threads: {settings.threads}",
        "inputs": ", ".join(shapes),
    }
    return Profile(
        tuple(_step_profile(step, median, found, peak) for step, median in steps),
        peak,
        tuple(_blocks(program.plan, found, settings.threads)),
        conditions,
    )


def traced_run(variants: Driver, feeds: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    arrays = variants.convert_feeds(feeds)
    variant, sizes = variants.for_feeds(arrays, variants.default_key.outputs)
    program, began = variant.program, time.perf_counter()
    results = program.run(arrays, sizes, took := list[float]())
    trace.add_run(began, program.plan.steps, took)
    return results


def _step_profile(
    step: NativeStep | NumpyStep, seconds: float, sizes: Mapping[str, int], peak: Peak
) -> StepProfile:
    """One in a branch that was not taken has no time."""

    def count(size: Size) -> int:
        return max(dim.evaluate(size, sizes), 0) if seconds else 0

    flops, moved = count(step.flops), sum(map(count, step.traffic))
    least = max(flops / peak.flops_per_second, moved / peak.bytes_per_second)
    share = least / seconds if seconds else 0.0
    return StepProfile(step.name, step.executor, step.nodes, seconds, flops, moved, share)


def _blocks(plan: Plan, sizes: Mapping[str, int], threads: int) -> Iterator[Block]:
    uses = [(buffer, number) for number, step in enumerate(plan.steps) for buffer in step.buffers]
    first, last = dict(reversed(uses)), dict(uses)
    for segment in (stage for stage in plan.stages if isinstance(stage, Segment)):
        offsets = SegmentLayout(segment, [], threads).bind(sizes).slot_offsets.tolist()
        for offset, slot in zip(offsets, segment.slots, strict=True):
            for buffer in slot:
                if (size := dim.evaluate(buffer.nbytes, sizes)) > 0:
                    yield Block(offset, size, first[buffer], last[buffer])
