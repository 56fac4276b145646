"""`emery compare`: find where a model's values differ between two engines."""

import math
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

import emery
from emery.base.errors import check_choice
from emery.cli import options
from emery.cli.feeds import FeedOptions
from emery.cli.terminal import compile_progress, print_line, show_json, show_table
from emery.runtime.options import LOW_PRECISIONS, PRECISIONS
from emery.tools import inspection
from emery.tools.comparison import engines
from emery.tools.comparison.distance import Distance
from emery.tools.comparison.divergence import Comparison, Divergence

_BACKENDS = ("reference", "native", "onednn")
_F32_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 5e-2


def compare(
    load_options: options.LoadOptions,
    feed_options: FeedOptions,
    against: Annotated[
        str, Option(help="reference (the interpreter), onnxruntime, a precision or a backend.")
    ] = "reference",
    tolerance: Annotated[
        float | None,
        Option(min=0, help="Relative to the largest value: 1e-4, or 0.05 for bf16 and int8."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a model's values with another engine's, and name the first node that differs."""
    against = "reference" if against == "interpreter" else against
    check_choice("engine", against, ("onnxruntime", *_BACKENDS, *PRECISIONS))
    if tolerance is None:
        is_low_precision = {against, load_options.precision} & {*LOW_PRECISIONS}
        tolerance = _LOW_PRECISION_TOLERANCE if is_low_precision else _F32_TOLERANCE
    if not math.isfinite(tolerance):
        raise typer.BadParameter("--tolerance must be finite")
    model = load_options.load(feed_options.seed)
    feeds = feed_options.feeds(model)
    pair = (
        engines.emery_engine(model, feeds),
        _load_other_engine(load_options, against, model, feeds, feed_options.seed),
    )
    with compile_progress():
        comparison = Comparison(inspection.loaded_graph(model), pair, tolerance)
        first = comparison.first_divergence()
    report = {
        "against": against,
        "tolerance": tolerance,
        "agrees": comparison.agrees,
        "outputs": [
            {"name": n, **_json_fields(distance)} for n, distance in comparison.outputs.items()
        ],
        "first_divergence": _divergence_report(first) if first else None,
    }
    if as_json:
        show_json(report)
    else:
        rows = (
            (n, f"{distance.error:.2g}", distance.detail)
            for n, distance in comparison.outputs.items()
        )
        show_table(f"Against {against}", ("output", ">error", "largest difference"), rows)
        verdict = "agree within" if comparison.agrees else "differ by over"
        print_line(f"The outputs {verdict} {tolerance:g}.", "bold")
        if first:
            print_line(f"The first node to diverge is {first.node!r}.", "bold")
            error, detail = first.distance
            print_line(f"  Its result {first.tensor!r} has an error of {error:.2g}: {detail}")
            if first.needs_fusion:
                print_line(
                    "  It diverges only with fusion, when the earlier tensors are not outputs."
                )
    raise typer.Exit(0 if comparison.agrees else 1)


def _load_other_engine(
    load_options: options.LoadOptions,
    against: str,
    model: emery.Model,
    feeds: dict[str, Any],
    seed: int,
) -> engines.Engine:
    """Load the engine that `--against` names."""
    if against == "onnxruntime":
        return engines.onnxruntime_engine(
            load_options.source, feeds, inspection.engine_info(model)["threads"]
        )
    backend, precision = ("native", against) if against in PRECISIONS else (against, "f32")
    return engines.emery_engine(
        replace(load_options, backend=backend, precision=precision).load(seed), feeds
    )


def _divergence_report(first: Divergence) -> dict[str, Any]:
    where = {"node": first.node, "tensor": first.tensor, "needs_fusion": first.needs_fusion}
    return where | _json_fields(first.distance)


def _json_fields(distance: Distance) -> dict[str, Any]:
    """Return a distance's JSON fields. An infinite error is null, since JSON has no infinity."""
    return {
        "error": distance.error if math.isfinite(distance.error) else None,
        "detail": distance.detail,
    }
