"""`emery compare`."""

import math
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

import emery
from emery.base.errors import check_choice
from emery.cli import options
from emery.cli.feeds import Feeding
from emery.cli.terminal import compile_progress, say, show_json, show_table
from emery.tools import inspection
from emery.tools.comparison import engines
from emery.tools.comparison.distance import Distance
from emery.tools.comparison.divergence import Comparison

_BACKENDS, _PRECISIONS = ("reference", "native", "onednn"), ("f32", "bf16", "int8")
_FINE, _COARSE = 1e-4, 5e-2


def compare(
    loading: options.Loading,
    feeding: Feeding,
    against: Annotated[
        str, Option(help="reference (the interpreter), onnxruntime, a precision or a backend.")
    ] = "reference",
    tolerance: Annotated[
        float | None,
        Option(min=0, help="A share of the largest value: 1e-4, or 0.05 for bf16 and int8."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a model's values with another engine's, and name the first node that differs."""
    against = "reference" if against == "interpreter" else against
    check_choice("engine", against, ("onnxruntime", *_BACKENDS, *_PRECISIONS))
    if tolerance is None:
        tolerance = _COARSE if {against, loading.precision} & {*_PRECISIONS[1:]} else _FINE
    if not math.isfinite(tolerance):
        raise typer.BadParameter("--tolerance must be finite")
    model = loading.load(feeding.seed)
    feeds = feeding.feeds(model)
    pair = engines.of_model(model, feeds), _other(loading, against, model, feeds, feeding.seed)
    with compile_progress():
        comparison = Comparison(inspection.loaded_graph(model), pair, tolerance)
        first = comparison.first_divergence()
    report = {
        "against": against,
        "tolerance": tolerance,
        "agrees": comparison.agrees,
        "outputs": [{"name": n, **_fields(apart)} for n, apart in comparison.outputs.items()],
        "first_divergence": first
        and {"node": first.node, "tensor": first.tensor, "needs_fusion": first.needs_fusion}
        | _fields(first.distance),
    }
    if as_json:
        show_json(report)
    else:
        rows = ((n, f"{apart.error:.2g}", apart.detail) for n, apart in comparison.outputs.items())
        show_table(f"Against {against}", ("output", ">error", "greatest difference"), rows)
        verdict = "agree within" if comparison.agrees else "differ by over"
        say(f"The outputs {verdict} {tolerance:g}.", "bold")
        if first:
            say(f"The first node to diverge is {first.node!r}.", "bold")
            error, detail = first.distance
            say(f"  Its result {first.tensor!r} has an error of {error:.2g}: {detail}")
            if first.needs_fusion:
                say("  This shows only when the tensors before it are not outputs too.")
    raise typer.Exit(0 if comparison.agrees else 1)


def _other(
    loading: options.Loading, against: str, model: emery.Model, feeds: dict[str, Any], seed: int
) -> engines.Engine:
    if against == "onnxruntime":
        return engines.of_onnxruntime(loading.source, feeds, inspection.engine(model)["threads"])
    backend, precision = ("native", against) if against in _PRECISIONS else (against, "f32")
    return engines.of_model(
        replace(loading, backend=backend, precision=precision).load(seed), feeds
    )


def _fields(apart: Distance) -> dict[str, Any]:
    """JSON has no infinity."""
    return {"error": apart.error if math.isfinite(apart.error) else None, "detail": apart.detail}
