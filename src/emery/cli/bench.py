"""`emery bench`."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from typer import Option

import emery
from emery.api import analysis, profiling
from emery.cli import arrays, options
from emery.cli.terminal import amount, say, show_json, show_table

_MOST_RUNS = 1_000_000


def bench(
    source: options.ModelName,
    feeds: options.Feeds = None,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 2.0,
    steps: Annotated[bool, Option("--steps", help="Also time each step of the plan.")] = False,
    facts: options.Facts = None,
    outputs: options.Outputs = None,
    assume: options.Assume = None,
    signature: options.Signature = None,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    precision: options.Precision = "f32",
    backend: options.Backend = "native",
    as_json: options.AsJson = False,
) -> None:
    """Time a model."""
    started = time.perf_counter()
    model = options.load_model(
        source, facts, outputs, threads, precision, backend, assume, signature
    )
    load_ms = 1e3 * (time.perf_counter() - started)
    given = arrays.gather_feeds(model, feeds, sizes, seed)
    report = {
        "inputs": {name: array.shape for name, array in given.items()},
        **analysis.engine(model),
        "load_ms": load_ms,
        **time_runs(model, given, seconds),
    }
    if steps:
        report |= _profile(model, given, seconds)
    if as_json:
        show_json(report)
        return
    if steps:
        _show_steps(report["steps"], report["peak"])
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in report["inputs"].items())
    say(f"inputs  {shapes}")
    say(f"engine  {report['target']}, threads: {report['threads']}")
    say(f"load    {load_ms:.0f} ms")
    spread = f"{report['fastest_ms']:.4g} fastest, {report['p90_ms']:.4g} at the 90th percentile"
    say(f"run     {report['median_ms']:.4g} ms, the median of {report['runs']} ({spread})", "bold")


def time_runs(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    model.run(feeds)  # The first run maps memory and warms the caches.
    times: list[float] = []
    for _ in profiling.rounds_within(seconds, _MOST_RUNS):
        started = time.perf_counter()
        model.run(feeds)
        times.append(1e3 * (time.perf_counter() - started))
    fastest, median, p90 = np.percentile(times, (0, 50, 90)).tolist()
    return {"runs": len(times), "median_ms": median, "fastest_ms": fastest, "p90_ms": p90}


def _profile(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    peak = profiling.model_peak(model)
    steps = [
        {
            "name": step.name,
            "ms": 1e3 * step.seconds,
            "flops": step.flops,
            "bytes": step.bytes,
            "share_of_peak": step.share_of(peak),
        }
        for step in profiling.profile_steps(model, feeds, seconds)
    ]
    return {"steps": steps, "peak": peak._asdict()}


def _show_steps(steps: list[dict], peak: dict[str, float]) -> None:
    def rates(step: dict) -> list[str]:
        units = {"flops": "FLOP/s", "bytes": "B/s"}
        return [
            amount(1e3 * step[key] / step["ms"], unit) if step[key] * step["ms"] else ""
            for key, unit in units.items()
        ]

    rows = (
        (number, step["name"], f"{step['ms']:.3f}", *rates(step), f"{step['share_of_peak']:.0%}")
        for number, step in enumerate(steps, 1)
    )
    show_table("Steps", (">#", "step", ">ms", ">arithmetic", ">memory", ">of peak"), rows)
    limits = amount(peak["flops_per_second"], "FLOP/s"), amount(peak["bytes_per_second"], "B/s")
    say(f"peak    {limits[0]}, and {limits[1]} to main memory")
