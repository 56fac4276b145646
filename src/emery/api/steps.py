"""The public description of a plan's steps."""

from dataclasses import dataclass

from emery.runtime.program import Program


@dataclass(frozen=True)
class StepInfo:
    """One step of a model's plan.

    Attributes:
        name: what it computes, such as `MatMul+Relu`.
        executor: what runs it: `native`, `onednn` or `numpy`.
        nodes: the names, in the model's file, of the nodes that it comes from.
    """

    name: str
    executor: str
    nodes: tuple[str, ...]


def steps_of(program: Program, with_bodies: bool = True) -> tuple[StepInfo, ...]:
    """The steps of a program in running order, each followed by those of any bodies."""
    return tuple(StepInfo(*step) for step in program.steps(with_bodies))
