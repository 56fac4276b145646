"""`emery bench`."""

import time
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from typer import Option

import emery
from emery.cli import options
from emery.cli.feeds import Feeding
from emery.cli.profile import show_steps, steps_report
from emery.cli.results import as_arrays
from emery.cli.terminal import say, show_json
from emery.profiling import measure
from emery.tools import inspection

_MOST_RUNS = 1_000_000


def bench(
    loading: options.Loading,
    feeding: Feeding,
    seconds: options.Seconds = 2.0,
    steps: Annotated[bool, Option("--steps", help="Also time each step of the plan.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Time a model."""
    started = time.perf_counter()
    model = loading.load()
    load_ms = 1e3 * (time.perf_counter() - started)
    given = feeding.feeds(model)
    report = {
        "inputs": {name: array.shape for name, array in as_arrays(given).items()},
        **inspection.engine(model),
        "load_ms": load_ms,
        **time_runs(model, given, seconds),
    }
    if measured := model.profile(given, seconds) if steps else None:
        report |= steps_report(measured)
    if as_json:
        show_json(report)
        return
    if measured:
        show_steps(measured)
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in report["inputs"].items())
    say(f"inputs  {shapes}")
    say(f"engine  {report['target']}, threads: {report['threads']}")
    say(f"load    {load_ms:.0f} ms")
    spread = f"{report['fastest_ms']:.4g} fastest, {report['p90_ms']:.4g} at the 90th percentile"
    say(f"run     {report['median_ms']:.4g} ms, the median of {report['runs']} ({spread})", "bold")


def time_runs(model: emery.Model, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    model.run(feeds)  # The first run maps memory and warms the caches.
    times: list[float] = []
    for _ in measure.rounds_within(seconds, _MOST_RUNS):
        started = time.perf_counter()
        model.run(feeds)
        times.append(1e3 * (time.perf_counter() - started))
    fastest, median, p90 = np.percentile(times, (0, 50, 90)).tolist()
    return {"runs": len(times), "median_ms": median, "fastest_ms": fastest, "p90_ms": p90}
