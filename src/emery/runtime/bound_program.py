"""Run a program of static shapes repeatedly, with fixed input and output buffers."""

from collections.abc import Callable, Mapping

import numpy as np

from emery.base.locks import fork_safe_lock
from emery.runtime.arenas import Arena
from emery.runtime.program import Program
from emery.runtime.segment import NativeSegment


def bind_buffers(program: Program, buffers: Mapping[str, np.ndarray]) -> Callable[[], None]:
    """Return a function that runs the program on `buffers`. Calls are serialized by a lock."""
    first = program.stages[0] if len(program.stages) == 1 else None
    lock, no_sizes = fork_safe_lock(), dict[str, int]()

    def run_and_copy() -> None:
        for name, result in program.run(buffers, no_sizes).items():
            if name not in program.data.inputs:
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
    data, values = program.data, program.initial_values.copy()
    written = {name: n for name, n in data.outputs.items() if name not in data.aliased_outputs}
    for name, number in (data.inputs | written).items():
        values[number] = buffers[name]
    native = segment.prebind(values, Arena())
    copied = (name for name in data.aliased_outputs if name not in data.inputs)
    copies = [(buffers[name], values[data.outputs[name]]) for name in copied]

    def run_and_copy() -> None:
        native()
        for destination, source in copies:
            np.copyto(destination, source)

    return run_and_copy if copies else native
