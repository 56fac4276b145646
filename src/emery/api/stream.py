"""`Stream`, which runs a model on a signal that arrives in chunks."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.errors import (
    DimensionMismatchError,
    ExecutionError,
    VariableNotFoundError,
    list_names,
)
from emery.base.locks import fork_safe_lock
from emery.compiler import StreamSpecialization
from emery.runtime.binder import Shapes
from emery.runtime.history import HistoryPosition, empty_histories, feed_histories
from emery.runtime.memory import zeros
from emery.runtime.program import Program


class _SignalState(NamedTuple):
    """Everything that a call changes. It is replaced whole, and only if the call succeeds."""

    arrived: int | None  # The signal's length so far. None before the first chunk.
    shapes: Shapes  # The shapes of the last feeds.
    sizes: dict[str, int]  # The symbols' values for those shapes.
    held: dict[str, Any]  # The inputs that have no time axis, and the recurrent states.
    histories: list[HistoryPosition]


class Stream:
    """Runs a model on one signal that arrives in chunks. `Model.stream` makes one.

    Call `push` for each chunk and `flush` at the end. Their results, concatenated, are those of a
    run on the whole signal. Calls are serialized by a lock, and one that fails changes nothing.
    """

    def __init__(self, compiled: StreamSpecialization[Program]) -> None:
        self._specialization = compiled
        self._lock = fork_safe_lock()
        self._signal: _SignalState | None = None
        self._is_flushed = False

    @property
    def delay(self) -> int:
        """How many input frames beyond the first must arrive before every output has a frame."""
        return self._specialization.delay()

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Feed a chunk of any length, and return the output frames that are now final.

        An input that has no time axis is needed only in the first call.
        """
        compiled = self._specialization
        arrays = compiled.driver.convert_feeds(feeds)
        with self._lock:
            self._check_open()
            results = self._run(self._accept_feeds(arrays), arrays, is_final=False)
        return {name: results[name] for name in compiled.streamed_outputs}

    def flush(self) -> dict[str, Any]:
        """End the signal. Returns the remaining frames, and the outputs that have no time axis."""
        compiled = self._specialization
        with self._lock:
            self._check_open()
            if (signal := self._signal) is None:
                results = {
                    name: _empty_output(compiled, name) for name in compiled.streamed_outputs
                }
            else:
                compiled.check_whole_signal({**signal.sizes, compiled.symbol: signal.arrived or 0})
                sizes = {**signal.sizes, compiled.symbol: 0}
                empty_chunk = {
                    name: _zeros_of_type(compiled.input_types[name], sizes)
                    for name in compiled.streamed_inputs
                }
                results = self._run(signal._replace(sizes=sizes), empty_chunk, is_final=True)
            self._signal, self._is_flushed = None, True
        return {name: results[name] for name in compiled.output_types if name in results}

    def reset(self) -> None:
        """Discard the signal so far, so that another can begin."""
        with self._lock:
            self._signal, self._is_flushed = None, False

    def __repr__(self) -> str:
        return f"<emery.Stream along {self._specialization.symbol}>"

    def _check_open(self) -> None:
        if self._is_flushed:
            raise ExecutionError(
                "the stream has been flushed; call `reset` to begin another signal"
            )

    def _accept_feeds(self, arrays: dict[str, Any]) -> _SignalState:
        """Check a chunk's feeds against the earlier ones, and return the state to run it from."""
        compiled, previous = self._specialization, self._signal
        held = previous.held if previous else dict(compiled.driver.absent_optionals)
        if non_streamed := [name for name in arrays if name not in compiled.streamed_inputs]:
            if overridden := compiled.driver.overridable.intersection(non_streamed):
                raise VariableNotFoundError(
                    f"a stream uses the initializer of {list_names(sorted(overridden))}, "
                    "unless `inputs` gave it a fact when the model was loaded"
                )
            held = held | {name: copy.deepcopy(arrays[name]) for name in non_streamed}
        shapes = compiled.driver.feed_shapes(compiled.input_types, held | arrays)
        if previous and shapes == previous.shapes:
            return previous._replace(held=held) if non_streamed else previous
        sizes = compiled.binder.bind(shapes)
        compiled.binder.check(sizes)
        if not previous:
            inputs = compiled.program.plan.inputs
            held = held | {name: _zeros_of_type(inputs[name], sizes) for name in compiled.carried}
            histories = empty_histories(compiled.program, compiled.histories, sizes)
            return _SignalState(None, shapes, sizes, held, histories)
        for name, size in sizes.items():
            if name != compiled.symbol and size != previous.sizes[name]:
                raise DimensionMismatchError(
                    f"{name} is {size} in this chunk, "
                    f"but was {previous.sizes[name]} in earlier ones"
                )
        return previous._replace(shapes=shapes, sizes=sizes, held=held)

    def _run(self, signal: _SignalState, arrays: dict[str, Any], is_final: bool) -> dict[str, Any]:
        """Run one chunk, and then commit the new state."""
        compiled = self._specialization
        before, shapes, input_sizes, held, histories = signal
        after = (before or 0) + input_sizes[compiled.symbol]
        sizes = compiled.call_sizes(input_sizes, before, after, is_final)
        arrays = held | arrays
        histories = feed_histories(compiled.histories, histories, arrays, sizes)
        results = compiled.program.run(arrays, sizes)
        if compiled.carried:
            held = held | {name: results[name] for name in compiled.carried}
        self._signal = _SignalState(after, shapes, input_sizes, held, histories)
        return results


def _zeros_of_type(type_: Any, sizes: Mapping[str, int]) -> np.ndarray:
    return zeros(tuple(dim.evaluate(size, sizes) for size in type_.shape), type_.dtype)


def _empty_output(compiled: StreamSpecialization[Program], name: str) -> np.ndarray:
    """An output of a stream that got no chunk. Its symbolic sizes are unknown, and become 0."""
    type_ = compiled.output_types[name]
    return zeros(tuple(size if isinstance(size, int) else 0 for size in type_.shape), type_.dtype)
