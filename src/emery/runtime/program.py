"""A plan made ready to run: its code linked, and its constants stored."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any, Protocol

import numpy as np

from emery.base.errors import LimitError
from emery.base.guards import RequirementCheck
from emery.base.target import Target
from emery.codegen.compilation import Progress
from emery.codegen.jit_library import JitLibrary
from emery.ir.operator import Trait
from emery.ops.random import generator_for_seed
from emery.plan.steps import NativeStep, NumpyStep, Plan, Segment
from emery.plan.views import Buffer
from emery.runtime.call_state import CallState
from emery.runtime.constants import ConstantPool, store_constants
from emery.runtime.interpreter import InterpretedStep
from emery.runtime.memory import Arena
from emery.runtime.segment import DebugSegment, NativeSegment

# One part of a call: it runs a stage, checks requirements, or drops arrays that are finished with.
Action = Callable[[CallState], None]


class BodyRunner(Protocol):
    """The body of a control-flow step. `programs` are those that exist before it first runs."""

    programs: Sequence["Program"]

    def __call__(self, sizes: Mapping[str, int]) -> Any:
        """Return the function that the step's operator calls, for these values of the symbols."""


@dataclass(frozen=True)
class LinkContext:
    """What a program needs besides its plan.

    `new_seed` gives the seed of a random operator that has none, or None to leave it unseeded.
    """

    target: Target
    threads: int
    progress: Progress | None = None
    compile_bodies: Callable[[dict[str, Any]], Mapping[str, BodyRunner]] | None = None
    new_seed: Callable[[], Any] = NoneType  # Calling it returns None.
    constant_pool: ConstantPool | None = None


class Program:
    """A plan that is ready to run, from any number of threads at once.

    The caller checks the requirements that the inputs' sizes determine. `aliased_outputs` names the
    outputs that may share memory with an input, a constant or another output.
    """

    def __init__(self, plan: Plan, context: LinkContext) -> None:
        self.plan = plan
        routines = [step.kernel.routine for step in plan.steps if isinstance(step, NativeStep)]
        library = JitLibrary(routines, context.target, context.progress) if routines else None
        self.constants = store_constants(plan.constants, context.constant_pool or ConstantPool())
        self.actions: list[Action] = []
        self._idle_arenas: list[Arena] = []
        self._bodies: dict[NumpyStep, list[Program]] = {}
        self._unbound_symbols = plan.data_dependent_symbols
        debugging = os.environ.get("EMERY_DEBUG_ARENA") == "1"
        segment_type = DebugSegment if debugging else NativeSegment
        last_use = {buffer: stage for stage in plan.stages for buffer in stage.buffers}
        output_buffers = {port for port in plan.outputs.values() if isinstance(port, Buffer)}
        existing, kernel_results = set(plan.inputs.values()), set()
        for stage in plan.stages:
            external = [buffer for buffer in dict.fromkeys(stage.buffers) if buffer.is_external]
            if isinstance(stage, Segment):
                assert library
                created = [buffer for buffer in external if buffer not in existing]
                kernel_results.update(created)
                self.actions.append(
                    segment_type(stage, created, self.constants, library, context.threads)
                )
            else:
                self._add_numpy_step(stage, context)
            existing.update(external)
            finished = [b for b in external if last_use[b] is stage and b not in output_buffers]
            if finished and stage is not plan.stages[-1]:
                self.actions.append(partial(_drop_arrays, finished))
        # Only what a kernel wrote is sure to share no memory with an input, a weight or a result.
        self.aliased_outputs = set()
        for name, port in plan.outputs.items():
            if isinstance(port, Buffer) and port in kernel_results:
                kernel_results.remove(port)  # Another output of this buffer would alias this one.
            else:
                self.aliased_outputs.add(name)

    def all_steps(self) -> Iterator[NativeStep | NumpyStep]:
        """Yield every step, with each control-flow step followed by the steps of its bodies."""
        for step in self.plan.steps:
            yield step
            for body in self._bodies.get(step, ()) if isinstance(step, NumpyStep) else ():
                yield from body.all_steps()

    def all_programs(self) -> Iterator["Program"]:
        """Yield this program and, recursively, the programs of its bodies."""
        yield self
        for bodies in self._bodies.values():
            for body in bodies:
                yield from body.all_programs()

    def run(
        self,
        feeds: Mapping[str, Any],
        sizes: dict[str, int],
        step_seconds: list[float] | None = None,
    ) -> dict[str, Any]:
        """Run the program, and return results that the caller owns, by name.

        The feeds must be contiguous, aligned and of the planned types.
        """
        try:
            results = self.compute(feeds, sizes, step_seconds)
            named = dict(zip(self.plan.outputs, results))  # noqa: B905, since `strict` is slow.
            for name in self.aliased_outputs:
                named[name] = _copy_result(named[name])
            return named
        except MemoryError as error:
            raise LimitError(f"there is not enough memory for these sizes: {error}") from None
        except RecursionError:
            raise LimitError("too many ranks in a row are known only at run time") from None

    def compute(
        self,
        feeds: Mapping[str, Any],
        sizes: dict[str, int],
        step_seconds: list[float] | None = None,
    ) -> list[Any]:
        """Run the program, and return its results in order, without copying the aliased ones."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = Arena()
        arrays = {buffer: feeds[name] for name, buffer in self.plan.inputs.items()}
        call = CallState(sizes, arrays, self.constants, arena, step_seconds)
        try:
            for action in self.actions:
                action(call)
            return list(map(call.read, self.plan.outputs.values()))
        finally:
            arena.end_call()
            self._idle_arenas.append(arena)

    def _add_numpy_step(self, step: NumpyStep, context: LinkContext) -> None:
        bodies = context.compile_bodies(step.attributes) if context.compile_bodies else {}
        self._bodies[step] = [program for body in bodies.values() for program in body.programs]
        if Trait.RANDOM in step.op.traits:
            seed = (
                context.new_seed() if step.attributes["seed"] is None else step.attributes["seed"]
            )
            step.attributes["seed"] = None if seed is None else generator_for_seed(seed)
        self.actions.append(InterpretedStep(step, bodies))
        if not step.new_symbols:
            return
        sources = dict.fromkeys(step.new_symbols, f"from the result of {step.label}")
        # Each requirement is checked as soon as the last of its symbols is bound.
        self._unbound_symbols -= sources.keys()
        involved = (item for item in self.plan.requirements if item.symbols & sources.keys())
        checkable = [item for item in involved if item.symbols.isdisjoint(self._unbound_symbols)]
        if checkable:
            check = RequirementCheck(checkable, sources)
            self.actions.append(lambda call: check(call.sizes))


def _drop_arrays(buffers: list[Buffer], call: CallState) -> None:
    for buffer in buffers:
        del call.arrays[buffer]


def _copy_result(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copy_result, value))
    return value.copy() if isinstance(value, np.ndarray | dict) else value
