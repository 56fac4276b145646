"""A model run on a signal that arrives in chunks."""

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


class _Progress(NamedTuple):
    """All that a call changes. It is replaced whole, and only if the call succeeds."""

    arrived: int | None
    shapes: Shapes  # Of the last feeds.
    sizes: dict[str, int]  # The symbols' values in those.
    kept: dict[str, Any]  # The inputs that have no axis of time, and the recurrent states.
    places: list[HistoryPosition]


class Stream:
    """One signal on its way through a model. `Model.stream` makes one. Calls take turns."""

    def __init__(self, plan: StreamSpecialization[Program]) -> None:
        self._plan, self._turns = plan, fork_safe_lock()
        self._progress: _Progress | None = None
        self._has_ended = False

    @property
    def delay(self) -> int:
        """How many more input frames than one must arrive before each output has its first."""
        return self._plan.delay()

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Take a chunk of any length, and return the output frames that are now final.

        An input that has no axis of time is needed in the first call only.
        """
        plan = self._plan
        arrays = plan.driver.convert_feeds(feeds)
        with self._turns:
            self._check_open()
            results = self._run(self._with_feeds(arrays), arrays, False)
        return {name: results[name] for name in plan.streamed_outputs}

    def flush(self) -> dict[str, Any]:
        """End the signal. Returns the remaining frames, and the outputs with no axis of time."""
        plan = self._plan
        with self._turns:
            self._check_open()
            if (progress := self._progress) is None:
                results = {name: _no_frames(plan, name) for name in plan.streamed_outputs}
            else:
                plan.check_whole({**progress.sizes, plan.symbol: progress.arrived or 0})
                sizes = {**progress.sizes, plan.symbol: 0}
                nothing = {
                    name: _zeros(plan.input_types[name], sizes) for name in plan.streamed_inputs
                }
                results = self._run(progress._replace(sizes=sizes), nothing, True)
            self._progress, self._has_ended = None, True
        return {name: results[name] for name in plan.output_types if name in results}

    def reset(self) -> None:
        """Forget the signal so far, and be ready for another."""
        with self._turns:
            self._progress, self._has_ended = None, False

    def __repr__(self) -> str:
        return f"<emery.Stream along {self._plan.symbol}>"

    def _check_open(self) -> None:
        if self._has_ended:
            raise ExecutionError(
                "the stream has been flushed; call `reset` to begin another signal"
            )

    def _with_feeds(self, arrays: dict[str, Any]) -> _Progress:
        plan, last = self._plan, self._progress
        kept = last.kept if last else dict(plan.driver.absent)
        if others := [name for name in arrays if name not in plan.streamed_inputs]:
            if stored := plan.driver.overridable.intersection(others):
                raise VariableNotFoundError(
                    f"a stream uses the stored value of {list_names(sorted(stored))}, "
                    "unless `inputs` gave that a fact when the model was loaded"
                )
            kept = kept | {name: copy.deepcopy(arrays[name]) for name in others}
        shapes = plan.driver.shapes_of(plan.input_types, kept | arrays)
        if last and shapes == last.shapes:
            return last._replace(kept=kept) if others else last
        sizes = plan.binder.bind(shapes)
        plan.binder.check(sizes)
        if not last:
            inputs = plan.program.plan.inputs
            kept = kept | {name: _zeros(inputs[name], sizes) for name in plan.carried}
            return _Progress(
                None, shapes, sizes, kept, empty_histories(plan.program, plan.histories, sizes)
            )
        for name, size in sizes.items():
            if name != plan.symbol and size != last.sizes[name]:
                raise DimensionMismatchError(
                    f"{name} is {size} in this chunk, but was {last.sizes[name]} in earlier ones"
                )
        return last._replace(shapes=shapes, sizes=sizes, kept=kept)

    def _run(self, progress: _Progress, arrays: dict[str, Any], is_final: bool) -> dict[str, Any]:
        plan, (before, shapes, own, kept, places) = self._plan, progress
        after = (before or 0) + own[plan.symbol]
        sizes, arrays = plan.sizes(own, before, after, is_final), kept | arrays
        places = feed_histories(plan.histories, places, arrays, sizes)
        results = plan.program.run(arrays, sizes)
        if plan.carried:
            kept = kept | {name: results[name] for name in plan.carried}
        self._progress = _Progress(after, shapes, own, kept, places)
        return results


def _zeros(type_: Any, sizes: Mapping[str, int]) -> np.ndarray:
    return zeros(tuple(dim.evaluate(size, sizes) for size in type_.shape), type_.dtype)


def _no_frames(plan: StreamSpecialization[Program], name: str) -> np.ndarray:
    """With nothing pushed, no size that is symbolic is known."""
    type_ = plan.output_types[name]
    return zeros(tuple(size if isinstance(size, int) else 0 for size in type_.shape), type_.dtype)
