"""Measure the two roofs of the roofline model: peak f32 FLOP/s and main-memory bandwidth."""

import functools

import numpy as np

from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.peak import PeakFma
from emery.base.dtypes import F32
from emery.base.target import Target
from emery.loading.plans import link_plan
from emery.plan.arena import assign_slots
from emery.plan.steps import NativeStep, Plan, Segment
from emery.plan.views import Buffer
from emery.profiling.timings import Peak
from emery.runtime.options import choose_options

_PEAK_RUNS = 7
_PEAK_UNITS_PER_THREAD = 960
_COPIED_ELEMENTS = 2**24  # More than the CPU's caches hold.


@functools.cache
def measure_peak(target: Target, threads: int) -> Peak:
    """Time a multiply-add kernel and a large copy, and take the best of a few runs of each."""
    peak_fma = PeakFma(_PEAK_UNITS_PER_THREAD * threads)
    views = [Buffer(F32, (_COPIED_ELEMENTS,)).view for _ in range(2)]
    formula = Formula(
        (Instruction(Leaf.OPERAND, F32, payload=0),), tuple(view.access for view in views)
    )
    copy = Elementwise(views[0].shape, formula).generate(target)
    # The source is written first, since untouched pages would all read from one page of zeros.
    segment = Segment(
        [
            NativeStep("multiply", (), peak_fma.generate(target), []),
            NativeStep("write the source", (), copy, views[::-1]),
            NativeStep("copy", (), copy, views),
        ]
    )
    assign_slots(segment)
    options = choose_options("native", {"threads": threads})._replace(target=target)
    program = link_plan(Plan({}, [segment], {}, [], {}), options._replace(debugs_arena=False))
    runs: list[list[float]] = [[] for _ in range(_PEAK_RUNS)]
    for run in runs:
        program.run({}, {}, run)
    multiply_seconds, _, copy_seconds = np.min(runs, axis=0).tolist()
    return Peak(
        peak_fma.flops(target) / multiply_seconds,
        2 * _COPIED_ELEMENTS * F32.itemsize / copy_seconds,
    )
