"""`emery bench`."""

import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
from typer import Option

import emery
from emery.api import analysis
from emery.cli import arrays, options
from emery.cli.terminal import amount, say, show_json, show_table

_LEAST_RUNS = 5
_MOST_RUNS = 1_000_000

Result = TypeVar("Result")


def bench(
    source: options.ModelName,
    feeds: options.Feeds = None,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 2.0,
    steps: Annotated[bool, Option("--steps", help="Also time each step of the plan.")] = False,
    facts: options.Facts = None,
    outputs: options.Outputs = None,
    assume: options.Assume = None,
    sizes: options.Sizes = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    precision: options.Precision = "f32",
    backend: options.Backend = "native",
    as_json: options.AsJson = False,
) -> None:
    """Time a model."""
    started = time.perf_counter()
    model = options.load_model(source, facts, outputs, threads, precision, backend, assume)
    load_ms = 1e3 * (time.perf_counter() - started)
    given = arrays.gather_feeds(model, feeds, sizes, seed)
    report = {
        "inputs": {name: array.shape for name, array in given.items()},
        **analysis.engine(model),
        "load_ms": load_ms,
        **time_runs(model, given, seconds),
    }
    if steps:
        report["steps"] = _time_steps(model, given, seconds)
    if as_json:
        show_json(report)
        return
    if steps:
        _show_steps(report["steps"])
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in report["inputs"].items())
    say(f"inputs  {shapes}")
    say(f"engine  {report['target']}, threads: {report['threads']}")
    say(f"load    {load_ms:.0f} ms")
    spread = f"{report['fastest_ms']:.4g} fastest, {report['p90_ms']:.4g} at the 90th percentile"
    say(f"run     {report['median_ms']:.4g} ms, the median of {report['runs']} ({spread})", "bold")


def time_runs(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    def milliseconds() -> float:
        started = time.perf_counter()
        model.run(feeds)
        return 1e3 * (time.perf_counter() - started)

    times = _repeat(milliseconds, seconds)
    fastest, median, p90 = np.percentile(times, (0, 50, 90)).tolist()
    return {"runs": len(times), "median_ms": median, "fastest_ms": fastest, "p90_ms": p90}


def _repeat(measure: Callable[[], Result], seconds: float) -> list[Result]:
    measure()  # The first run maps memory and warms the caches.
    results: list[Result] = []
    deadline = time.perf_counter() + seconds
    while len(results) < (_MOST_RUNS if time.perf_counter() < deadline else _LEAST_RUNS):
        results.append(measure())
    return results


def _time_steps(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> list[dict]:
    times = _repeat(lambda: [took for _, took, _ in analysis.time_steps(model, feeds)], seconds)
    pairs = zip(analysis.time_steps(model, feeds), np.median(times, axis=0).tolist(), strict=True)
    return [{"name": name, "ms": 1e3 * took, "flops": flops} for (name, _, flops), took in pairs]


def _show_steps(steps: list[dict]) -> None:
    def rate(step: dict) -> str:
        return (
            amount(1e3 * step["flops"] / step["ms"], "FLOP/s") if step["flops"] * step["ms"] else ""
        )

    rows = ((n, step["name"], f"{step['ms']:.3f}", rate(step)) for n, step in enumerate(steps, 1))
    show_table("Steps", (">#", "step", ">ms", ">rate"), rows)
