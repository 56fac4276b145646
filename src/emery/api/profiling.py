"""Where a model's time goes, step by step, beside what this machine can do."""

import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emery.api.model import Model
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.jit.target import Target
from emery.kernels.elementwise import Elementwise
from emery.kernels.formula import Formula, Leaf, Term
from emery.kernels.peak import Multiplying
from emery.plan.arena import assign_slots
from emery.plan.schedule import NativeStep, Plan, Segment
from emery.plan.views import Buffer
from emery.runtime.program import Host, Program

_LEAST_RUNS = 5
_MOST_RUNS = 10_000
_PEAK_RUNS = 7
_PEAK_UNITS_PER_THREAD = 960
_COPIED_ELEMENTS = 2**24  # More than caches hold.


class Peak(NamedTuple):
    flops_per_second: float
    bytes_per_second: float  # Read and written, in main memory.


@dataclass(frozen=True)
class StepProfile:
    """`flops` are those of the direct method, and `bytes` count each operand once."""

    name: str
    executor: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int

    def share_of(self, peak: Peak) -> float:
        """Of the nearer limit. Winograd's convolution and cached data can take it past 1."""
        least = max(self.flops / peak.flops_per_second, self.bytes / peak.bytes_per_second)
        return least / self.seconds if self.seconds else 0.0


def rounds_within(seconds: float, most: int) -> Iterator[int]:
    """A few rounds however long they take, and then as many as there is time for."""
    deadline = time.perf_counter() + seconds
    for number in range(most):
        if number >= _LEAST_RUNS and time.perf_counter() >= deadline:
            return
        yield number


def profile_steps(model: Model, feeds: Mapping[str, Any], seconds: float) -> list[StepProfile]:
    """Each step's median over the runs that fit in `seconds`. One that never ran has no time."""
    arrays = model._variants.plain_feeds(feeds)
    variant, sizes = model._variants.for_feeds(arrays, model._outputs)
    program = variant.program
    runs: list[list[float]] = []
    program.run(arrays, dict(sizes))  # The first run maps memory and warms the caches.
    for _ in rounds_within(seconds, _MOST_RUNS):
        runs.append([])
        found = dict(sizes)  # The run adds the sizes that depend on data.
        program.run(arrays, found, runs[-1])

    def count(size: Size) -> int:
        return max(dim.evaluate(size, found), 0)

    return [
        StepProfile(s.name, s.executor, s.nodes, took, count(s.flops), sum(map(count, s.traffic)))
        for s, took in zip(program.plan.steps, np.median(runs, axis=0).tolist(), strict=True)
    ]


def model_peak(model: Model) -> Peak:
    return measure_peak(model._settings.target, model._settings.threads)


@functools.cache
def measure_peak(target: Target, threads: int) -> Peak:
    """The best of a few runs."""
    multiplying = Multiplying(_PEAK_UNITS_PER_THREAD * threads)
    views = [Buffer(F32, (_COPIED_ELEMENTS,)).view for _ in range(2)]
    formula = Formula((Term(Leaf.OPERAND, F32, holds=0),), tuple(view.access for view in views))
    copy = Elementwise(views[0].shape, formula).generate(target)
    segment = Segment(
        [
            NativeStep("multiply", (), multiplying.generate(target), []),
            NativeStep("write the source", (), copy, views[::-1]),
            NativeStep("copy", (), copy, views),
        ]
    )
    assign_slots(segment)
    program = Program(Plan({}, [segment], {}, []), Host(target, threads))
    runs: list[list[float]] = [[] for _ in range(_PEAK_RUNS)]
    for run in runs:
        program.run({}, {}, run)
    multiplied, _, copied = np.min(runs, axis=0).tolist()
    return Peak(
        multiplying.flops(target) / multiplied, 2 * _COPIED_ELEMENTS * F32.itemsize / copied
    )
