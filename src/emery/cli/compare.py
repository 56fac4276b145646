"""`emery compare`: find where values differ between two engines, or between two files."""

import math
import os
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

import emery
from emery.base.errors import check_choice
from emery.cli import options
from emery.cli.feeds import FeedOptions
from emery.cli.terminal import compile_progress, print_line, show_json, show_table
from emery.formats.hub import HUB_SCHEME
from emery.runtime.options import PRECISIONS
from emery.tools import inspection, timing
from emery.tools.comparison import engines, two_models
from emery.tools.comparison.distance import Distance, rms_error
from emery.tools.comparison.divergence import Comparison, Divergence

_BACKENDS = ("reference", "native", "onednn")
_ENGINES = ("onnxruntime", *_BACKENDS, *PRECISIONS)
_F32_TOLERANCE = 1e-4
_TOLERANCES: dict[str | None, float] = {"int16": 5e-3, "bf16": 5e-2, "int8": 5e-2}
# Not `.pb`, which a feed can end in.
_MODEL_SUFFIXES = (".onnx", ".emery", ".tflite", ".pbtxt", ".nnef", ".tar", ".tgz", ".tar.gz")

Report = dict[str, Any]


def compare(
    load_options: options.LoadOptions,
    feed_options: FeedOptions,
    against: Annotated[
        str | None,
        Option(
            help="reference (the interpreter, and the default), onnxruntime, a precision, a "
            "backend, or another model."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="Relative to the largest value: 1e-4, or more in low precision."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a model's values with another engine's, and name the first node that differs.

    A second model, such as the quantized one, may come before the feeds. Then Emery runs both, and
    compares their speed too.
    """
    if tolerance is not None and not math.isfinite(tolerance):
        raise typer.BadParameter("--tolerance must be finite")
    against = "reference" if against == "interpreter" else against
    files = feed_options.files or []
    if files and _looks_like_model(files[0]):
        if against is not None:
            raise typer.BadParameter("give either a second model or --against, not both")
        second = replace(load_options, source=files[0])
        feed_options = replace(feed_options, files=files[1:])
        report = _compare_models(second, load_options, feed_options, tolerance)
    elif against and against not in _ENGINES and _names_file(against):
        baseline = replace(load_options, source=against)
        report = _compare_models(load_options, baseline, feed_options, tolerance)
    else:
        against = "reference" if against is None else against
        report = _compare_engines(load_options, against, feed_options, tolerance)
    (show_json if as_json else _show)(report)
    raise typer.Exit(0 if report["agrees"] else 1)


def _looks_like_model(argument: str) -> bool:
    is_named_so = argument.lower().endswith(_MODEL_SUFFIXES) or argument.startswith(HUB_SCHEME)
    return is_named_so or os.path.isdir(argument)


def _names_file(argument: str) -> bool:
    return _looks_like_model(argument) or os.path.exists(argument)


def _compare_engines(
    load_options: options.LoadOptions,
    against: str,
    feed_options: FeedOptions,
    tolerance: float | None,
) -> Report:
    check_choice("engine", against, _ENGINES)
    tolerance = _choose_tolerance(tolerance, against, load_options.precision)
    model = load_options.load(feed_options.seed)
    feeds = feed_options.feeds(model)
    pair = (
        engines.emery_engine(model, feeds),
        _load_other_engine(load_options, against, model, feeds, feed_options.seed),
    )
    with compile_progress():
        comparison = Comparison(inspection.loaded_graph(model), pair, tolerance)
        return _report(against, tolerance, comparison)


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


def _compare_models(
    load_options: options.LoadOptions,
    baseline_options: options.LoadOptions,
    feed_options: FeedOptions,
    tolerance: float | None,
) -> Report:
    """Compare one file with another, whose values are the expected ones."""
    baseline, model = (item.load(feed_options.seed) for item in (baseline_options, load_options))
    two_models.check_interfaces((baseline, model), (baseline_options.source, load_options.source))
    baseline_feeds = feed_options.feeds(baseline)
    feeds = two_models.adapt_feeds(baseline_feeds, model)
    graphs = inspection.loaded_graph(model), inspection.loaded_graph(baseline)
    is_low_precision = any(map(two_models.has_low_precision_weights, graphs))
    tolerance = _choose_tolerance(
        tolerance, load_options.precision, "int8" if is_low_precision else None
    )
    pair = engines.emery_engine(model, feeds), engines.emery_engine(baseline, baseline_feeds)
    with compile_progress():
        comparison = Comparison(graphs[0], pair, tolerance, two_models.shared_tensors(*graphs))
        report = _report(baseline_options.source, tolerance, comparison)
    results, expected = model.run(feeds), baseline.run(baseline_feeds)
    for output in report["outputs"]:
        result, wanted = results[output["name"]], expected[output["name"]]
        are_tensors = isinstance(result, np.ndarray) and isinstance(wanted, np.ndarray)
        output["rms_error"] = _finite(rms_error(result, wanted)) if are_tensors else None
    speed = timing.compare_speed(lambda: model.run(feeds), lambda: baseline.run(baseline_feeds))
    return report | {
        "model": load_options.source,
        "median_ms": 1e3 * speed.seconds,
        "against_median_ms": 1e3 * speed.baseline_seconds,
        "speedup": speed.speedup,
    }


def _choose_tolerance(given: float | None, *precisions: str | None) -> float:
    default = max(_TOLERANCES.get(precision, _F32_TOLERANCE) for precision in precisions)
    return default if given is None else given


def _report(against: str, tolerance: float, comparison: Comparison) -> Report:
    first = comparison.first_divergence()
    return {
        "against": against,
        "tolerance": tolerance,
        "agrees": comparison.agrees,
        "outputs": [
            {"name": n, **_json_fields(distance)} for n, distance in comparison.outputs.items()
        ],
        "first_divergence": _divergence_report(first) if first else None,
    }


def _divergence_report(first: Divergence) -> Report:
    where = {"node": first.node, "tensor": first.tensor, "needs_fusion": first.needs_fusion}
    return where | _json_fields(first.distance)


def _json_fields(distance: Distance) -> Report:
    return {"error": _finite(distance.error), "detail": distance.detail}


def _finite(error: float) -> float | None:
    """An infinite error is null, since JSON has no infinity."""
    return error if math.isfinite(error) else None


def _show(report: Report) -> None:
    is_of_models = "model" in report
    columns = {"error": ">error"} | ({"rms_error": ">RMS error"} if is_of_models else {})
    rows = (
        (output["name"], *(_error_text(output[key]) for key in columns), output["detail"])
        for output in report["outputs"]
    )
    title = f"{report['model']} against" if is_of_models else "Against"
    headers = ("output", *columns.values(), "largest difference")
    show_table(f"{title} {report['against']}", headers, rows)
    verdict = "agree within" if report["agrees"] else "differ by over"
    print_line(f"The outputs {verdict} {report['tolerance']:g}.", "bold")
    if first := report["first_divergence"]:
        print_line(f"The first node to diverge is {first['node']!r}.", "bold")
        error = _error_text(first["error"])
        print_line(f"  Its result {first['tensor']!r} has an error of {error}: {first['detail']}")
        if first["needs_fusion"]:
            print_line("  It diverges only with fusion, when the earlier tensors are not outputs.")
    if is_of_models:
        print_line(
            f"{report['model']} runs {report['speedup']:.2f} times as fast: "
            f"{report['median_ms']:.4g} ms against {report['against_median_ms']:.4g} ms."
        )


def _error_text(error: float | None) -> str:
    return "inf" if error is None else f"{error:.2g}"
