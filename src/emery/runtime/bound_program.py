"""Run a program of static shapes repeatedly, with fixed input and output buffers."""

from collections.abc import Callable, Mapping

import numpy as np

from emery.base.locks import fork_safe_lock
from emery.plan.views import Buffer
from emery.runtime.call_state import CallState
from emery.runtime.memory import Arena
from emery.runtime.program import Program
from emery.runtime.segment import NativeSegment


def bind_buffers(program: Program, buffers: Mapping[str, np.ndarray]) -> Callable[[], None]:
    """Return a function that runs the program on `buffers`. Calls are serialized by a lock."""
    first = program.actions[0] if len(program.plan.stages) == 1 else None
    lock = fork_safe_lock()

    def run_and_copy() -> None:
        for name, result in program.run(buffers, {}).items():
            if name not in program.plan.inputs:
                np.copyto(buffers[name], result)

    # The exact type is tested because a `DebugSegment` cannot run in place.
    compute = (
        _bind_in_place(program, first, buffers) if type(first) is NativeSegment else run_and_copy
    )

    def run() -> None:
        with lock:
            compute()

    return run


def _bind_in_place(
    program: Program, segment: NativeSegment, buffers: Mapping[str, np.ndarray]
) -> Callable[[], None]:
    """Return a function that runs a one-segment program directly on `buffers`.

    Only the outputs that alias something else are copied.
    """
    plan = program.plan
    arrays = {buffer: buffers[name] for name, buffer in plan.inputs.items()}
    for name, port in plan.outputs.items():
        if name not in program.aliased_outputs and isinstance(port, Buffer):
            arrays[port] = buffers[name]
    call = CallState({}, arrays, program.constants, Arena())
    native = segment.prebind(call)
    copied = program.aliased_outputs - plan.inputs.keys()
    copies = [(buffers[name], call.read(plan.outputs[name])) for name in copied]

    def run_and_copy() -> None:
        native()
        for destination, source in copies:
            np.copyto(destination, source)

    return run_and_copy if copies else native
