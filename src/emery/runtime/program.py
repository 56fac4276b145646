"""A plan made ready to run: its code linked, and its constants stored."""

import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.errors import LimitError
from emery.ir.requirements import RequirementCheck
from emery.jit.compiler import Library, Progress
from emery.jit.target import Target
from emery.plan.schedule import NativeStep, NumpyStep, Plan, Segment
from emery.plan.views import Buffer
from emery.runtime.call import Call
from emery.runtime.interpreter import InterpretedStep
from emery.runtime.memory import Arena, store_constants
from emery.runtime.segment import GuardedSegment, NativeSegment

Action = Callable[[Call], None]


class Program:
    """Safe to run from many threads. The caller has checked what the inputs' sizes decide."""

    def __init__(
        self, plan: Plan, target: Target, threads: int, progress: Progress | None = None
    ) -> None:
        self.plan = plan
        routines = [step.kernel.routine for step in plan.steps if isinstance(step, NativeStep)]
        library = Library(routines, target, progress) if routines else None
        self._constants = store_constants(plan.constants)
        self._idle_arenas: list[Arena] = []
        self._actions: list[Action] = []
        debugging = os.environ.get("EMERY_DEBUG_ARENA") == "1"
        segment_type = GuardedSegment if debugging else NativeSegment
        last_use = {buffer: stage for stage in plan.stages for buffer in stage.buffers}
        kept = {port for port in plan.outputs.values() if isinstance(port, Buffer)}
        self._bound = dim.symbols_of(size for b in plan.inputs.values() for size in b.shape)
        existing = set(plan.inputs.values())
        for stage in plan.stages:
            exposed = [buffer for buffer in dict.fromkeys(stage.buffers) if buffer.exposed]
            if isinstance(stage, Segment):
                assert library
                created = [buffer for buffer in exposed if buffer not in existing]
                self._actions.append(
                    segment_type(stage, created, self._constants, library, threads)
                )
            else:
                self._add_numpy_step(stage)
            existing.update(exposed)
            if finished := [b for b in exposed if last_use[b] is stage and b not in kept]:
                self._actions.append(partial(_drop, finished))
        # An output that is also an input, a constant or another output must be copied.
        fresh = existing - set(plan.inputs.values())
        self._copied = set()
        for name, port in plan.outputs.items():
            if isinstance(port, Buffer) and port in fresh:
                fresh.remove(port)
            else:
                self._copied.add(name)

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        sizes: dict[str, int],
        step_seconds: list[float] | None = None,
    ) -> dict[str, np.ndarray]:
        """`feeds` are dense, aligned and of the planned types."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = Arena()
        arrays = {buffer: feeds[name] for name, buffer in self.plan.inputs.items()}
        call = Call(sizes, arrays, self._constants, arena, step_seconds)
        try:
            for action in self._actions:
                action(call)
            return {
                name: call.read(port).copy() if name in self._copied else call.read(port)
                for name, port in self.plan.outputs.items()
            }
        except MemoryError as error:
            raise LimitError(f"there is not enough memory for these sizes: {error}") from None
        finally:
            arena.end_call()
            self._idle_arenas.append(arena)

    def fix(self, buffers: Mapping[str, np.ndarray]) -> Callable[[], None]:
        """A function that runs a plan of exact sizes from and into `buffers`. Calls take turns."""
        first = self._actions[0] if self._actions else None
        is_one_call = len(self.plan.stages) == 1 and type(first) is NativeSegment
        compute = self._fix_segment(first, buffers) if is_one_call else None
        turns = threading.Lock()

        def run_and_copy() -> None:
            for name, result in self.run(buffers, {}).items():
                if name not in self.plan.inputs:
                    np.copyto(buffers[name], result)

        compute = compute or run_and_copy

        def run() -> None:
            with turns:
                compute()

        return run

    def _fix_segment(self, segment: Any, buffers: Mapping[str, np.ndarray]) -> Callable[[], None]:
        arrays = {buffer: buffers[name] for name, buffer in self.plan.inputs.items()}
        for name, port in self.plan.outputs.items():
            if name not in self._copied and isinstance(port, Buffer):
                arrays[port] = buffers[name]
        call = Call({}, arrays, self._constants, Arena())
        native = segment.fix(call)
        copied = self._copied - self.plan.inputs.keys()
        copies = [(buffers[name], call.read(self.plan.outputs[name])) for name in copied]

        def run_and_copy() -> None:
            native()
            for destination, source in copies:
                np.copyto(destination, source)

        return run_and_copy if copies else native

    def _add_numpy_step(self, step: NumpyStep) -> None:
        self._actions.append(InterpretedStep(step))
        if not step.defines:
            return
        sources = dict.fromkeys(step.defines, f"from the result of {step.label}")
        # Each requirement is checked as soon as the last of its symbols is bound.
        self._bound |= sources.keys()
        involved = (item for item in self.plan.requirements if item.symbols & sources.keys())
        check = RequirementCheck(
            (item for item in involved if item.symbols <= self._bound), sources
        )
        self._actions.append(lambda call: check(call.sizes))


def _drop(buffers: list[Buffer], call: Call) -> None:
    for buffer in buffers:
        del call.arrays[buffer]
