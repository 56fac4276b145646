"""What the command line shows of a model's insides."""

from collections.abc import Mapping
from typing import Any

from emery.api.facts import by_own_names
from emery.api.model import Model
from emery.base import dim
from emery.base.dim import Size
from emery.ir.printer import graph_text
from emery.plan.schedule import Segment
from emery.runtime.segment import SegmentLayout


def graph_lines(model: Model) -> list[str]:
    """The graph that the plan was made from, with its inferred types."""
    return graph_text(model._main.graph())


def step_flops(model: Model, sizes: Mapping[str, int]) -> list[Size]:
    """For each step, the arithmetic of its product or convolution as the file states it."""
    return [dim.substitute(step.flops, sizes) for step in model._main.program.all_steps()]


def weight_bytes(model: Model) -> int:
    programs = model._main.program.with_bodies()
    return sum(array.nbytes for program in programs for array in program.constants.values())


def product_weight_bytes(model: Model) -> int:
    """Those that products and convolutions read, which is all but the tables of look-ups."""
    steps = (step for step in model._main.program.all_steps() if step.flops != 0)
    stored = {buffer for step in steps for buffer in step.buffers if buffer.is_constant}
    return sum(dim.evaluate(buffer.nbytes, {}) for buffer in stored)


def arena_bytes(model: Model, sizes: Mapping[str, int]) -> int | None:
    """For one call, unless that depends on data."""
    stages, threads = model._main.program.plan.stages, model._settings.threads
    layouts = [SegmentLayout(stage, [], threads) for stage in stages if isinstance(stage, Segment)]
    if any(name not in sizes for layout in layouts for name in layout.symbols):
        return None
    return max((layout.bind(sizes).arena_bytes for layout in layouts), default=0)


def with_own_names(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    return by_own_names(feeds, model._aliases)


def check_sizes(model: Model, sizes: Mapping[str, int]) -> None:
    model._main.binder.check(sizes)


def engine(model: Model) -> dict[str, Any]:
    settings = model._settings
    return {
        "target": "numpy" if "numpy" in settings.executors else settings.target.name,
        "threads": settings.threads,
    }
