"""`emery profile`: time each step of a model's plan."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import emery
from emery.base.display import with_si_prefix
from emery.cli import options
from emery.cli.feeds import FeedOptions
from emery.cli.terminal import print_line, show_json, show_table
from emery.profiling import summary
from emery.profiling.timings import StepProfile
from emery.tools import inspection

_NODES_SHOWN = 4


def profile(
    load_options: options.LoadOptions,
    feed_options: FeedOptions,
    seconds: options.Seconds = 1.0,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="List only the N slowest steps.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a report with a roofline and memory plan.")
    ] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where a model's time goes, step by step."""
    model = load_options.load()
    measured = model.profile(feed_options.feeds(model), seconds)
    if html:
        measured.save_html(html, Path(load_options.source).name)
    if trace:
        measured.save_trace(trace)
    if as_json:
        show_json(
            _summary_report(measured, top) | steps_report(measured) | inspection.engine_info(model)
        )
        return
    print_line(f"run     {summary.headline(measured.steps)}", "bold")
    print_line()
    _show_step_table(
        "Costliest steps", summary.costliest(measured.steps, top or summary.ROWS), measured
    )
    _show_operators(measured)
    if top:
        _show_peak(measured)
    else:
        show_steps(measured)
    for path in filter(None, (html, trace)):
        print_line(f"Saved to {path}")


def _summary_report(measured: emery.Profile, top: int | None) -> dict[str, Any]:
    return {
        "ms": 1e3 * measured.seconds,
        "numpy_share": measured.numpy_share,
        "costliest": [
            {"step": number, "name": step.name, "ms": 1e3 * step.seconds}
            for number, step in summary.costliest(measured.steps, top or summary.ROWS)
        ],
        "operators": [
            {"name": name, "executor": executor, "steps": steps, "ms": 1e3 * seconds}
            for name, executor, steps, seconds in measured.operators
        ],
    }


def steps_report(measured: emery.Profile) -> dict[str, Any]:
    """Describe each step's measurements, and the machine's peak, for JSON."""
    keys = ["executor", "operator", "depth", "nodes", "flops", "bytes"]
    keys += "flops_per_second", "bytes_per_second"
    steps = [
        {"name": step.name, "ms": 1e3 * step.seconds, "share_of_peak": step.share_of_peak}
        | {key: getattr(step, key) for key in keys}
        for step in measured.steps
    ]
    return {"steps": steps, "peak": measured.peak._asdict()}


def show_steps(measured: emery.Profile) -> None:
    """List all the steps in order, with those inside a branch or a loop indented."""
    _show_step_table("Steps", enumerate(measured.steps, 1), measured, indent="  ")
    _show_peak(measured)


def _show_step_table(
    title: str,
    numbered: Iterable[tuple[int, StepProfile]],
    measured: emery.Profile,
    indent: str = "",
) -> None:
    total = measured.seconds
    rows = (
        (
            number,
            indent * step.depth + summary.label(step),
            *_time_cells(step.seconds, total),
            f"{step.flops_per_second / 1e9:.1f}" if step.flops else "",
            f"{step.bytes_per_second / 1e9:.1f}" if step.bytes else "",
            f"{step.share_of_peak:.0%}" if step.bytes else "",
            _summarize_nodes(step.nodes),
        )
        for number, step in numbered
    )
    headers = ">#", "step", ">ms", ">of run", ">GFLOP/s", ">GB/s", ">of peak", "nodes"
    show_table(title, headers, rows)


def _show_peak(measured: emery.Profile) -> None:
    flops, bandwidth = measured.peak
    print_line(
        f"peak    {with_si_prefix(flops, 'FLOP/s')}, and "
        f"{with_si_prefix(bandwidth, 'B/s')} to main memory"
    )


def _show_operators(measured: emery.Profile) -> None:
    total = measured.seconds
    rows = (
        (summary.label(item), item.steps, *_time_cells(item.seconds, total))
        for item in measured.operators
    )
    show_table("By operator", ("operator", ">steps", ">ms", ">of run"), rows)


def _time_cells(seconds: float, total: float) -> tuple[str, str]:
    return f"{1e3 * seconds:.3f}", f"{seconds / (total or 1):.1%}"


def _summarize_nodes(nodes: tuple[str, ...]) -> str:
    """Join the last few node names, and count the rest."""
    hidden = len(nodes) - _NODES_SHOWN
    return ", ".join(nodes[-_NODES_SHOWN:]) + f" and {hidden} more" * (hidden > 0)
