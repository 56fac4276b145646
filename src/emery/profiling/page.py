"""Render a profile as a self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from emery.base.atomic_files import replace_atomically
from emery.base.display import printable, with_si_prefix
from emery.profiling import summary
from emery.profiling.scales import LinearScale, LogScale
from emery.profiling.timings import Block, Peak, StepProfile

# The size of each plot, and the edges of the area inside its axes, in SVG units.
_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, _WIDTH - 16, 12, _HEIGHT - 42


def save_page(
    path: Path,
    title: str,
    conditions: Mapping[str, str],
    steps: Sequence[StepProfile],
    peak: Peak,
    blocks: Sequence[Block],
) -> None:
    """Fill in `page.html`: a summary, a roofline plot, the memory plan and a table of the steps."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("emery.profiling", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": with_si_prefix,
        "printable": printable,
        "label": summary.label,
    }
    plotted = {n: s for n, s in enumerate(steps, 1) if s.flops and s.bytes and s.seconds}
    ridge = peak.flops_per_second / peak.bytes_per_second
    intensities = [ridge / 2, ridge * 2, *(s.flops / s.bytes for s in plotted.values())]
    intensity_scale = LogScale(intensities, _LEFT, _RIGHT)
    rates = [peak.flops_per_second, peak.bytes_per_second * intensity_scale.ticks[0]]
    rates += (step.flops_per_second for step in plotted.values())
    arena_bytes = max((block.offset + block.size for block in blocks), default=0)
    page = environment.get_template("page.html").render(
        title=title,
        conditions=conditions,
        steps=steps,
        headline=summary.headline(steps),
        costliest=summary.costliest(steps),
        operators=summary.total_by_operator(steps),
        total=sum(step.seconds for step in steps) or 1e-9,
        peak=peak,
        frame={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        size=(_WIDTH, _HEIGHT),
        plotted=plotted,
        ridge=ridge,
        intensity=intensity_scale,
        rate=LogScale(rates, _BOTTOM, _TOP),
        blocks=blocks,
        arena=arena_bytes,
        position=LinearScale(len(steps), _LEFT, _RIGHT),
        offset=LinearScale(arena_bytes, _BOTTOM, _TOP),
    )
    with replace_atomically(path) as temporary:
        temporary.write_text(page, "utf-8")
