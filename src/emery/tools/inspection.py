"""Queries on a model's graphs, plan and memory, for the command line and the benchmark."""

from collections.abc import Iterator, Mapping
from typing import Any

from emery.api.model import Model, driver_of
from emery.backends.cpu import fused_groups
from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import BackendError, VariableNotFoundError
from emery.codegen.llvm import assembly_of
from emery.codegen.routine import with_callees
from emery.compiler import resolve_aliases
from emery.ir.graph import Graph, Node
from emery.plan.steps import NativeStep, Segment
from emery.runtime.segment import SegmentLayout


def loaded_graph(model: Model) -> Graph:
    """Return the graph as it was read, with its inferred types, before any pass."""
    return driver_of(model).default.loaded_graph()


def optimized_graph(model: Model) -> Graph:
    return driver_of(model).default.optimized_graph()


def declined_fusions(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Yield each node that was not fused with its elementwise consumer, with the reason."""
    for group in fused_groups(graph):
        if group.decline_reason:
            yield group.nodes[-1], group.decline_reason
        for body in group.nodes[-1].bodies.values():
            yield from declined_fusions(body)


def step_code(model: Model, number: int, as_assembly: bool) -> str:
    """Return the LLVM IR or assembly of a step's kernel and its callees. Steps count from 1."""
    steps = list(driver_of(model).default.program.all_steps())
    if not 1 <= number <= len(steps):
        raise VariableNotFoundError(f"there is no step {number}; the plan has {len(steps)}")
    if not isinstance(step := steps[number - 1], NativeStep):
        raise BackendError(f"step {number} runs in {step.executor}, so Emery has no code for it")
    routines, target = with_callees([step.kernel.routine]), driver_of(model).options.target
    return "\n\n".join(assembly_of(r, target) if as_assembly else r.text for r in routines)


def step_flops(model: Model, sizes: Mapping[str, int]) -> list[Size]:
    """Return each step's GEMM or convolution FLOPs, counted as the model file defines them."""
    return [
        dim.substitute(step.flops, sizes) for step in driver_of(model).default.program.all_steps()
    ]


def weight_bytes(model: Model) -> int:
    """Return the size of all constants as compiled, those of subgraphs included."""
    programs = driver_of(model).default.program.all_programs()
    return sum(array.nbytes for program in programs for array in program.constants.values())


def gemm_weight_bytes(model: Model) -> int:
    """Return the size of the weights that GEMMs and convolutions read: all but lookup tables."""
    steps = (step for step in driver_of(model).default.program.all_steps() if step.flops != 0)
    constants = {buffer for step in steps for buffer in step.buffers if buffer.is_constant}
    return sum(dim.evaluate(buffer.nbytes, {}) for buffer in constants)


def arena_bytes(model: Model, sizes: Mapping[str, int]) -> int | None:
    """Return the arena size for one call, or None if it depends on data."""
    driver = driver_of(model)
    stages, threads = driver.default.program.plan.stages, driver.options.threads
    layouts = [SegmentLayout(stage, [], threads) for stage in stages if isinstance(stage, Segment)]
    if any(name not in sizes for layout in layouts for name in layout.symbols):
        return None
    return max((layout.bind(sizes).arena_bytes for layout in layouts), default=0)


def resolve_feed_aliases(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Return the feeds with each alias replaced by its input's name."""
    return resolve_aliases(feeds, driver_of(model).source.aliases)


def check_sizes(model: Model, sizes: Mapping[str, int]) -> None:
    """Raise if these symbol values break the model's requirements or assumptions."""
    driver_of(model).default.binder.check(sizes)


def engine_info(model: Model) -> dict[str, Any]:
    """Describe what runs the model: its target and thread count."""
    return {"target": driver_of(model).options.engine, "threads": driver_of(model).options.threads}
