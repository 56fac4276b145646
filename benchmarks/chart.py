"""Draw the speed table as a bar chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure


def draw_ratios(ratios: Mapping[int, Mapping[str, float]], path: Path) -> None:
    """Save a chart of the ratios, which are keyed by thread count and then by case."""
    cases = list(dict.fromkeys(case for by_case in ratios.values() for case in by_case))
    figure = Figure((7, 1 + 0.4 * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(ratios)
    for number, (threads, by_case) in enumerate(ratios.items()):
        positions = [cases.index(case) + number * height for case in by_case]
        bars = axes.barh(positions, list(by_case.values()), height, label=f"threads: {threads}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(np.arange(len(cases)) + 0.4 - height / 2, cases)
    axes.set_xlabel("the faster peer's time ÷ Emery's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "emery"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
