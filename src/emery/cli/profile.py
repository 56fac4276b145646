"""`emery profile`: time each step of a model's plan."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import emery
from emery.base.display import with_si_prefix
from emery.cli import options
from emery.cli.feeds import FeedOptions
from emery.cli.terminal import print_line, show_json, show_table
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
            {
                "ms": 1e3 * measured.seconds,
                **steps_report(measured),
                **inspection.engine_info(model),
            }
        )
        return
    show_steps(measured, top)
    print_line(f"run     {1e3 * measured.seconds:.4g} ms in {len(measured.steps)} steps", "bold")
    for path in filter(None, (html, trace)):
        print_line(f"Saved to {path}")


def steps_report(measured: emery.Profile) -> dict[str, Any]:
    """Describe each step's measurements, and the machine's peak, for JSON."""
    keys = "executor", "nodes", "flops", "bytes", "flops_per_second", "bytes_per_second"
    steps = [
        {"name": step.name, "ms": 1e3 * step.seconds, "share_of_peak": step.share_of_peak}
        | {key: getattr(step, key) for key in keys}
        for step in measured.steps
    ]
    return {"steps": steps, "peak": measured.peak._asdict()}


def show_steps(measured: emery.Profile, top: int | None = None) -> None:
    numbered = list(enumerate(measured.steps, 1))
    total = measured.seconds or 1
    if top:
        numbered = sorted(numbered, key=lambda item: -item[1].seconds)[:top]
    rows = (
        (
            number,
            step.name,
            f"{1e3 * step.seconds:.3f}",
            f"{step.seconds / total:.1%}",
            f"{step.flops_per_second / 1e9:.1f}" if step.flops else "",
            f"{step.bytes_per_second / 1e9:.1f}",
            f"{step.share_of_peak:.0%}",
            _summarize_nodes(step.nodes),
        )
        for number, step in numbered
    )
    headers = ">#", "step", ">ms", ">of run", ">GFLOP/s", ">GB/s", ">of peak", "nodes"
    show_table("Steps", headers, rows)
    flops, bandwidth = measured.peak
    print_line(
        f"peak    {with_si_prefix(flops, 'FLOP/s')}, and "
        f"{with_si_prefix(bandwidth, 'B/s')} to main memory"
    )


def _summarize_nodes(nodes: tuple[str, ...]) -> str:
    """Join the last few node names, and count the rest."""
    hidden = len(nodes) - _NODES_SHOWN
    return ", ".join(nodes[-_NODES_SHOWN:]) + f" and {hidden} more" * (hidden > 0)
