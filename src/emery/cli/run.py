"""`emery run`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from emery.base.dtypes import COMPLEX, FLOATS, STORAGE_ONLY, short_name
from emery.cli import options, results
from emery.cli.feeds import Feeding
from emery.cli.terminal import say, show_json, show_table
from emery.tools.data.labels import read_labels, top_classes

_ELEMENTS_SHOWN = 5


def run(
    loading: options.Loading,
    feeding: Feeding,
    save: Annotated[
        Path | None, Option("--save", "-o", metavar="FILE", help="Write the outputs: .npz or .npy.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="Class names, one on each line or as JSON.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many classes to show, given --labels.")] = 5,
    as_json: options.AsJson = False,
) -> None:
    """Run a model once, and summarize or save its outputs."""
    names = read_labels(labels) if labels else None
    model = loading.load(feeding.seed)
    given = feeding.feeds(model)
    computed = results.as_arrays(model.run(given))
    report: dict[str, Any] = {
        "inputs": [_summary(*item) for item in results.as_arrays(given).items()],
        "outputs": [_summary(*item) for item in computed.items()],
    }
    if names is not None:
        scores, report["top"] = top_classes(computed, names, top)
    if save:
        results.save(computed, save)
    if as_json:
        show_json(report)
        return
    headers = ("name", "type", ">min", ">mean", ">max", "first elements")
    show_table("Inputs" if feeding.files else "Random inputs", headers, map(_row, report["inputs"]))
    show_table("Outputs", headers, map(_row, report["outputs"]))
    for number, best in enumerate(report.get("top", ())):
        title = f"Top classes of {scores!r}" + f", row {number}" * (len(report["top"]) > 1)
        rows = ((_text(item["score"]), item["class"], item["label"]) for item in best)
        show_table(title, (">score", ">class", "label"), rows)
    for item in report["outputs"]:
        if item["not_finite"]:
            say(f"{item['name']!r} has {item['not_finite']} NaN or infinite elements", "yellow")
    if save:
        say(f"Saved to {save}")


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    """The statistics are of the finite elements, and of complex numbers' magnitudes."""
    numbers = np.abs(array) if array.dtype in COMPLEX else array
    numbers = numbers.astype(np.float64) if numbers.dtype in FLOATS | STORAGE_ONLY else numbers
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


def _text(number: object) -> str:
    return f"{number:.5g}" if isinstance(number, float) else "" if number is None else str(number)


def _row(item: dict[str, Any]) -> list[str]:
    statistics = (_text(item[key]) for key in ("min", "mean", "max"))
    type_text = f"{item['dtype']}{list(item['shape'])}"
    return [item["name"], type_text, *statistics, " ".join(map(_text, item["first"]))]
