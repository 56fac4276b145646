"""`emery run`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from emery.base.dtypes import COMPLEX, FLOATS, NARROW, short_name
from emery.cli import arrays, options
from emery.cli.terminal import say, show_json, show_table

_ELEMENTS_SHOWN = 5


def run(
    source: options.ModelName,
    feeds: options.Feeds = None,
    save: Annotated[
        Path | None, Option("--save", "-o", metavar="FILE", help="Write the outputs: .npz or .npy.")
    ] = None,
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
    """Run a model once, and summarise or save its outputs."""
    model = options.load_model(
        source, facts, outputs, threads, precision, backend, assume, signature, seed
    )
    given = arrays.gather_feeds(model, feeds, sizes, seed)
    results = arrays.as_arrays(model.run(given))
    if save:
        arrays.save(results, save)
    report = {
        "inputs": [_summary(*item) for item in given.items()],
        "outputs": [_summary(*item) for item in results.items()],
    }
    if as_json:
        show_json(report)
        return
    headers = ("name", "type", ">min", ">mean", ">max", "first elements")
    show_table("Inputs" if feeds else "Random inputs", headers, map(_row, report["inputs"]))
    show_table("Outputs", headers, map(_row, report["outputs"]))
    for item in report["outputs"]:
        if item["not_finite"]:
            say(f"{item['name']!r} has {item['not_finite']} NaN or infinite elements", "yellow")
    if save:
        say(f"Saved to {save}")


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    """The statistics are of the finite elements, and of complex numbers' magnitudes."""
    numbers = np.abs(array) if array.dtype in COMPLEX else array
    numbers = numbers.astype(np.float64) if numbers.dtype in FLOATS | NARROW else numbers
    is_text = array.dtype.kind in "OUS"
    finite = np.empty(0) if is_text else numbers[np.isfinite(numbers)]
    first = numbers.flat[:_ELEMENTS_SHOWN].tolist()
    return {
        "name": name,
        "dtype": short_name(array.dtype),
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "mean": (finite / finite.size).sum().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "not_finite": 0 if is_text else array.size - finite.size,
        "first": [item if is_text or np.isfinite(item) else str(item) for item in first],
    }


def _row(item: dict[str, Any]) -> list[str]:
    def text(number: object) -> str:
        return (
            f"{number:.5g}" if isinstance(number, float) else "" if number is None else str(number)
        )

    statistics = (text(item[key]) for key in ("min", "mean", "max"))
    type_text = f"{item['dtype']}{list(item['shape'])}"
    return [item["name"], type_text, *statistics, " ".join(map(text, item["first"]))]
