"""`emery bench`: measure a model's load time and latency."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from typer import Option

import emery
from emery.cli import options
from emery.cli.feeds import FeedOptions
from emery.cli.profile import show_steps, steps_report
from emery.cli.results import as_arrays
from emery.cli.terminal import print_line, show_json
from emery.profiling import measure
from emery.tools import inspection

_MAX_RUNS = 1_000_000


def bench(
    load_options: options.LoadOptions,
    feed_options: FeedOptions,
    seconds: options.Seconds = 2.0,
    steps: Annotated[bool, Option("--steps", help="Also time each step of the plan.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Time a model."""
    started = time.perf_counter()
    model = load_options.load()
    load_ms = 1e3 * (time.perf_counter() - started)
    feeds = feed_options.feeds(model)
    report = {
        "inputs": {name: array.shape for name, array in as_arrays(feeds).items()},
        **inspection.engine_info(model),
        "load_ms": load_ms,
        **time_runs(model, feeds, seconds),
    }
    profile = model.profile(feeds, seconds) if steps else None
    if profile:
        report |= steps_report(profile)
    if as_json:
        show_json(report)
        return
    if profile:
        show_steps(profile)
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in report["inputs"].items())
    print_line(f"inputs  {shapes}")
    print_line(f"engine  {report['target']}, threads: {report['threads']}")
    print_line(f"load    {load_ms:.0f} ms")
    percentiles = (
        f"{report['fastest_ms']:.4g} fastest, {report['p90_ms']:.4g} at the 90th percentile"
    )
    print_line(
        f"run     {report['median_ms']:.4g} ms, the median of {report['runs']} ({percentiles})",
        "bold",
    )


def time_runs(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    """Run the model for about this long, and return statistics of its latency."""
    model.run(feeds)  # The first run maps memory and warms the caches.
    times: list[float] = []
    for _ in measure.timed_rounds(seconds, _MAX_RUNS):
        started = time.perf_counter()
        model.run(feeds)
        times.append(1e3 * (time.perf_counter() - started))
    fastest, median, p90 = np.percentile(times, (0, 50, 90)).tolist()
    return {"runs": len(times), "median_ms": median, "fastest_ms": fastest, "p90_ms": p90}
