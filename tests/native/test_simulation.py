"""The benchmark's simulation of the thread pool."""

from functools import partial

import pytest

from benchmarks import cores
from emery import load
from tests.runtime.support import layers
from tests.support.net import floats


@pytest.mark.parametrize(
    ("units", "unit_cycles", "threads", "grows", "expected"),
    [
        (64, 10**6, 1, False, 64),
        (64, 1, 16, False, 64),
        (64, 10**6, 16, False, 4.25),
        (65, 10**6, 16, False, 5.25),
        (64, 10**6, 16, True, 5),
        (2, 10**6, 16, True, 1.25),
    ],
)
def test_a_steps_time(units, unit_cycles, threads, grows, expected):
    step = cores.Step("step", units, unit_cycles, seconds=units)
    assert cores.simulate(step, threads, cores.Overhead(0.25, grows)) == pytest.approx(expected)


def test_a_recording_has_each_steps_units():
    model = load(layers(3), threads=1)
    few, many = (cores.record(partial(model, floats(n, 256)), 0) for n in (1, 1000))
    assert [step.name for step in many.steps] == [step.name for step in model.steps]
    assert sum(step.units for step in many.steps) > sum(step.units for step in few.steps) > 0
