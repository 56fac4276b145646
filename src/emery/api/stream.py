"""`Stream`, which runs a model on a signal that arrives in chunks."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.errors import (
    ExecutionError,
    VariableNotFoundError,
    list_names,
)
from emery.base.locks import fork_safe_lock
from emery.base.types import TensorType, Type
from emery.runtime.driver import Driver
from emery.runtime.history import HistoryPosition, feed_histories
from emery.runtime.memory import zeros
from emery.runtime.sizes import SizeEvaluator
from emery.runtime.specialization import Specialization


class _SignalState(NamedTuple):
    """Everything that a call changes. It is replaced whole, and only if the call succeeds."""

    arrived: int | None  # The signal's length so far. None before the first chunk.
    shapes: dict[str, tuple[int, ...]]  # The shapes of the last feeds.
    sizes: dict[str, int]  # The symbols' values for those shapes.
    held: dict[str, Any]  # The inputs that have no time axis, and the recurrent states.
    histories: list[HistoryPosition]


class Stream:
    """Runs a model on one signal that arrives in chunks. `Model.stream` makes one.

    Call `push` for each chunk and `flush` at the end. Their results, concatenated, are those of a
    run on the whole signal. Calls are serialized by a lock, and one that fails changes nothing.
    """

    def __init__(self, driver: Driver, specialization: Specialization) -> None:
        signature = specialization.signature
        assert signature.stream
        self._driver, self._specialization, self._data = driver, specialization, signature.stream
        self._program = specialization.program
        self._advance = SizeEvaluator(self._data.advance, specialization.runtime)
        self._lock = fork_safe_lock()
        self._signal: _SignalState | None = None
        self._is_flushed = False

    @property
    def delay(self) -> int:
        """How many input frames beyond the first must arrive before every output has a frame."""
        return self._data.delay

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Feed a chunk of any length, and return the output frames that are now final.

        An input that has no time axis is needed only in the first call.
        """
        arrays = self._driver.convert_feeds(feeds)
        with self._lock:
            self._check_open()
            results = self._run(self._accept_feeds(arrays), arrays, is_final=False)
        return {name: results[name] for name in self._data.streamed_outputs}

    def flush(self) -> dict[str, Any]:
        """End the signal. Returns the remaining frames, and the outputs that have no time axis."""
        data, signature = self._data, self._specialization.signature
        with self._lock:
            self._check_open()
            if (signal := self._signal) is None:
                types = signature.output_types
                results = {name: _empty_output(types[name]) for name in data.streamed_outputs}
            else:
                sizes = {**signal.sizes, data.symbol: 0}
                empty_chunk = {
                    name: _zeros_of_type(signature.input_types[name], sizes)
                    for name in data.streamed_inputs
                }
                results = self._run(signal._replace(sizes=sizes), empty_chunk, is_final=True)
            self._signal, self._is_flushed = None, True
        return {name: results[name] for name in signature.output_types if name in results}

    def reset(self) -> None:
        """Discard the signal so far, so that another can begin."""
        with self._lock:
            self._signal, self._is_flushed = None, False

    def __repr__(self) -> str:
        return f"<emery.Stream along {self._data.symbol}>"

    def _check_open(self) -> None:
        if self._is_flushed:
            raise ExecutionError(
                "the stream has been flushed; call `reset` to begin another signal"
            )

    def _accept_feeds(self, arrays: dict[str, Any]) -> _SignalState:
        """Check a chunk's feeds against the earlier ones, and return the state to run it from."""
        driver, data, previous = self._driver, self._data, self._signal
        held = previous.held if previous else dict(driver.absent_optionals)
        if non_streamed := [name for name in arrays if name not in data.streamed_inputs]:
            if overridden := driver.overridable.intersection(non_streamed):
                raise VariableNotFoundError(
                    f"a stream uses the initializer of {list_names(sorted(overridden))}, "
                    "unless `inputs` gave it a fact when the model was loaded"
                )
            held = held | {name: copy.deepcopy(arrays[name]) for name in non_streamed}
        shapes = driver.shapes_of(arrays)
        if previous and shapes == previous.shapes:
            return previous._replace(held=held) if non_streamed else previous
        input_types = self._specialization.signature.input_types
        sizes = self._specialization.bind(
            driver.axes_of(input_types, driver.shapes_of(held) | shapes)
        )
        if previous:
            return previous._replace(shapes=shapes, sizes=sizes, held=held)
        types = self._program.data.input_types
        held = held | {name: _zeros_of_type(types[name], sizes) for name in data.carried}
        no_frames = (
            TensorType(types[h.name].dtype, (0, *types[h.name].shape[1:])) for h in data.histories
        )
        histories = [(_zeros_of_type(type_, sizes), 0) for type_ in no_frames]
        return _SignalState(None, shapes, sizes, held, histories)

    def _run(self, signal: _SignalState, arrays: dict[str, Any], is_final: bool) -> dict[str, Any]:
        """Run one chunk, and then commit the new state."""
        data, (before, shapes, chunk_sizes, held, histories) = self._data, signal
        earlier_sizes = (self._signal or signal).sizes
        arguments = [before is not None, is_final, before or 0, *earlier_sizes.values()]
        for memory, start in histories:
            arguments += len(memory), start
        counts = self._advance(chunk_sizes, arguments)
        sizes = chunk_sizes | dict(zip(data.frame_counts, counts, strict=False))
        arrays, decisions = held | arrays, counts[len(data.frame_counts) :]
        histories = feed_histories(data.histories, histories, decisions, arrays, sizes)
        results = self._program.run(arrays, sizes)
        if data.carried:
            held = held | {name: results[name] for name in data.carried}
        arrived = (before or 0) + chunk_sizes[data.symbol]
        self._signal = _SignalState(arrived, shapes, chunk_sizes, held, histories)
        return results


def _zeros_of_type(type_: Type, sizes: Mapping[str, int]) -> np.ndarray:
    return zeros(tuple(dim.evaluate(size, sizes) for size in type_.shape), type_.dtype)


def _empty_output(type_: Type) -> np.ndarray:
    """An output of a stream that got no chunk. Its symbolic sizes are unknown, and become 0."""
    return zeros(tuple(size if isinstance(size, int) else 0 for size in type_.shape), type_.dtype)
