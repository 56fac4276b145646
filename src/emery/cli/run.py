"""`emery run`: run a model once."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from emery.base.dtypes import COMPLEX, F64, FLOATS, STORAGE_ONLY, short_name
from emery.cli import options, results
from emery.cli.feeds import FeedOptions
from emery.cli.terminal import print_line, show_json, show_table
from emery.tools.data.labels import read_labels, top_classes

_ELEMENTS_SHOWN, _DEFAULT_TOP = 5, 5


def run(
    load_options: options.LoadOptions,
    feed_options: FeedOptions,
    save: Annotated[
        Path | None, Option("--save", "-o", metavar="FILE", help="Write the outputs: .npz or .npy.")
    ] = None,
    labels: options.Labels = None,
    top: Annotated[
        int | None, Option(min=1, help="Show so many top classes; with --labels, 5 by default.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model once, and summarize or save its outputs."""
    names = read_labels(labels) if labels else None
    model = load_options.load(feed_options.seed)
    feeds = feed_options.feeds(model)
    outputs = results.as_arrays(model.run(feeds))
    report: dict[str, Any] = {
        "inputs": [_summary(*item) for item in results.as_arrays(feeds).items()],
        "outputs": [_summary(*item) for item in outputs.items()],
    }
    if top or names is not None:
        scores_name, report["top"] = top_classes(outputs, names, top or _DEFAULT_TOP)
    if save:
        results.save(outputs, save)
    if as_json:
        show_json(report)
        return
    headers = ("name", "type", ">min", ">mean", ">max", "first elements")
    show_table(
        "Inputs" if feed_options.files else "Random inputs", headers, map(_row, report["inputs"])
    )
    show_table("Outputs", headers, map(_row, report["outputs"]))
    for number, best in enumerate(report.get("top", ())):
        title = f"Top classes of {scores_name!r}" + f", row {number}" * (len(report["top"]) > 1)
        keys = ("score", "class", "label") if names else ("score", "class")
        rows = ([_format_number(item[key]) for key in keys] for item in best)
        show_table(title, (">score", ">class", "label")[: len(keys)], rows)
    for item in report["outputs"]:
        if item["not_finite"]:
            print_line(
                f"{item['name']!r} has {item['not_finite']} NaN or infinite elements", "yellow"
            )
    if save:
        print_line(f"Saved to {save}")


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    """Summarize an array. Statistics cover its finite elements, and complex ones by magnitude."""
    numbers = np.abs(array) if array.dtype in COMPLEX else array
    numbers = numbers.astype(F64) if numbers.dtype in FLOATS | STORAGE_ONLY else numbers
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


def _format_number(number: object) -> str:
    return f"{number:.5g}" if isinstance(number, float) else "" if number is None else str(number)


def _row(item: dict[str, Any]) -> list[str]:
    statistics = (_format_number(item[key]) for key in ("min", "mean", "max"))
    type_text = f"{item['dtype']}{list(item['shape'])}"
    return [item["name"], type_text, *statistics, " ".join(map(_format_number, item["first"]))]
