"""Run one node in NumPy. The reference backend is a plan made only of such steps."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ExecutionError, error_context
from emery.base.memory import check_memory_fits
from emery.base.size_evaluator import compile_sizes
from emery.plan.steps import NumpyStep
from emery.runtime.call_state import CallState

# Maps the symbols' values to the function that a control-flow operator calls for a body.
BodyBinder = Callable[[Mapping[str, int]], Any]


class InterpretedStep:
    """Runs a NumPy step. Its results may be views of its inputs, as no step overwrites an array."""

    def __init__(self, step: NumpyStep, bodies: Mapping[str, BodyBinder]) -> None:
        self._step, self._bodies = step, bodies
        self._dtypes = [None if buffer.is_boxed else buffer.dtype for buffer in step.outputs]
        self._shapes = [compile_sizes(buffer.shape) for buffer in step.outputs]
        self._bytes = None if step.new_symbols else compile_sizes(b.nbytes for b in step.outputs)

    def __call__(self, call: CallState) -> None:
        step, started = self._step, time.perf_counter()
        arrays = [None if port is None else call.read(port) for port in step.inputs]
        bodies = {name: body(call.sizes) for name, body in self._bodies.items()}
        with error_context(step.label, ExecutionError):
            if self._bytes:
                check_memory_fits(sum(self._bytes(call.sizes)))
            results = step.op.run(arrays, step.attributes | bodies, self._dtypes)
            for buffer, planned, result in zip(step.outputs, self._shapes, results, strict=True):
                if not buffer.is_boxed:
                    if step.new_symbols:
                        self._bind_symbols(buffer.shape, result, call)
                    # Later kernels trust the planned shape, so a result that differs stops here.
                    if (shape := planned(call.sizes)) != list(result.shape):
                        raise DimensionMismatchError(
                            f"its result has shape {list(result.shape)}, not {shape}"
                        )
                    result = as_contiguous(result)
                call.arrays[buffer] = result
        if call.step_seconds is not None:
            call.step_seconds.append(time.perf_counter() - started)

    def _bind_symbols(self, planned: dim.Shape, result: np.ndarray, call: CallState) -> None:
        """Bind the symbols that this step defines to the sizes of its result."""
        if result.ndim != len(planned):
            raise DimensionMismatchError(f"its result has {result.ndim} axes, not {len(planned)}")
        for size, value in zip(planned, result.shape, strict=True):
            if (name := dim.symbol_name(size)) and name in self._step.new_symbols:
                call.sizes[name] = value


def as_contiguous(array: np.ndarray) -> np.ndarray:
    """Return the array in contiguous, aligned memory, as kernels need, copying it if necessary."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        return array
    check_memory_fits(array.nbytes)
    return array.copy()
