"""Place each step of a plan among the branches and loops around it, and name its operator."""

from collections.abc import Iterator
from typing import NamedTuple

from emery.backends.cpu.kernels.elementwise_ops import ELEMENTWISE_OPS
from emery.plan.steps import NativeStep, NumpyStep, Plan
from emery.runtime.bodies import CompiledBody
from emery.runtime.numpy_steps import InterpretedStep
from emery.runtime.program import Program


class PlacedStep(NamedTuple):
    """A step, its position in the program that runs it, and the programs of its own bodies."""

    step: NativeStep | NumpyStep
    program: Program
    position: int
    enclosing: tuple[str, ...]  # The control-flow operators around it, the outermost first.
    bodies: tuple[Program, ...]

    @property
    def is_in_loop(self) -> bool:
        return "WhileLoop" in self.enclosing or "SearchLoop" in self.enclosing

    @property
    def operator(self) -> str:
        """The step's name without its suffix, and without the elementwise operators fused in."""
        if not isinstance(self.step, NativeStep):
            return self.step.name
        names = self.step.name.partition(" (")[0].split("+")
        return "+".join(name for name in names if name not in ELEMENTWISE_OPS) or "elementwise"


def outline(plan: Plan, program: Program, outer: tuple[str, ...] = ()) -> Iterator[PlacedStep]:
    """Yield the steps in the order of `Plan.all_steps`."""
    interpreted = (stage for stage in program.stages if isinstance(stage, InterpretedStep))
    for position, step in enumerate(plan.steps):
        if isinstance(step, NativeStep):
            yield PlacedStep(step, program, position, (*outer, *step.enclosing), ())
            continue
        linked = next(interpreted).bodies.items()
        bodies = {name: body.program for name, body in linked if isinstance(body, CompiledBody)}
        yield PlacedStep(step, program, position, outer, tuple(bodies.values()))
        for name, body in bodies.items():
            yield from outline(step.attributes[name], body, (*outer, step.name))
