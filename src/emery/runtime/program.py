"""A program: a plan that is linked and ready to run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.errors import LimitError
from emery.base.memory import check_memory_fits
from emery.executable.programs import ProgramData
from emery.runtime.arenas import ArenaPool
from emery.runtime.numpy_steps import InterpretedStep, SizeTensorStep
from emery.runtime.segment import NativeSegment

LinkedStage = NativeSegment | InterpretedStep | SizeTensorStep


class Program:
    """Runs the stages of a plan, from any number of threads at once.

    The caller checks the requirements that the inputs' sizes determine.
    """

    def __init__(
        self,
        data: ProgramData,
        constants: list[np.ndarray],
        stages: list[LinkedStage],
        random_states: Mapping[int, np.ndarray],
    ) -> None:
        self.data, self.constants, self.stages = data, constants, stages
        self.initial_values: list[Any] = list(map(random_states.get, range(data.value_count)))
        for number, constant in data.constant_values.items():
            if isinstance(constant, tuple):
                index, (dtype, shape) = constant
                constant = constants[index].view(dtype).reshape(dim.static_shape(shape))
            self.initial_values[number] = constant
        self._inputs, self._outputs = list(data.inputs.items()), list(data.outputs.items())
        self._aliased_outputs = data.aliased_outputs
        self._actions = [(s.run, done) for s, done in zip(stages, data.finished, strict=True)]
        self._binds_symbols = any(
            stage.data.shares_symbols
            if isinstance(stage, NativeSegment)
            else stage.data.new_symbols
            for stage in stages
            if not isinstance(stage, SizeTensorStep)
        )
        self._arenas = ArenaPool()

    def steps(self, with_bodies: bool) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        """Yield each step's name, executor and origins, and after it those of any bodies' steps."""
        for stage in self.stages:
            if isinstance(stage, NativeSegment):
                yield from ((name, "native", tuple(nodes)) for name, nodes in stage.data.steps)
            elif isinstance(stage, InterpretedStep):
                yield stage.data.name, stage.data.executor, tuple(stage.data.nodes)
                for body in _body_programs(stage) if with_bodies else ():
                    yield from body.steps(with_bodies)

    def all_programs(self) -> Iterator["Program"]:
        """Yield this program and, recursively, the programs of its bodies."""
        yield self
        for stage in self.stages:
            for body in _body_programs(stage) if isinstance(stage, InterpretedStep) else ():
                yield from body.all_programs()

    def run(
        self,
        feeds: Mapping[str, Any],
        sizes: dict[str, int],
        step_seconds: list[float] | None = None,
        is_body: bool = False,
        into: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, Any]:
        """Run the program, and return results by name, which the caller owns unless it is a body.

        The feeds must be contiguous, aligned and of the planned types. `sizes` must never change
        afterwards, since segments recognize it. But with `step_seconds`, to which each step's time
        is appended, the data-dependent sizes are added to it. A kernel writes an output to its
        array in `into` if that has its type. No other array may overlap one of those.
        """
        if self._binds_symbols and step_seconds is None:
            sizes = sizes.copy()
        values, arenas, results = self.initial_values.copy(), self._arenas, {}
        for name, number in self._inputs:
            values[number] = feeds[name]
        if into:
            for name in into.keys() - self._aliased_outputs:
                values[self.data.outputs[name]] = into[name]
        try:
            arena = arenas.idle.pop()
        except IndexError:
            arena = arenas.new()
        try:
            for run, finished in self._actions:
                run(values, sizes, arena, step_seconds)
                for number in finished:
                    values[number] = None
            for name, number in self._outputs:
                results[name] = values[number]
            for name in () if is_body else self._aliased_outputs:
                results[name] = _copy_result(results[name])
            return results
        except MemoryError as error:
            raise LimitError(f"there is not enough memory for these sizes: {error}") from None
        except RecursionError:
            if is_body:
                raise  # Each enclosing step would add its label to a `LimitError`.
            raise LimitError("too many ranks in a row are known only at run time") from None
        finally:
            arenas.give_back(arena)


def _body_programs(step: InterpretedStep) -> list[Program]:
    """The programs of a step's bodies, except for those that are compiled at run time."""
    return [body.program for body in step.bodies.values() if hasattr(body, "program")]


def _copy_result(value: Any) -> Any:
    if isinstance(value, list):
        # A list may hold one large array many times.
        check_memory_fits(sum(item.nbytes for item in value if isinstance(item, np.ndarray)))
        return list(map(_copy_result, value))
    return value.copy() if isinstance(value, np.ndarray | dict) else value
