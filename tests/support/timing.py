"""Invented times for the tools that measure speed, so that no test depends on the clock."""

from emery.tools import timing


def invent_times(monkeypatch, step_seconds=None, speedups=(2.0,)):
    """Give each step the time `step_seconds(step)`; by default, int8 steps are twice as fast.

    Comparisons of whole models find each of `speedups` in turn, and then keep to the last.
    """
    remaining = list(speedups)
    seconds = step_seconds or (lambda step: 1e-3 * is_layer(step) / (1 + is_int8(step)))

    def time_steps(models, feeds):
        return [[timing.TimedStep(s.name, s.nodes, seconds(s)) for s in m.steps] for m in models]

    def compare_speed(run, baseline):
        speedup = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        return timing.Speed(1e-3, 1e-3 * speedup, speedup)

    monkeypatch.setattr(timing, "time_steps", time_steps)
    monkeypatch.setattr(timing, "compare_speed", compare_speed)


def is_layer(step):
    return ("MatMul" in step.name or "Conv" in step.name) and "(" not in step.name


def is_int8(step):
    return "LowPrecision" in step.name
